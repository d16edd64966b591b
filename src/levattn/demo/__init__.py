"""Offline Levanter training on Python's standard library, for the demo, tests and benchmarks."""
