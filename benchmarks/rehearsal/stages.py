"""Runs the stages in scratch folders, and reports each as it ends."""

from __future__ import annotations

import contextlib
import json
import os
import shlex
import shutil
import sys
import tempfile
from argparse import Namespace
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from pathlib import Path
from typing import Any

from benchmarks.common.stand_in_hub import COMMIT, Content, Repository, StandInHub
from benchmarks.rehearsal import judging, qwen_release, readme, wan_release
from benchmarks.rehearsal.child import Run, run_child
from benchmarks.rehearsal.judging import Verdict
from thor_trt.errors import amount
from thor_trt.models.wan_names import EXPERTS

_VIDEO, _SMALL_VIDEO = (832, 480, 81), (96, 64, 9)
_QUESTION = "Why is the sky blue?\n"
_TAIL_CHARACTERS = 2500


class Rehearsal:
    def __init__(self, args: Namespace, folder: Path) -> None:
        """The commands run in `folder`, so the bundles go there."""
        self._args, self._folder, self._commands = args, folder, readme.commands()
        self._environment = _environment()
        self.results: list[dict[str, Any]] = []

    def doctor(self) -> None:
        self._stage("doctor", judging.judge_doctor, statuses=(0, 1))

    def wan(self) -> None:
        small = self._args.miniature
        width, height, frames = size = _SMALL_VIDEO if small else _VIDEO
        smaller = ("--size", f"{width}x{height}", "--frames", str(frames)) if small else ()
        video = self._path_after("generate", "-o")
        with self._exported("export wan22", wan_release.repositories(small)) as is_there:
            if is_there:
                self._stage("generate", lambda run: judging.judge_video(run, video, size), *smaller)

    def qwen(self) -> None:
        repositories = qwen_release.repositories(self._args.miniature)
        with self._exported("export qwen3-next", repositories) as is_there:
            if is_there:
                self._stage("chat", judging.judge_chat, typed=_QUESTION)

    @contextlib.contextmanager
    def _exported(self, stage: str, repositories: Mapping[str, Repository]) -> Iterator[bool]:
        """The downloads are gone by then, which leaves the memory to the bundle's cached files."""
        bundle = self._path_after(stage, "--out")
        with (
            tempfile.TemporaryDirectory(prefix="thor-trt-", dir=self._args.downloads) as home,
            StandInHub(repositories) as hub,
        ):
            self._environment |= {"HF_ENDPOINT": hub.url, "HF_HOME": str(Path(home).resolve())}
            if self._args.skip_download:
                _fill_cache(Path(home, "hub"), repositories)
            if self._args.dry_run:
                self._stage(stage, lambda run: Verdict(run.stdout.decode().strip()), "--dry-run")
                is_there = False
            else:
                is_there = self._stage(
                    stage, lambda run: judging.judge_export(run, hub.transfers, bundle)
                )
            hub.shutdown()
        yield is_there
        for path in self._folder.iterdir():  # Also what a failed export left.
            if path.is_dir():
                shutil.rmtree(path)

    def _path_after(self, stage: str, option: str) -> Path:
        words = self._commands[stage]
        return self._folder / words[words.index(option) + 1]

    def _stage(
        self,
        stage: str,
        judge: Callable[[Run], Verdict],
        *more_words: str,
        typed: str = "",
        statuses: tuple[int, ...] = (0,),
    ) -> bool:
        program, *words = command = [*self._commands[stage], *more_words]
        print(f"$ {shlex.join(command)}", flush=True)
        python = [sys.executable, *(["-m", "thor_trt"] if program == "thor-trt" else [])]
        limit = self._args.time_limit
        run = run_child([*python, *words], self._folder, self._environment, typed, limit)
        if run.status in statuses:
            verdict = judge(run)
        elif run.status is None:
            verdict = Verdict(failure=f"it was ended at its time limit of {limit:g} s")
        else:
            verdict = Verdict(failure=f"it ended with status {run.status}")
        _describe(stage, run, verdict)
        self.results.append(
            {"stage": stage, "command": shlex.join(command), "seconds": run.seconds}
            | {"host_bytes": run.host_bytes, "gpu_bytes": run.gpu_bytes}
            | asdict(verdict)
            | {"log": run.log}
        )
        if self._args.json:
            scale = {x: getattr(self._args, x) for x in ("miniature", "skip_download")}
            self._args.json.write_text(json.dumps(scale | {"stages": self.results}, indent=1))
        return verdict.failure is None


def _describe(stage: str, run: Run, verdict: Verdict) -> None:
    gpu = "unknown" if run.gpu_bytes is None else amount(run.gpu_bytes)
    print(f"  {run.seconds:.1f} s. Peak memory: host {amount(run.host_bytes)}, GPU {gpu}.")
    for phase, seconds in verdict.phases.items():
        print(f"    {phase:<32}{seconds:7.1f} s")
    print(f"  {verdict.summary}", flush=True)
    if verdict.failure:
        tail = run.output[-_TAIL_CHARACTERS:]
        print(f"error: {stage}: {verdict.failure}. Its last output:\n{tail}", file=sys.stderr)


def _environment() -> dict[str, str]:
    """Without the user's Hub settings and token, and with paths that hold in another folder."""
    kept = {key: x for key, x in os.environ.items() if not key.startswith(("HF_", "HUGGING"))}
    paths = [f"{readme.ROOT}", f"{readme.ROOT}/python", *kept.get("PYTHONPATH", "").split(":")]
    kept["PYTHONPATH"] = os.pathsep.join(str(Path(path).resolve()) for path in paths if path)
    for name in ("THOR_TRT_LIBRARY_DIR", "THOR_TRT_CACHE_DIR"):
        if kept.get(name):
            kept[name] = str(Path(kept[name]).resolve())
    return kept | {"no_proxy": "*", "HF_HUB_DISABLE_TELEMETRY": "1"}


def _fill_cache(cache: Path, repositories: Mapping[str, Repository]) -> None:
    """As an earlier download would have left it."""

    def write(path: Path, content: Content) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("wb") as file:
            file.writelines(content.pieces)

    files = {
        cache / f"models--{repository.replace('/', '--')}/snapshots/{COMMIT}/{name}": content
        for repository, contents in repositories.items()
        for name, content in contents.items()
        if name.partition("/")[0] not in EXPERTS
    }
    with ThreadPoolExecutor() as pool:
        list(pool.map(write, files, files.values()))
