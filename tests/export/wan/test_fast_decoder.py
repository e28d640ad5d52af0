"""The tiny decoders, beside a plain statement of their math."""

import numpy as np
import pytest
import torch

import thor_trt
from export.__main__ import main
from export.output.writer import write_part
from export.surgery.graph_builder import BF16, GraphBuilder
from export.verify.finding import relative_error
from export.wan.source import miniature
from export.wan.vae.fast_graph import RELEASED_WIDTHS, fast_decoder_graph
from export.wan.vae.fast_miniature import NARROW, write_fast_decoder
from export.wan.vae.fast_source import open_fast_decoder
from export.wan.vae.layers import Video
from export.wan.vae.pixels import output_frames
from export.wan.verify.fast_decoder import decode_plainly
from tests.export.wan.base_graphs import fp32_session, rtx_builds
from tests.export.wan.test_vae import caches, config_of, random
from tests.runtime import stand_ins
from tests.runtime.conftest import cuda, plugins  # noqa: F401
from tests.support import exports
from tests.support.nvidia import needs_rtx
from tests.support.qwen_models import on_each_backend
from thor_trt.runtime.eager.backend import TorchBackend


def test_the_released_decoder_has_its_known_size():
    shapes = fast_decoder_graph(config_of("wan2.1"), RELEASED_WIDTHS, True, True).shapes
    assert sum(map(np.prod, shapes.values())) == pytest.approx(9.8e6, abs=0.05e6)


@pytest.mark.parametrize(("variant", "name"), [("t2v", "LightTAEw2_1"), ("ti2v", "taew2_2")])
def test_the_graph_equals_the_plain_decoder_in_fp32(tmp_path, variant, name):
    path, base = tmp_path / f"{name}.safetensors", miniature.base(variant)
    weights = write_fast_decoder(path, variant, **{"decoder.7.conv.weight": (24, 12, 1, 1)})
    weights["decoder.7.conv.weight"] = weights["decoder.7.conv.weight"][12:]
    fast = open_fast_decoder(str(path), base)
    session = fp32_session(fast.graph(False), fast.weights)
    latents, ours = 2 * random(1, base.vae.config["z_dim"], 3, 2, 3), []
    sizes = [(zoom, width) for zoom, width in zip((1, 2, 4), NARROW, strict=False) for _ in "abc"]
    cache = {f"cache.{i}": torch.zeros(1, 1, 2 * z, 3 * z, c) for i, (z, c) in enumerate(sizes)}
    for chunk in latents.split(1, 2):
        outputs = session.outputs({"latents": chunk, **cache})
        ours.append(outputs["frames"])
        cache = caches(outputs)
    if name.startswith("Light"):
        mean, std = (torch.tensor(base.vae.config[f"latents_{x}"]) for x in ("mean", "std"))
        latents = (latents.movedim(1, -1) * std + mean).movedim(-1, 1)
    expected = decode_plainly(weights, latents) * 2 - 1
    assert relative_error(torch.cat(ours)[3:].clamp(-1, 1), expected) < 2e-5


@on_each_backend
def test_every_bf16_value_is_packed_as_its_nearest_byte(backend):
    graph = GraphBuilder("pixels")
    x = Video(graph.input("x", BF16, (1, "8*height", "8*width", 3)), 3, 1, 8)
    output_frames(graph, x, patch=1, rows_first=True)
    values = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(torch.bfloat16).float()
    values = torch.where((values.abs() > 1e-6) & (values.abs() < 1e30), values, 0)
    frames = values.repeat(3).view(1, 256, 256, 3)
    part = TorchBackend(backend).add("pixels", graph.plan().model, {})
    packed = part.run({"x": frames})["packed_frames"].numpy()
    expected = ((frames.double().clamp(-1, 1) + 1) * 127.5).round()
    np.testing.assert_array_equal(packed.view(np.uint8).reshape(frames.shape), expected)


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    folder = tmp_path_factory.mktemp("fast")
    weights = write_fast_decoder(file := folder / "taew2_2.safetensors", "ti2v")
    options = ["--model", str(exports.checkpoint("ti2v")), "--fast-decoder", str(file)]
    export = ["wan22", "--out", str(folder / "out"), "--no-build", "--precision", "bf16"]
    assert main([*export, "--size", "64x32", *options]) == 0
    return folder / "out", options, weights


@on_each_backend
def test_a_video_from_the_fast_decoder(exported, backend):
    pipeline = thor_trt.WanPipeline(exported[0], backend)
    video = {"width": 64, "height": 32, "frames": 9, "steps": 1, "guidance": 1, "seed": 0}
    frames = pipeline("a fox", decoder="fast", **video)
    assert "vae_decoder_first" not in pipeline._backend._graphs
    latents = torch.from_numpy(pipeline("a fox", output="latents", **video))
    expected = decode_plainly(exported[2], latents).numpy()
    assert expected.std() > 0.05 and -10 * np.log10(np.mean((frames / 255 - expected) ** 2)) > 40


def test_its_engine_gives_the_same_frames(exported, tmp_path, cuda):  # noqa: F811
    folder = stand_ins.with_engines(exported[0], tmp_path / "b", "--size", "64x32", "--frames", "5")
    latents = random(1, 48, 3, 2, 4)
    pipelines = (thor_trt.WanPipeline(folder, x) for x in ("tensorrt", "reference"))
    np.testing.assert_array_equal(*(x.decode(latents, "fast") for x in pipelines))


def test_verify_compares_it(exported, tmp_path, capsys):
    bundle, options, _ = exported
    verify = ["verify", str(bundle), "--backend", "reference"]
    assert main([*verify, *options[:2]]) == 2
    assert "Say where that is with --fast-decoder" in capsys.readouterr().err
    assert main([*verify, *options]) == 0
    assert "ok   fast_decoder on reference" in capsys.readouterr().out
    write_fast_decoder(
        other := tmp_path / "lighttaew2_2.safetensors", "ti2v"
    )  # The other normalisation.
    assert main([*verify, *options[:3], str(other)]) == 1
    assert "FAIL fast_decoder" in capsys.readouterr().out


@needs_rtx
def test_tensorrt_rtx_builds_it_without_plugins(exported, tmp_path):
    fast = open_fast_decoder(exported[1][-1], miniature.base("ti2v"))
    write_part(tmp_path, "fast_decoder", fast.graph(False).plan(), fast.weights, lambda _: None)
    rtx_builds([tmp_path / "fast_decoder.onnx"])


@pytest.mark.parametrize(
    ("name", "variant", "changes", "message"),
    [
        ("tiny.safetensors", "t2v", {}, "does not say which tiny decoder"),
        ("taew2_1.pth", "t2v", {}, "pickle"),
        ("taew2_2.safetensors", "ti2v", {}, "of 48 channels.* taew2_1"),
        ("taew2_1_super.safetensors", "t2v", {"decoder.8.weight": (3,)}, "not have the layers"),
        ("taew2_1.safetensors", "t2v", {"decoder.13.conv.weight": (8, 8, 1, 1)}, "has shape"),
    ],
)
def test_files_that_are_refused(tmp_path, name, variant, changes, message):
    write_fast_decoder(tmp_path / name, variant, **changes)
    with pytest.raises(thor_trt.Error, match=message):
        open_fast_decoder(str(tmp_path / name), miniature.base())
