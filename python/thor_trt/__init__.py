"""Run Wan2.2 and Qwen3-Next on Jetson Thor through TensorRT plugins."""

import importlib
from typing import TYPE_CHECKING, Any

from thor_trt.errors import Error

if TYPE_CHECKING:
    from thor_trt.chat.language_model import LanguageModel
    from thor_trt.video.lora import Lora
    from thor_trt.video.mp4 import write_mp4
    from thor_trt.video.parts import load
    from thor_trt.video.pipeline import WanPipeline

__all__ = ["Error", "LanguageModel", "Lora", "WanPipeline", "load", "write_mp4"]

# Imported on first use, so that `thor-trt --help` is instant.
_HOMES = {
    "LanguageModel": "thor_trt.chat.language_model",
    "Lora": "thor_trt.video.lora",
    "WanPipeline": "thor_trt.video.pipeline",
    "load": "thor_trt.video.parts",
    "write_mp4": "thor_trt.video.mp4",
}


def __getattr__(name: str) -> Any:
    if name == "ops":
        return importlib.import_module("thor_trt.ops")
    if name in _HOMES:
        return getattr(importlib.import_module(_HOMES[name]), name)
    raise AttributeError(f"module 'thor_trt' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "ops"]
