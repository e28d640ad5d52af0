"""Benchmarks of the exporter. They need no GPU."""
