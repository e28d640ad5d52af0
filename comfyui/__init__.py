"""thor-trt's nodes for ComfyUI. docs/guide/comfyui.md says how to install it."""

from typing import Any


def __getattr__(name: str) -> Any:
    """On first use, so that `parts` can be imported without ComfyUI."""
    if name == "NODE_CLASS_MAPPINGS":
        from .nodes import LoadLora, LoadWan

        return {"ThorTrtLoadWan": LoadWan, "ThorTrtLoadLora": LoadLora}
    if name == "NODE_DISPLAY_NAME_MAPPINGS":
        return {"ThorTrtLoadWan": "Load Wan (thor-trt)", "ThorTrtLoadLora": "Load LoRA (thor-trt)"}
    raise AttributeError(name)
