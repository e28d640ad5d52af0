"""scikit-build-core's backend, except that a wheel with no library is tagged for any platform."""

from __future__ import annotations

import zipfile
from pathlib import Path
from typing import Any

from scikit_build_core import build as _backend


def build_wheel(
    wheel_directory: str,
    config_settings: dict[str, Any] | None = None,
    metadata_directory: str | None = None,
) -> str:
    # The tag is chosen before CMake runs, and only CMake finds out whether there are kernels.
    name = _backend.build_wheel(wheel_directory, config_settings, metadata_directory)
    path = Path(wheel_directory, name)
    with zipfile.ZipFile(path) as wheel:
        if any(file.startswith("thor_trt/lib/") for file in wheel.namelist()):
            return name
    path.unlink()
    return _backend.build_wheel(wheel_directory, (config_settings or {}) | {"wheel.cmake": "false"})


def __getattr__(hook: str) -> Any:
    return getattr(_backend, hook)
