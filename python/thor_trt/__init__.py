"""Run Wan2.2 and Qwen3-Next on Jetson Thor through TensorRT plugins."""

import importlib
from types import ModuleType

from thor_trt.errors import Error
from thor_trt.runtime.language_model import LanguageModel
from thor_trt.runtime.loading import load

__all__ = ["Error", "LanguageModel", "load"]


def __getattr__(name: str) -> ModuleType:
    if name == "ops":  # On first use, since it imports torch.
        return importlib.import_module("thor_trt.ops")
    raise AttributeError(f"module 'thor_trt' has no attribute {name!r}")
