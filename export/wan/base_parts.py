"""The text encoder, the VAE and the tokenizer in a bundle: what they take, and writing them."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path

from export.checkpoints.weights import Weights
from export.surgery.plan import Plan
from export.wan.source.models import Source
from export.wan.vae.fast_source import FastDecoder
from thor_trt.bundle.manifest import TOKENIZER_NAME
from thor_trt.models.wan import FAST_DECODER

# Width and height, frames, and frames a second, as the models were trained.
_DEFAULT_VIDEOS = {
    "t2v": ([832, 480], 81, 16),
    "i2v": ([832, 480], 81, 16),
    "ti2v": ([1280, 704], 121, 24),
    "miniature": ([96, 64], 9, 16),  # A matter of seconds on a CPU.
}


def base_plans(
    source: Source, plugins: bool, fast: FastDecoder | None
) -> dict[str, tuple[Plan, Weights]]:
    """By part. A model that takes no image needs no VAE encoder."""
    graphs = source.base.graphs(plugins, source.variant != "t2v") if source.base else {}
    plans = {
        name: (graph.plan(), model.weights.only(graph.shapes))
        for name, (graph, model) in graphs.items()
    }
    return plans | ({FAST_DECODER: (fast.graph(plugins).plan(), fast.weights)} if fast else {})


def write_tokenizer(folder: Path, source: Source) -> None:
    if source.base:
        (folder / TOKENIZER_NAME).write_bytes(source.base.tokenizer)


def pipeline_config(source: Source) -> Mapping[str, object]:
    if not source.base:
        return {}
    is_miniature = source.origin["kind"] == "miniature"
    size, frames, fps = _DEFAULT_VIDEOS["miniature" if is_miniature else source.architecture]
    return {
        "variant": source.variant,
        "boundary_ratio": source.boundary_ratio,
        "scheduler": source.base.scheduler,
        "latents_mean": source.base.vae.config["latents_mean"],
        "latents_std": source.base.vae.config["latents_std"],
        "default_size": size,
        "default_frames": frames,
        "fps": fps,
    }
