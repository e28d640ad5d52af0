"""Counts the FLOPs and bytes of plugins from their shapes. docs/costs.md gives the method.

Each function follows an op's `tactics.cpp` launch by launch, and tests/costs holds the two
together. This package needs neither torch nor the kernel library.
"""
