"""Counts the FLOPs and bytes of plugins from their shapes. See docs/reference/costs.md.

Each function follows an op's `tactics.cpp` launch by launch, and tests/costs holds the two
together. This package needs neither torch nor the kernel library.
"""
