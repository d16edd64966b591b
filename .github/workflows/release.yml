name: Release

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-latest
    container: nvidia/cuda:13.0.1-devel-ubuntu24.04
    timeout-minutes: 45
    steps:
      - run: apt-get update && apt-get install -y --no-install-recommends git python3-dev python3-venv
      - uses: actions/checkout@v4
      - run: make test-thorough

  wheel:
    strategy:
      matrix:
        runner: [ubuntu-24.04, ubuntu-24.04-arm]  # the aarch64 wheels are untested on a GPU
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
      - uses: mamba-org/setup-micromamba@v2
      - run: scripts/build-wheel
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - name: Train with the wheel, outside the checkout
        working-directory: ${{ runner.temp }}
        run: |
          pip install --constraint "$GITHUB_WORKSPACE/constraints.txt" "$GITHUB_WORKSPACE"/dist/*.whl
          levattn doctor --require flash
          python -m levattn.demo demo.yaml
      - uses: actions/upload-artifact@v4
        with:
          name: wheel-${{ runner.arch }}
          path: dist/*.whl

  publish:
    if: github.ref_type == 'tag'
    needs: [test, wheel]
    runs-on: ubuntu-24.04
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v4
        with:
          merge-multiple: true
      - run: gh release create "$GITHUB_REF_NAME" ./*.whl --repo "$GITHUB_REPOSITORY" --draft
        env:
          GH_TOKEN: ${{ github.token }}
