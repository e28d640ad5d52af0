"""Run Wan2.2 and Qwen3-Next on Jetson Thor through TensorRT plugins."""

import importlib
from typing import TYPE_CHECKING, Any

from thor_trt.errors import Error

if TYPE_CHECKING:
    from thor_trt.runtime.language_model import LanguageModel
    from thor_trt.runtime.loading import load

__all__ = ["Error", "LanguageModel", "load"]

# Imported on first use, so that `thor-trt --help` is instant.
_HOMES = {
    "LanguageModel": "thor_trt.runtime.language_model",
    "load": "thor_trt.runtime.loading",
}


def __getattr__(name: str) -> Any:
    if name == "ops":
        return importlib.import_module("thor_trt.ops")
    if name in _HOMES:
        return getattr(importlib.import_module(_HOMES[name]), name)
    raise AttributeError(f"module 'thor_trt' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "ops"]
