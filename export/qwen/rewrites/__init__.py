"""Every rule leaves a graph that gives the same result from an empty state."""

from export.qwen.rewrites import linear, mixers, mlp

RULES = (mixers.DELTA_NET, mixers.ATTENTION, mlp.MOE, mlp.GATED_MLP, linear.RESIDUAL, linear.HEAD)
