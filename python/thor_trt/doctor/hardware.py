"""The board: its GPU, driver, JetPack, power mode and memory."""

from __future__ import annotations

import os

from thor_trt.doctor.finding import Finding, problem_if
from thor_trt.errors import amount
from thor_trt.machine import description, host_memory
from thor_trt.machine.gpu_driver import Driver

OLDEST_CAPABILITY = 80
OLDEST_CUDA = 13
OLDEST_JETSON_LINUX = 38

_WITHOUT_GPU = "Export and the backend 'reference' work without one."


def check_gpu(driver: Driver | None) -> Finding:
    if driver is None:
        fix = f"The other backends need an NVIDIA GPU. {_WITHOUT_GPU}"
        if description.is_jetson():
            fix = "Fix the driver, as the next line says."
        return Finding("GPU", "none", problem_if(description.is_jetson()), fix)
    if driver.gpu is None:
        fact = f"none: the driver says {driver.failure}"
        if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
            return Finding("GPU", fact, "PROBLEM", f"Unset CUDA_VISIBLE_DEVICES ({visible!r}).")
        fix = "Reboot if the driver was updated; in a container, pass `--gpus all`. "
        if description.is_jetson():
            fix = "Run `sudo usermod -aG video,render $USER` and log in again, or else reboot. "
        return Finding("GPU", fact, "PROBLEM", fix + _WITHOUT_GPU)
    if driver.capability < OLDEST_CAPABILITY:
        fix = f"The kernels need a GPU of sm_{OLDEST_CAPABILITY} or later. {_WITHOUT_GPU}"
        return Finding("GPU", driver.gpu.name, "PROBLEM", fix)
    if driver.gpu.shares_host_memory:
        return Finding("GPU", f"{driver.gpu.name}, on the system's memory")
    return Finding("GPU", f"{driver.gpu.name}, {amount(driver.memory_bytes)}")


def check_driver(driver: Driver | None) -> Finding:
    jetson = description.is_jetson()
    fix = "Install JetPack 7." if jetson else "With an NVIDIA GPU, install driver 580 or later."
    if driver is None:
        container = " In a container, pass `--runtime nvidia`." if jetson else ""
        return Finding("Driver", "libcuda.so.1 does not load", problem_if(jetson), fix + container)
    major, minor = driver.cuda_version
    fact = f"{description.driver_release() or 'of unknown release'}, for CUDA {major}.{minor}"
    if major < OLDEST_CUDA:
        return Finding("Driver", fact, "PROBLEM", f"The kernels need CUDA {OLDEST_CUDA}. {fix}")
    return Finding("Driver", fact)


def check_jetpack() -> Finding:
    fact, linux = description.describe_jetpack(), description.jetson_linux()
    if description.is_jetson() and not (
        linux and int(linux.partition(".")[0]) >= OLDEST_JETSON_LINUX
    ):
        fix = f"Install JetPack 7, which has Jetson Linux {OLDEST_JETSON_LINUX} or later."
        return Finding("JetPack", fact, "PROBLEM", fix)
    return Finding("JetPack", fact)


def check_power_mode() -> Finding:
    mode = description.power_mode()
    if mode is None and not description.is_jetson():
        return Finding("Power mode", "none: this is not a Jetson")
    if mode is None:
        fix = "Run `sudo nvpmodel -q`, outside any container."
        return Finding("Power mode", "unknown", "note", fix)
    if not mode.startswith("MAXN"):
        fix = "For full speed, run `sudo nvpmodel -m 0 && sudo jetson_clocks`."
        return Finding("Power mode", mode, "note", fix)
    return Finding("Power mode", mode)


def check_memory() -> Finding:
    memory = host_memory.measure()
    if memory is None:
        return Finding("Memory", "unknown", "note", "Mount /proc, so that memory can be checked.")
    fact = f"{amount(memory.available)} of {amount(memory.total)} available"
    if memory.available > memory.free:
        fact += f", counting {amount(memory.available - memory.free)} of file cache"
    if memory.available < memory.total / 2:
        fix = "Close other programs. `python -m export ... --dry-run` says what a model needs."
        return Finding("Memory", fact, "note", fix)
    return Finding("Memory", fact)
