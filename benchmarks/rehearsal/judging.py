"""What each stage must have done, and where its time went."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import av
import numpy as np

from benchmarks.common.stand_in_hub import Transfer
from benchmarks.rehearsal.child import Run
from thor_trt.errors import amount
from thor_trt.models.wan_names import EXPERTS

FIRST_TOKEN_MUST, FIRST_TOKEN_GOAL = 60, 20  # Seconds.

_LEAST_CONTRAST = 2  # In levels of 255. NaN and saturation give a flat picture.
_LEAST_CHARACTERS = 8  # Different ones. NaN logits give one token again and again.


@dataclass
class Verdict:
    summary: str = ""
    phases: dict[str, float] = field(default_factory=dict)  # Seconds.
    failure: str | None = None
    first_token_seconds: float | None = None


def judge_doctor(run: Run) -> Verdict:
    """Off a Thor it rightly finds problems, so it need only reach its end."""
    count = re.search(r"^\w+ problems? found\.", run.output, re.M)
    problems = re.findall(r"^PROBLEM +(\S+)", run.output, re.M)
    if not count:
        return Verdict(failure="it did not finish its report")
    return Verdict(" ".join([count[0], ", ".join(problems)]).strip())


def judge_export(run: Run, transfers: Sequence[Transfer], bundle: Path) -> Verdict:
    weights = [x for x in transfers if x.name.endswith(".safetensors")]
    written = sum(path.stat().st_size for path in bundle.iterdir())
    phases = {"download": sum(x.seconds for x in weights)}
    if announced := [seconds for seconds, text in run.log if "Download:" in text]:
        phases = {"start and checks": announced[0]} | phases
    needless = [x.name for x in weights if x.name.partition("/")[0] in EXPERTS]
    return Verdict(
        f"Downloaded {amount(sum(x.size for x in weights))} and wrote {amount(written)}.",
        phases | {"tracing, writing and checksums": run.seconds - sum(phases.values())},
        f"it downloaded the base's {needless[0]}" if needless else None,
    )


def judge_video(run: Run, path: Path, expected: tuple[int, int, int]) -> Verdict:
    """`expected` is the width, the height and the count of frames."""
    printed = re.findall(r"^  (\S.*?) +([\d.]+) s$", run.stdout.decode(), re.M)
    phases = {name: float(seconds) for name, seconds in printed if name != "total"}
    phases["start and exit"] = run.seconds - sum(phases.values())
    with av.open(str(path)) as container:
        frames = np.stack([x.to_ndarray(format="gray") for x in container.decode(video=0)])
    size = "x".join(map(str, frames.shape[::-1]))
    contrast, motion = min(x.std() for x in frames), np.ptp(frames, axis=0).mean()
    failure = None
    if frames.shape[::-1] != expected:
        failure = f"the video is {size}, not {'x'.join(map(str, expected))}"
    elif min(contrast, motion) < _LEAST_CONTRAST:
        failure = "the video has a flat frame, or stands still"
    return Verdict(f"{size} on {_backend(run)}, least contrast {contrast:.0f}.", phases, failure)


def judge_chat(run: Run) -> Verdict:
    answer, first = run.stdout.decode(errors="replace"), run.first_stdout_seconds
    if first is None or len(set(answer)) < _LEAST_CHARACTERS:
        return Verdict(failure=f"its answer is empty or constant: {answer[:40]!r}")
    phases = {"start, loading and prefill": first}
    if prompt := re.search(r"Prompt: (\d+) tokens at ([\d.]+)", run.output):
        prefill = int(prompt[1]) / max(float(prompt[2]), 0.05)  # The rate has one decimal.
        phases = {"start and loading": first - prefill, "prefill": prefill}
    phases["answer and exit"] = run.seconds - first
    counts = re.search(r"Answer: .*?\.(?=\s)", run.output)
    return Verdict(
        f"First token after {first:.1f} s on {_backend(run)} (must {FIRST_TOKEN_MUST}, goal "
        f"{FIRST_TOKEN_GOAL}). {counts[0] if counts else ''}",
        phases,
        f"the first token took over {FIRST_TOKEN_MUST} s" if first > FIRST_TOKEN_MUST else None,
        first,
    )


def _backend(run: Run) -> str:
    found = re.search(r"using the backend '(\w+)'", run.output)
    return found[1] if found else "a backend that it did not name"
