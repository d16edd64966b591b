name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  check:
    runs-on: ubuntu-latest
    container: nvidia/cuda:13.0.1-devel-ubuntu24.04  # for nvcc; no GPU is needed
    timeout-minutes: 45
    steps:
      - run: apt-get update && apt-get install -y --no-install-recommends git python3-dev python3-venv
      - uses: actions/checkout@v4
      - run: .ci/run
