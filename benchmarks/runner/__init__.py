"""Runs benchmarks side by side, each in a process of its own. docs/performance.md has the rules."""
