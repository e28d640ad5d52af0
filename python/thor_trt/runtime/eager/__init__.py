"""The backends `reference` and `cuda`, which run a graph node by node in PyTorch."""
