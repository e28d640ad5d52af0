"""The rows of `wan_video` that its text-to-video run lacks: the VAE's encoder, the fast decoder."""

from __future__ import annotations

import functools
import statistics
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from benchmarks.common.row import Row
from benchmarks.common.timing import relative_error
from benchmarks.runner.gpu import alone
from benchmarks.wan import wan_video_models as models
from benchmarks.wan.wan_video_models import Sizes
from export.wan.vae.fast_graph import RELEASED_WIDTHS, fast_decoder_graph
from export.wan.vae.graph import vae_graphs
from export.wan.verify.fast_decoder import decode_plainly
from thor_trt.models.wan import FAST_DECODER, VAE_ENCODER
from thor_trt.runtime.eager.backend import TorchBackend
from thor_trt.video.pipeline import WanPipeline
from thor_trt.video.vae import Vae

_LIMIT = 0.05
_ROUNDS = 3


def encoder_row(sizes: Sizes, backend: TorchBackend, ours: Vae, peer: Any, card: str) -> Row:
    """An image and then grey frames, as I2V encodes. `peer` is diffusers' VAE."""
    graphs = vae_graphs(sizes.vae)
    for part in VAE_ENCODER:
        plan = graphs[part].plan()
        backend.add(part, plan.model, models.weights_from(peer.state_dict(), plan))
    image = np.random.default_rng(0).uniform(-1, 1, (sizes.height, sizes.width, 3)).astype("f4")
    frames = [image, *[np.zeros_like(image)] * (sizes.frames - 1)]
    video = torch.from_numpy(np.stack(frames)).to(backend.device, peer.dtype)
    video = video.permute(3, 0, 1, 2)[None].contiguous()
    mean, std = (torch.tensor(sizes.vae[f"latents_{x}"]).view(-1, 1, 1, 1) for x in ("mean", "std"))

    def theirs() -> torch.Tensor:
        return (peer.encode(video).latent_dist.mode().cpu() - mean) / std

    error = relative_error(torch.from_numpy(ours.encode(frames)), theirs(), _LIMIT)
    ours_ms, peer_ms = _in_turns(lambda: ours.encode(frames), theirs)
    return Row("wan_video_vae_encoder", card, ours_ms, "diffusers, BF16", peer_ms, error)


def fast_decoder_row(
    sizes: Sizes, backend: TorchBackend, pipeline: WanPipeline, shape: tuple[int, ...], card: str
) -> Row:
    """From latents of this `shape` to bytes on the host. The error is from the math in FP32."""
    graph = fast_decoder_graph(sizes.vae, RELEASED_WIDTHS, normalised=True)
    weights = {key: models.draw(key, x, backend.device) for key, x in graph.shapes.items()}
    weights["decoder.22.weight"] *= 0.2
    weights["decoder.22.bias"] += 0.5  # Few pixels reach the clamp.
    plan = graph.plan()
    backend.add(FAST_DECODER, plan.model, models.weights_from(weights, plan))
    latents = torch.randn(shape)
    fast, full = (functools.partial(pipeline.decode, latents.numpy(), x) for x in ("fast", "full"))
    wide = {key: x.float() for key, x in weights.items()}
    expected = decode_plainly(wide, latents[:, :, :3].to(backend.device)).cpu()
    error = relative_error(torch.from_numpy(fast()[: len(expected)]) / 255, expected, _LIMIT)
    ours_ms, peer_ms = _in_turns(fast, full)
    return Row("wan_video_fast_decoder", card, ours_ms, "our full decoder", peer_ms, error)


def _in_turns(*sides: Callable[[], object]) -> list[float]:
    """Median milliseconds. Each side ends with its result on the host."""

    def timed(work: Callable[[], object]) -> float:
        start = time.perf_counter()
        work()
        return 1e3 * (time.perf_counter() - start)

    with alone():
        rounds = [[timed(side) for side in sides] for _ in range(_ROUNDS)]
    return [statistics.median(times) for times in zip(*rounds, strict=True)]
