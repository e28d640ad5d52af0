"""Where a Wan2.2 export gets its configs and weights: diffusers' layout, or the miniature."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from export.checkpoint import Checkpoint, Weights
from export.repository import Repository, contents, open_repository, read_json
from export.wan import miniature
from export.wan.config import GATE, Config, parse_config, tensor_shapes
from export.wan.options import EXAMPLE_MODEL
from thor_trt.errors import Error

_INDEX = "model_index.json"
_PIPELINES = ("WanPipeline", "WanImageToVideoPipeline", "WanDMDPipeline")
_PART_NAMES = ("transformer", "transformer_2")  # The high-noise expert, then the low-noise one.


@dataclass(frozen=True)
class Part:
    config: Config  # Every constructor argument of diffusers' class, and nothing else.
    weights: Weights

    @property
    def has_gate(self) -> bool:
        return f"blocks.0.{GATE}.weight" in self.weights.shapes

    def tensor(self, key: str) -> Tensor:
        """In the type that the checkpoint stores."""
        return self.weights.tensor(key)

    def state_dict(self) -> dict[str, Tensor]:
        return {key: self.tensor(key) for key in self.weights.shapes}


@dataclass(frozen=True)
class Source:
    parts: dict[str, Part]
    per_frame_timestep: bool
    vae_stride: tuple[int, int, int]
    origin: dict[str, Any]  # The manifest's `source`.

    def download_bytes(self) -> int:
        return sum(checkpoint.download_bytes() for checkpoint in self._checkpoints())

    def fetch(self) -> None:
        """Downloads the weights that are not here yet, and checks every file's header."""
        for part in self.parts.values():
            if isinstance(part.weights, Checkpoint):
                has_gate = part.weights.holds(f"blocks.0.{GATE}.weight")
                part.weights.shapes = tensor_shapes(part.config, has_gate)
                part.weights.open()

    def _checkpoints(self) -> list[Checkpoint]:
        weights = (part.weights for part in self.parts.values())
        return [checkpoint for checkpoint in weights if isinstance(checkpoint, Checkpoint)]


def open_source(model: str | None) -> Source:
    """A folder, a Hugging Face id, or None for the miniature. Downloads no weights yet."""
    return _open_miniature() if model is None else _open_pipeline(open_repository(model))


def reopen_source(origin: Mapping[str, Any], model: str | None = None) -> Source:
    """`model` if it is given, else the checkpoint that a manifest's `source` describes."""
    if model is not None:
        return open_source(model)
    if origin.get("kind") == "hub":
        repository = open_repository(str(origin.get("id")), str(origin.get("revision")))
        return _open_pipeline(repository)
    if origin.get("kind") == "miniature":
        source = _open_miniature()
        if origin != source.origin:
            raise Error("this bundle holds another release's miniature. Export it again.")
        return source
    raise Error(
        f"this bundle was exported from a folder named {origin.get('name')!r}. "
        "Say where that is with --model."
    )


def _open_miniature() -> Source:
    name, seed = "t2v", 0
    variant = miniature.VARIANTS[name]
    config = variant.config()
    parts = {
        part: Part(config, miniature.RandomWeights(tensor_shapes(config), part, seed))
        for part in variant.parts
    }
    origin = {"kind": "miniature", "variant": name, "seed": seed, "revision": miniature.REVISION}
    return Source(parts, variant.per_frame_timestep, variant.vae_stride, origin)


def _open_pipeline(repository: Repository) -> Source:
    where = repository.describe(_INDEX)
    fix = f"Give --model the top folder of a Wan2.2 diffusers checkpoint, such as {EXAMPLE_MODEL}."
    if not repository.has(_INDEX):
        raise Error(f"{where} is missing; {contents(repository)}. {fix}")
    index = read_json(repository, _INDEX)
    if index.get("_class_name") not in _PIPELINES:
        raise Error(f"{where} describes a {index.get('_class_name')}, not Wan2.2. {fix}")
    names = [name for name in _PART_NAMES if index.get(name) not in (None, [None, None])]
    if not names:
        raise Error(f"{where} lists no transformer. {fix}")
    per_frame_timestep = index.get("expand_timesteps") or False
    if not isinstance(per_frame_timestep, bool):
        raise Error(f"{where}: expand_timesteps is {per_frame_timestep!r}; use true or false.")
    parts = {name: _open_part(repository, name) for name in names}
    stride = _vae_stride(repository, parts[names[0]].config)
    return Source(parts, per_frame_timestep, stride, repository.origin)


def _open_part(repository: Repository, name: str) -> Part:
    file = f"{name}/config.json"
    config = parse_config(read_json(repository, file), repository.describe(file))
    shapes = tensor_shapes(config)
    return Part(config, Checkpoint(repository, name, "diffusion_pytorch_model", shapes))


def _vae_stride(repository: Repository, config: Config) -> tuple[int, int, int]:
    name = "vae/config.json"
    # Without the VAE's folder, the latent channels tell the two released VAEs apart.
    released = {variant.out_channels: variant.vae_stride for variant in miniature.VARIANTS.values()}
    if not repository.has(name) and config["out_channels"] in released:
        return released[config["out_channels"]]
    vae = read_json(repository, name)
    temporal, spatial = vae.get("scale_factor_temporal", 4), vae.get("scale_factor_spatial", 8)
    if any(type(factor) is not int or factor < 1 for factor in (temporal, spatial)):
        raise Error(f"{repository.describe(name)}: the scale factors must be positive integers.")
    return temporal, spatial, spatial
