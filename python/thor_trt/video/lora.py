"""`thor_trt.Lora`, its options on the command line, and which expert a file is for."""

from __future__ import annotations

import argparse
import logging
import math
import numbers
import os
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from thor_trt import command_line
from thor_trt.adapters.lora_file import LoraFile
from thor_trt.contracts import Shape
from thor_trt.errors import Error
from thor_trt.models.wan_names import EXPERTS, HIGH, LOW, expert_named_by
from thor_trt.models.wan_preset_names import notes_on_missing_presets, preset_named_by

logger = logging.getLogger(__name__)

Expert = Literal["high", "low"]

FLAGS: dict[Expert | None, str] = {None: "--lora", "high": "--lora-high", "low": "--lora-low"}
PARTS: dict[Expert | None, str | None] = {None: None, "high": HIGH, "low": LOW}


@dataclass(frozen=True)
class Lora:
    """A safetensors file, with a strength. `expert` is "high", "low", or None for both."""

    file: str | os.PathLike[str]
    strength: float = 1.0
    expert: Expert | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.file, str | os.PathLike):
            raise Error(f"a LoRA's file must be a path, not a {type(self.file).__name__}.")
        if not isinstance(self.strength, numbers.Real) or not math.isfinite(self.strength):
            raise Error(f"a LoRA's strength must be a finite number, not {self.strength!r}.")
        if self.expert not in tuple(PARTS):
            raise Error(f"a LoRA's expert is 'high', 'low' or None, not {self.expert!r}.")

    @property
    def path(self) -> Path:
        return command_line.path(os.fspath(self.file))

    @property
    def part(self) -> str | None:
        """The expert's name in a bundle."""
        return PARTS[self.expert]


def loras_in(args: argparse.Namespace) -> list[Lora]:
    """Those of the options in `FLAGS`, each of which is a list of FILE[:STRENGTH]."""
    given = zip(FLAGS, (args.lora, args.lora_high, args.lora_low), strict=True)
    return [_parse(text, expert) for expert, texts in given for text in texts]


def _parse(text: str, expert: Expert | None) -> Lora:
    file, colon, number = text.rpartition(":")
    if not colon or "/" in number or number.lower().endswith(".safetensors"):
        file, number = text, "1"
    try:
        lora = Lora(file, float(number), expert)
    except (ValueError, Error):
        raise Error(
            f"{FLAGS[expert]} {text}: {number!r} is no strength. Write it like FILE:0.8."
        ) from None
    if (named := expert_named_by(file)) not in (None, lora.part):
        flag = FLAGS["high" if named == HIGH else "low"]
        raise _misnamed(lora, str(named), f"Give it to {flag}, not {FLAGS[expert]}.")
    return lora


def checked_loras(loras: Iterable[Lora] | None, parts: Collection[str]) -> list[Lora]:
    """For a whole bundle. It reads the files' headers, so that a mistake shows before the load."""
    listed = _listed(loras)
    for part in (x for x in EXPERTS if x in parts):
        loras_for(part, listed, parts)
    for lora in listed:
        LoraFile(lora.path)
    return listed


def preset_for(loras: Iterable[Lora]) -> str | None:
    """The one that a distillation LoRA was trained for, by the name that its makers gave it."""
    names = [str(lora.path) for lora in loras if lora.strength]
    if preset := preset_named_by(names):
        logger.info(
            "Preset %s, which the LoRA was trained for. The preset none turns it off.", preset
        )
        return preset
    for note in notes_on_missing_presets(names):
        logger.warning("%s", note)
    return None


def _listed(loras: Iterable[Lora] | None) -> list[Lora]:
    listed = list(loras) if isinstance(loras, Iterable) else None if loras else []
    if listed is None or not all(isinstance(lora, Lora) for lora in listed):
        raise Error("give a list of LoRAs, such as [thor_trt.Lora('style.safetensors', 0.8)].")
    return listed


def loras_for(part: str, loras: Iterable[Lora] | None, parts: Collection[str]) -> list[Lora]:
    """Those that change `part`, of a bundle that has `parts`."""
    for lora in (listed := _listed(loras)):
        if lora.part not in (None, *parts):
            raise Error(
                f"{lora.file} is given for the {EXPERTS[str(lora.part)]} expert, which this bundle "
                "does not have. Leave it out."
            )
    chosen = [lora for lora in listed if lora.part in (None, part) and lora.strength]
    for lora in chosen:
        if (named := expert_named_by(lora.path.name)) not in (None, part):
            raise _misnamed(lora, str(named), "Give it to that expert alone.")
    return chosen


def keys_for(part: str, shapes: Mapping[str, Shape]) -> dict[str, Shape]:
    """A file that was saved from a whole pipeline may tell the experts apart by a prefix."""
    low = {key for key in shapes if f"{LOW}." in key or "low_noise_model." in key}
    return {key: x for key, x in shapes.items() if not low or (key in low) == (part == LOW)}


def _misnamed(lora: Lora, named: str, fix: str) -> Error:
    return Error(
        f"{lora.file} is named for the {EXPERTS[named]} expert, and would spoil the other. {fix} "
        "If the name misleads, rename the file."
    )
