"""The models that a Wan export reads, and what is known about them."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from export.checkpoints.gguf_files import GGUF_PRECISION, block_formats
from export.checkpoints.repository import Repository
from export.checkpoints.tensor_files import TensorFiles
from export.wan.options import Options
from export.wan.source.base import Base
from export.wan.source.base_choice import (
    INDEX,
)
from export.wan.source.config import Config, variant_of
from export.wan.source.part import Part
from export.wan.source.shapes import tensor_shapes
from export.wan.transformer.precision import own_precision
from thor_trt.contracts import WeightFormat
from thor_trt.errors import Error


@dataclass(frozen=True)
class Source:
    parts: dict[str, Part]  # The transformers.
    per_frame_timestep: bool
    origin: dict[str, Any]  # The manifest's `source`.
    preset: str | None = None  # What it is known to be trained for.
    home: Repository | None = None  # The folder that --model named.
    lone_expert: bool = False  # Its one transformer is named as one of two.
    base: Base | None = None
    boundary_ratio: float | None = None
    notes: tuple[str, ...] = ()
    lora_files: list[TensorFiles] = field(default_factory=list)

    @property
    def is_pipeline(self) -> bool:
        return self.home is not None and self.home.has(INDEX)

    @property
    def architecture(self) -> str:
        return variant_of(shared_config(self.parts))

    @property
    def variant(self) -> str:
        """TI2V's architecture takes an image only with a timestep for each frame."""
        return (
            "t2v"
            if self.architecture == "ti2v" and not self.per_frame_timestep
            else self.architecture
        )

    @property
    def vae_stride(self) -> tuple[int, int, int]:
        usual = (4, 16, 16) if self.architecture == "ti2v" else (4, 8, 8)
        return self.base.vae_stride if self.base else usual

    @property
    def needed_precision(self) -> WeightFormat | None:
        """The default for weights that are quantised in a format that the kernels lack."""
        stored = [part.stored for part in self.parts.values() if part.stored]
        # Beside NVFP4 or FP8 layers, decoded ones run in BF16 while those keep their format.
        if any(x.decoded and not own_precision(x) for x in stored):
            return "bf16"
        return GGUF_PRECISION if any(block_formats(x.files) for x in stored) else None

    def prepare(self, options: Options) -> None:
        """Applies the options that say how to read the checkpoint."""
        for name, part in self.parts.items():
            if part.stored:
                part.stored.convention = options.nvfp4_convention
            if options.attention != "vsa":
                ungated = part.weights.only(tensor_shapes(part.config))
                self.parts[name] = replace(part, weights=ungated)

    def download_bytes(self) -> int:
        models = [part.stored.files for part in self._models() if part.stored]
        return sum(files.download_bytes() for files in models + self.lora_files)

    def fetch(self) -> None:
        """Downloads the weights that are not here yet."""
        for files in self.lora_files:
            files.fetch()
        for part in self._models():
            if part.stored:
                part.stored.open()

    def _models(self) -> list[Part]:
        return [
            *self.parts.values(),
            *([self.base.text_encoder, self.base.vae] if self.base else ()),
        ]


def shared_config(parts: Mapping[str, Part]) -> Config:
    first, *others = (part.config for part in parts.values())
    for key in ("in_channels", "out_channels", "text_dim"):
        if others and first[key] != others[0][key]:
            raise Error(
                f"the two experts have {key} {first[key]} and {others[0][key]}, so they are of "
                "different models. Give both experts of one model."
            )
    return first
