"""Benchmarks of Wan's layers, and of whole videos."""
