"""Runs first in pytest, and in each child whose environment is `nvidia.environment()`."""

import gc

# torch, diffusers and transformers make millions of objects, which each full collection visits.
gc.set_threshold(50_000)
