"""Counts plugins' FLOPs and bytes from their shapes, with neither torch nor the kernel library."""
