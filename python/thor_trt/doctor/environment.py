"""The Python environment: the packages that we need, and the names that we take in it."""

from __future__ import annotations

import importlib.metadata
import re
import shlex
import subprocess
import sys
from importlib.machinery import PathFinder
from pathlib import Path

from thor_trt.doctor.finding import Finding
from thor_trt.machine import description

_COMMON_NAMES = ("export", "engines")
# The VAE's convolution needs cuDNN, which can fail where PyTorch's own kernels run.
_TORCH_TRIAL = """
import torch
x = torch.ones(8, 8, 3, 3, 3, dtype=torch.bfloat16, device="cuda")
x = x.contiguous(memory_format=torch.channels_last_3d)
assert (torch.nn.functional.conv3d(x, x) == 8 * 3**3).all(), "a convolution's result is wrong"
"""
_TORCH_SECONDS = 120


def check_packages() -> Finding:
    """Each is needed by some commands only: running an engine takes few of them."""
    if description.version() is None:
        return Finding("Packages", "unknown", "note", "Install thor-trt: `pip install .`")
    lacking = {}
    for requirement in importlib.metadata.requires("thor-trt") or ():
        if found := re.fullmatch(r"([\w.-]+)>=([\d.]+)", requirement):  # So not an extra's.
            name, oldest = found.groups()
            installed = description.version(name)
            if installed is None:
                lacking[requirement] = f"{name} is missing"
            elif _numbers(installed) < _numbers(oldest):
                lacking[requirement] = f"{name} {installed} is too old"
    if lacking:
        fix = f"Run `pip install {shlex.join(lacking)}`."
        return Finding("Packages", ", ".join(lacking.values()), "PROBLEM", fix)
    return Finding("Packages", "all that thor-trt requires")


def _numbers(version: str) -> list[int]:
    release = re.match(r"[\d.]*", version)
    return [*map(int, re.findall(r"\d+", release[0] if release else "")), 0, 0][:3]


def check_names() -> list[Finding]:
    """Nothing, unless `python -m export` or `python -m engines` would run somebody else's code."""
    findings = []
    in_checkout = Path("python/thor_trt").is_dir()
    for name in _COMMON_NAMES:
        spec = PathFinder.find_spec(name, [str(Path.cwd())])
        # A plain folder has no origin, and hides nothing.
        if spec and spec.origin and not in_checkout:
            fix = "Work in another folder, or add -P, as in `python -P -m export`."
            findings.append(Finding("Names", f"{spec.origin} hides our `{name}`", "PROBLEM", fix))
    for other in importlib.metadata.distributions():
        files = (other.read_text("RECORD") or "").splitlines()
        for name in _COMMON_NAMES:
            taken = any(file.startswith(f"{name}/__init__.py,") for file in files)
            if taken and other.name != "thor-trt":
                fix = "Give thor-trt an environment of its own."
                fact = f"the package {other.name} also installs `{name}`"
                findings.append(Finding("Names", fact, "PROBLEM", fix))
    return findings


def check_torch_on_gpu() -> Finding:
    """In a child, since a PyTorch for another machine can crash as it is imported."""
    fact = description.version("torch") or "not installed"
    try:
        trial = [sys.executable, "-P", "-c", _TORCH_TRIAL]
        done = subprocess.run(
            trial, capture_output=True, text=True, errors="replace", timeout=_TORCH_SECONDS
        )
    except subprocess.TimeoutExpired:
        failure = f"no answer in {_TORCH_SECONDS} s"
    else:
        if done.returncode == 0:
            return Finding("PyTorch", f"{fact}, runs on this GPU")
        raised = re.findall(r"^[\w.]+Error\b.*", done.stderr, re.MULTILINE)
        failure = raised[-1] if raised else f"it ended with status {done.returncode}"
    remedy = "install PyPI's build: `pip install --force-reinstall -c constraints.txt torch`"
    if "SUBLIBRARY" in failure:  # Its cuDNN lacks a library, and took that of the system's.
        remedy = "keep two cuDNNs from mixing: `pip install --upgrade nvidia-cudnn-cu13`"
    fix = f"Export and engines do not mind. For the backend 'cuda', {remedy}."
    return Finding("PyTorch", f"{fact}, does not run on this GPU ({failure})", "note", fix)
