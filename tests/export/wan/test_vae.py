"""The VAE's graphs and their runtime class, against diffusers."""

import collections
import itertools

import numpy as np
import pytest
import torch
from diffusers import AutoencoderKLWan
from torch.utils._python_dispatch import TorchDispatchMode

from benchmarks.common.peak_memory import peak_memory
from engines.graph import check_volumes
from export.verify.finding import relative_error
from export.wan.source.base import vae_shapes
from export.wan.source.base_configs import parse_vae_config
from export.wan.source.miniature import RandomWeights
from export.wan.vae.graph import vae_graphs
from tests.export.wan.base_graphs import fp32_session, rtx_builds
from tests.support import exports
from tests.support.gpu import needs_gpu
from tests.support.nvidia import needs_rtx
from tests.support.qwen_models import on_each_backend
from thor_trt import Error
from thor_trt.bundle.onnx_files import declared_inputs, states
from thor_trt.command_line import Size
from thor_trt.models.wan import VAE_DECODER, VAE_ENCODER, VAE_KIND
from thor_trt.runtime.eager.standard_ops import STANDARD_OPS
from thor_trt.runtime.loading import open_backend
from thor_trt.video.vae import Vae

WAN22 = {"z_dim": 48, "is_residual": True, "patch_size": 2, "scale_factor_spatial": 16}
WAN22 |= {"in_channels": 12, "out_channels": 12, "base_dim": 160, "decoder_base_dim": 256}
RELEASED = {"wan2.1": {"z_dim": 16}, "wan2.2": WAN22}
over_releases = pytest.mark.parametrize("release", RELEASED)
over_variants = pytest.mark.parametrize("variant", ["i2v", "ti2v"])
over_standard_variants = pytest.mark.parametrize("variant", ["t2v", "ti2v"])


def config_of(release, **changes):
    sizes = RELEASED[release] | changes
    statistics = dict.fromkeys(("latents_mean", "latents_std"), [1.0] * sizes["z_dim"])
    return parse_vae_config(sizes | statistics, release)


def random(*shape):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(0))


def caches(outputs):
    return {name.removeprefix("next_"): x for name, x in outputs.items() if "cache" in name}


def opened(variant, backend_name="reference", options=("--precision", "bf16")):
    bundle = exports.bundle(variant, *options)
    manifest, backend = open_backend(bundle, backend_name, "wan22")
    return Vae(backend, manifest), backend, manifest


@over_releases
def test_the_released_shapes_are_diffusers(release):
    with torch.device("meta"):
        tensors = AutoencoderKLWan(**RELEASED[release]).state_dict()
    assert vae_shapes(config_of(release)) == {key: x.shape for key, x in tensors.items()}


@over_releases
def test_no_tensor_reaches_2_to_the_31_at_720p(release):
    config = config_of(release)
    stride = [4, *[config["scale_factor_spatial"]] * 2]
    settings = {"vae_stride": stride, "patch": [1, 1, 1], "per_frame_timestep": False}
    manifest = {"config": settings, "options": {"attention": "fp8"}}

    def check(model, size):
        (profile,) = VAE_KIND.profiles(manifest, declared_inputs(model), size=[size])
        check_volumes(model, profile.largest, profile.label)

    models = {part: graph.plan().outline() for part, graph in vae_graphs(config, True).items()}
    for model in models.values():
        check(model, Size(1280, 720))
    with pytest.raises(Error, match=r"2\^31"):
        check(models[VAE_DECODER[1]], Size(3840, 2160))


@over_releases
@torch.no_grad()
def test_the_chained_graphs_equal_diffusers_in_fp32(release):
    """In onnxruntime and at the released depth, so a slip that BF16 would hide shows."""
    config = config_of(release, base_dim=4, decoder_base_dim=8)
    weights = RandomWeights(vae_shapes(config), "vae", 0)
    model = AutoencoderKLWan(**config).eval()
    model.load_state_dict({key: weights.tensor(key) for key in weights.shapes})
    graphs = vae_graphs(config, plugins=False)
    sessions = {part: fp32_session(graph, weights) for part, graph in graphs.items()}

    def chained(parts, source, chunks, result):
        cache = {}
        for index, chunk in enumerate(chunks):
            outputs = sessions[parts[index > 0]].outputs({source: chunk, **cache})
            yield outputs.pop(result)
            cache = caches(outputs)

    latents = random(1, config["z_dim"], 4, 2, 3)
    video = model.decode(latents).sample
    frames = video[0].permute(1, 2, 3, 0)
    ours = torch.cat([*chained(VAE_DECODER, "latents", latents.split(1, 2), "frames")])
    assert relative_error(ours.clamp(-1, 1), frames) < 2e-5
    ours = torch.cat([*chained(VAE_ENCODER, "frames", frames.split([1, 4, 4, 4]), "latents")], 2)
    assert relative_error(ours, model.encode(video).latent_dist.mode()) < 2e-5


