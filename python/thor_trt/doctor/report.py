"""Runs every check, and prints each finding as it is made."""

from __future__ import annotations

from collections.abc import Iterator

from thor_trt.doctor import environment, hardware, libraries
from thor_trt.doctor.finding import Finding
from thor_trt.machine import description, gpu_driver

_LEVEL_WIDTH, _SUBJECT_WIDTH = 9, 12


def run() -> bool:
    """Says whether there was no problem."""
    problems = 0
    for finding in examine():
        problems += finding.level == "PROBLEM"
        print(f"{finding.level:{_LEVEL_WIDTH}}{finding.subject:{_SUBJECT_WIDTH}}{finding.fact}")
        if fix := finding.fix:
            print(f"{'':{_LEVEL_WIDTH + _SUBJECT_WIDTH}}-> {fix[0].upper()}{fix[1:]}")
    print(f"\n{problems or 'No'} problem{'' if problems == 1 else 's'} found.")
    return not problems


def examine() -> Iterator[Finding]:
    yield Finding("thor-trt", description.describe()["thor-trt"])
    driver = gpu_driver.query()
    yield hardware.check_gpu(driver)
    yield hardware.check_driver(driver)
    yield hardware.check_jetpack()
    yield hardware.check_power_mode()
    yield hardware.check_memory()
    yield environment.check_packages()
    yield from environment.check_names()
    yield from libraries.check_all(driver.capability if driver else 0)
    if driver and driver.gpu:
        yield environment.check_torch_on_gpu()
