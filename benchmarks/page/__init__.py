"""Writes the tables and plots of docs/performance.md from its results file."""