@torch.no_grad()
def assert_matches_diffusers(variant, backend):
    vae, *_ = opened(variant, backend)
    model = AutoencoderKLWan.from_pretrained(exports.checkpoint(variant) / "vae")
    mean, std = (
        torch.tensor(model.config[key]).view(-1, 1, 1, 1) for key in ("latents_mean", "latents_std")
    )
    for size in (4, 3, 5), (1, 1, 2), (4, 3, 5):  # A video leaves nothing behind for the next.
        latents = random(1, len(mean), *size)
        video = model.decode(latents * std + mean).sample
        frames = video[0].permute(1, 2, 3, 0).numpy()
        chunks = list(vae.decode(latents.numpy()))
        assert [(len(x), x.dtype) for x in chunks] == [
            (n, np.uint8) for n in (1, 4, 4, 4)[: size[0]]
        ]
        noise = np.concatenate(chunks) / 255 - (frames + 1) / 2
        assert -10 * np.log10(np.mean(noise**2)) > 46  # Decibels. The whole pipeline needs 40.
        expected = (model.encode(video).latent_dist.mode() - mean) / std
        assert relative_error(torch.from_numpy(vae.encode(iter(frames))), expected) < 0.02


@over_variants
def test_the_runtime_matches_diffusers(variant):
    assert_matches_diffusers(variant, "reference")


@needs_gpu
@over_variants
def test_the_runtime_matches_diffusers_on_the_gpu(variant):
    assert_matches_diffusers(variant, "cuda")


@pytest.mark.parametrize(("release", "passes"), [("wan2.1", [0, 1]), ("wan2.2", [3, 5])])
def test_nearly_every_step_is_the_end_of_a_convolution(release, passes):
    """The rest are the encoder's input, and Wan2.2's shortcuts. Every ring is updated in place."""
    graphs = vae_graphs(config_of(release), plugins=True)
    for part, count in zip((VAE_DECODER[1], VAE_ENCODER[1]), passes, strict=True):
        graph = graphs[part].plan().model.graph
        assert [node.op_type for node in graph.node].count("VideoActivation") == count
        rings = [x.name for x in graph.input if x.name.startswith("cache.") and x.name != "cache.0"]
        assert len(rings) > 20 and states(graph) == rings


@on_each_backend
@pytest.mark.parametrize("side", ["decoder", "encoder"])
def test_memory_does_not_grow_with_a_videos_length(side, backend):
    vae, *_ = opened("ti2v", backend)
    # Enough frames to outweigh what varies between runs: Python's free lists fill, and a busy GPU
    # still holds one call's pinned buffer when the next call takes another.
    latents, frame = random(1, 48, 52, 4, 6).numpy(), random(64, 96, 3).numpy()

    def run(length):
        if side == "encoder":
            return vae.encode(itertools.repeat(frame, 4 * length - 3))
        return sum(map(len, vae.decode(latents[:, :, :length])))

    run(4)
    short, long = (peak_memory(lambda n=n: run(n)) for n in (4, 52))
    frames_bytes = 4 * (52 - 4) * frame.size
    assert 0 < long.gpu <= short.gpu if backend == "cuda" else long.gpu == 0
    assert long.host - short.host < frames_bytes / 3  # The latents do grow.


class Tally(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = collections.Counter()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.calls[func.overloadpacket.__name__] += 1
        return func(*args, **(kwargs or {}))


def assert_lean(variant, backend_name, monkeypatch):
    _, backend, manifest = opened(variant, backend_name, ["--no-plugins"])
    latents = random(1, len(manifest["config"]["latents_mean"]), 1, 3, 5)
    outputs = backend.open(VAE_DECODER[0]).run({"latents": latents})
    cache = caches(outputs)
    graph, layouts, conv = backend.open(VAE_DECODER[1]), [], STANDARD_OPS["Conv"]
    with Tally() as tally:
        outputs = graph.run(
            {"latents": latents, **cache}, ["frames", *(f"next_{x}" for x in cache)]
        )
    assert tally.calls["sigmoid"] == 0 and tally.calls["silu"] == len(cache) - 3
    for name in cache:  # A cache that was a view would keep more frames alive than its own.
        tensor = outputs[f"next_{name}"].tensor
        assert tensor.untyped_storage().nbytes() == tensor.nbytes

    def watched(x, *others, **attributes):
        layouts.append(x.is_contiguous(memory_format=torch.channels_last_3d))
        return conv(x, *others, **attributes)

    monkeypatch.setitem(STANDARD_OPS, "Conv", watched)
    backend.close(VAE_DECODER[1])
    backend.open(VAE_DECODER[1]).run({"latents": latents, **cache})
    assert len(layouts) > 20 and all(layouts[1:])


@over_standard_variants
def test_no_pass_or_memory_is_wasted_without_plugins(variant, monkeypatch):
    assert_lean(variant, "reference", monkeypatch)


@needs_gpu
@over_standard_variants
def test_no_pass_or_memory_is_wasted_without_plugins_on_the_gpu(variant, monkeypatch):
    assert_lean(variant, "cuda", monkeypatch)


@needs_rtx
@over_standard_variants
def test_tensorrt_rtx_builds_every_graph_without_plugins(variant):
    rtx_builds(exports.bundle(variant, "--no-plugins").glob("vae_*.onnx"))


def test_frames_that_are_not_finite_are_refused():
    with pytest.raises(Error, match="NaN or infinity"):
        list(opened("ti2v")[0].decode(np.full((1, 48, 2, 1, 1), np.nan, np.float32)))
