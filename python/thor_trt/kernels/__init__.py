"""The compiled kernels: their C ABI, and the checks that admit a tactic on this GPU."""
