"""`python -m export verify`: hold a bundle to diffusers or transformers."""

from __future__ import annotations

import importlib
from pathlib import Path

from thor_trt.bundle import read_manifest

_MODULES = {"wan22": "export.verify.wan", "qwen3-next": "export.verify.qwen"}


def verify(bundle: Path, model: str | None, backend: str) -> bool:
    """Imports only the library that the bundle's model needs."""
    module = importlib.import_module(_MODULES[read_manifest(bundle)["model"]])
    return module.verify(bundle, model, backend)
