"""thor-trt's node for ComfyUI. docs/guide/comfyui.md says how to install it."""

from typing import Any


def __getattr__(name: str) -> Any:
    """On first use, so that `parts` can be imported without ComfyUI."""
    if name == "NODE_CLASS_MAPPINGS":
        from .nodes import LoadWan

        return {"ThorTrtLoadWan": LoadWan}
    if name == "NODE_DISPLAY_NAME_MAPPINGS":
        return {"ThorTrtLoadWan": "Load Wan (thor-trt)"}
    raise AttributeError(name)
