"""What a bug report must say about the machine."""

from __future__ import annotations

import importlib.metadata
import platform
import re
import subprocess
from pathlib import Path

_TEGRA_RELEASE = Path("/etc/nv_tegra_release")


def describe() -> dict[str, str]:
    try:
        version = importlib.metadata.version("thor-trt")
    except importlib.metadata.PackageNotFoundError:
        version = "not installed"
    return {
        "thor-trt": f"{version}, Python {platform.python_version()}, {platform.machine()}",
        "JetPack": _jetpack(),
        "Power mode": _power_mode(),
    }


def _output(*command: str) -> str:
    try:
        done = subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=10)
    except (OSError, subprocess.TimeoutExpired):
        return ""
    return "" if done.returncode else done.stdout.strip()


def _jetpack() -> str:
    package = _output("dpkg-query", "--show", "--showformat=${Version}", "nvidia-jetpack")
    try:
        release = _TEGRA_RELEASE.read_text(errors="replace")
    except OSError:
        return package or "none: this is not a Jetson"
    found = re.search(r"R(\d+) \(release\), REVISION: ([\d.]+)", release)
    linux = f"Jetson Linux {'.'.join(found.groups()) if found else 'of unknown version'}"
    return f"{package or 'nvidia-jetpack is not installed'}, {linux}"


def _power_mode() -> str:
    found = re.search(r"Power Mode: *(.+)", _output("nvpmodel", "-q"))
    return found[1].strip() if found else "unknown: `nvpmodel -q` gave none"
