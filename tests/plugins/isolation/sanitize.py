"""Runs every kernel of this GPU under compute-sanitizer: python -m tests.plugins.isolation.sanitize

It fails if a tool reports anything, if a planted fault goes unreported, or if the library has a
kernel for this GPU that no case launched. An overrun from one piece of the workspace into the next
is not seen here; tests/plugins/ops finds it in the results.
"""

import argparse
import collections
import dataclasses
import os
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

from tests.plugins.isolation import toolkit
from tests.plugins.isolation.cuda_driver import Driver
from thor_trt import contracts, library
from thor_trt.errors import Error
from thor_trt.kernels.node import CheckedNode

# What the log of each tool's planted fault must say.
PLANTED = {"memcheck": "Invalid __global__ write", "racecheck": "Race reported"}


@dataclasses.dataclass(frozen=True)
class Job:
    tool: str
    name: str
    arguments: tuple


def parse(arguments):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ops", nargs="*", metavar="OP", help="default: all, proving the coverage")
    parser.add_argument("--tool", choices=toolkit.TOOLS, help="default: both")
    parser.add_argument("--jobs", type=int, default=min(12, os.cpu_count()))
    parser.add_argument("--timeout", type=float, default=70, help="seconds for each child")
    parser.add_argument("--logs", type=Path, default=toolkit.ROOT / "build" / "sanitize")
    options = parser.parse_args(arguments)
    if unknown := set(options.ops) - set(contracts.OPS):
        parser.error(f"no op is called {', '.join(unknown)}; use {', '.join(contracts.OPS)}")
    if options.jobs < 1:
        parser.error("--jobs must be at least 1")
    return options


def runnable_tactics(op):
    """Also those that are spare, unchecked, or offered only by name."""
    node = CheckedNode(op)
    with mock.patch.dict(os.environ, THOR_TRT_TACTICS=",".join(x.name for x in node.tactics)):
        return [one.tactic.name for one in node.standings() if one.state != "unavailable"]


def loaded_cublaslt():
    """The children have no torch to bring it."""
    lines = Path("/proc/self/maps").read_text().splitlines()
    return next((line.split(None, 5)[5] for line in lines if "libcublasLt.so" in line), None)


def plan(ops, tools, capability, folder):
    from tests.plugins.isolation.awkward_cases import AWKWARD, write  # It imports torch.

    paths, examples = collections.defaultdict(list), {}
    for name, make in AWKWARD.items():
        op, inputs = make()
        examples[type(op).__name__] = op
        paths[type(op).__name__].append(write(folder, name, op, inputs))
    if missing := set(contracts.OPS) - set(paths):
        raise Error(f"{', '.join(missing)} has no case. Add one to tests/plugins/ops/examples.py.")

    jobs = []
    for name in ops:
        for tactic in runnable_tactics(examples[name]):
            arguments = (*paths[name], "--tactic", tactic)
            if tactic.startswith("cublaslt"):
                arguments += ("--preload", loaded_cublaslt())
            jobs += [Job(tool, f"{name}-{tactic}", arguments) for tool in tools]
    jobs.sort(key=lambda job: (job.tool != "racecheck", -len(job.arguments)))  # Slowest first.
    if "memcheck" in tools:
        jobs.append(Job("memcheck", "planted", (paths["QkNormRope"][0], "--missing-bytes", 2)))
    if "racecheck" in tools:
        source, cubin = Path(__file__).with_name("planted_race.cu"), folder / "race.cubin"
        nvcc = toolkit.program("nvcc")
        toolkit.output_of(nvcc, "-cubin", f"-arch=sm_{capability}", source, "-o", cubin)
        jobs.append(Job("racecheck", "planted", ("--race", cubin)))
    return jobs


def summarise(tool, outcomes, kernels, all_ops):
    """Whether the tool passed, and the lines that say so. `outcomes` is by the job's name."""
    planted = outcomes["planted"]
    caught = planted.findings > 0 and PLANTED[tool] in planted.log.read_text(errors="replace")
    real = {name: outcome for name, outcome in outcomes.items() if name != "planted"}
    failed = {name: outcome for name, outcome in real.items() if outcome.problem}
    missed = kernels.difference(*(outcome.launched for outcome in real.values()))
    slowest = max(real, key=lambda name: real[name].seconds)
    lines = [
        f"{tool}: {len(real) - len(failed)} of {len(real)} tactics clean; "
        f"{len(kernels) - len(missed)} of {len(kernels)} kernels launched; "
        f"planted fault {'caught' if caught else 'NOT CAUGHT'}; "
        f"slowest {slowest}, {real[slowest].seconds:.0f} s",
        *(f"  {name}: {outcome.problem[:400]}" for name, outcome in failed.items()),
        *(f"  never launched: {symbol}" for symbol in sorted(missed) if all_ops),
    ]
    return caught and not failed and not (all_ops and missed), lines


def run(options):
    start = time.monotonic()
    tools = [options.tool] if options.tool else list(toolkit.TOOLS)
    toolkit.program("compute-sanitizer")
    try:
        capability = Driver().capability()
    except (OSError, RuntimeError) as error:
        raise Error(f"this needs an NVIDIA GPU and its driver: {error}") from error
    kernels = toolkit.kernels_in(library.find("kernels"), capability)
    options.logs.mkdir(parents=True, exist_ok=True)

    def run_job(job):
        log = options.logs / f"{job.tool}-{job.name}.log"
        outcome = toolkit.sanitize(job.tool, job.arguments, log, options.timeout)
        print(f"{log.stem}: {outcome.seconds:.0f} s {outcome.problem[:60]}", flush=True)
        return outcome

    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(options.jobs) as pool:
        jobs = plan(options.ops or contracts.OPS, tools, capability, Path(folder))
        outcomes = dict(zip(jobs, pool.map(run_job, jobs), strict=True))
    passed = True
    print()
    for tool in tools:
        by_name = {job.name: outcome for job, outcome in outcomes.items() if job.tool == tool}
        clean, lines = summarise(tool, by_name, kernels, all_ops=not options.ops)
        passed &= clean
        print(*lines, sep="\n")
    seconds = time.monotonic() - start
    print(f"{'Passed' if passed else 'FAILED'} in {seconds:.0f} s. Logs are in {options.logs}.")
    return 0 if passed else 1


def main(arguments=None):
    try:
        return run(parse(arguments))
    except Error as error:
        print(f"error: {error}", file=sys.stderr)
        return 2


if __name__ == "__main__":
    sys.exit(main())
