"""What benchmarks share: timing, floors and the rows of results."""
