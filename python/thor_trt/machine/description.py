"""What a bug report must say about the machine."""

from __future__ import annotations

import importlib.metadata
import platform
import re
import subprocess
from pathlib import Path

_TEGRA_RELEASE = Path("/etc/nv_tegra_release")


def describe() -> dict[str, str]:
    installed = version() or "not installed"
    return {
        "thor-trt": f"{installed}, Python {platform.python_version()}, {platform.machine()}",
        "JetPack": describe_jetpack(),
        "Power mode": power_mode() or "unknown: `nvpmodel -q` gave none",
    }


def version(package: str = "thor-trt") -> str | None:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None


def is_jetson() -> bool:
    return _TEGRA_RELEASE.exists()


def jetson_linux() -> str | None:
    """Such as "38.4.0"."""
    try:
        release = _TEGRA_RELEASE.read_text(errors="replace")
    except OSError:
        return None
    found = re.search(r"R(\d+) \(release\), REVISION: ([\d.]+)", release)
    return ".".join(found.groups()) if found else None


def describe_jetpack() -> str:
    package = _output("dpkg-query", "--show", "--showformat=${Version}", "nvidia-jetpack")
    if not is_jetson():
        return package or "none: this is not a Jetson"
    linux = f"Jetson Linux {jetson_linux() or 'of unknown version'}"
    return f"{package or 'nvidia-jetpack is not installed'}, {linux}"


def power_mode() -> str | None:
    found = re.search(r"Power Mode: *(.+)", _output("nvpmodel", "-q"))
    return found[1].strip() if found else None


def driver_release() -> str | None:
    """Such as "580.00"."""
    listed = _output("nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader")
    found = re.match(r"[\d.]+", listed)
    return found[0] if found else None


def _output(*command: str) -> str:
    try:
        done = subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=10)
    except (OSError, subprocess.TimeoutExpired):
        return ""
    return "" if done.returncode else done.stdout.strip()
