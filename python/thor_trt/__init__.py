"""Run Wan2.2 on Jetson Thor through TensorRT plugins."""

from thor_trt.errors import Error

__all__ = ["Error"]
