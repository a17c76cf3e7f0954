"""Benchmarks and long experiments. This package is not installed."""
