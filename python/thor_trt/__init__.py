"""Run Wan2.2 on Jetson Thor through TensorRT plugins."""

from thor_trt.errors import Error
from thor_trt.runtime.loading import load

__all__ = ["Error", "load"]
