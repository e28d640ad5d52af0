"""`thor-trt`, and its subcommands `generate` and `inspect`."""

import json
import re
import signal

import av
import pytest
from PIL import Image

from tests.video import bundles
from thor_trt.bundle.manifest import read_manifest
from thor_trt.cli import main
from thor_trt.runtime.trt import records
from thor_trt.video import mp4


@pytest.fixture
def generate(tmp_path, monkeypatch):
    """Runs it in an empty folder."""
    (tmp_path / "videos").mkdir()
    monkeypatch.chdir(tmp_path / "videos")

    def run(variant, options):
        bundle = str(bundles.shared(variant))
        quick = "--backend reference --size 64x32 --frames 5 --steps 2 -o a.mp4"
        try:
            return main(["generate", bundle, "--prompt", "a fox", *f"{quick} {options}".split()])
        except SystemExit as usage_error:
            return usage_error.code

    return run


def decoded(path):
    with av.open(str(path)) as file:
        frames = [frame.to_ndarray(format="rgb24") for frame in file.decode()]
        return frames, file.streams.video[0].average_rate


def written(tmp_path):
    return sorted(path.name for path in (tmp_path / "videos").iterdir())


def test_several_prompts_and_a_printed_seed_that_repeats_them(generate, tmp_path, capsys):
    assert generate("t2v", "--prompt dog --guidance 3,1 --shift 2 --sparsity 0.5") == 0
    out, err = capsys.readouterr()
    assert "steps 2, shift 2, guidance 3 then none, sparsity 0.5" in err
    assert re.search(r"Denoising 100%.* 2/2 steps, 00:00 left", err)
    stages = ["loading", "text encoder", "denoising", "VAE decoder", "MP4", "total"]
    assert re.findall(r"^  (\S.*?) +[\d.]+ s$", out, re.MULTILINE) == 2 * stages

    seed = re.search(r"Wrote a-1.mp4 with (--seed \d+)", out)[1]
    assert generate("t2v", f"--guidance 3,1 --shift 2 --sparsity 0.5 {seed}") == 0
    assert written(tmp_path) == ["a-1.mp4", "a-2.mp4", "a.mp4"]
    fox, dog, again = ((tmp_path / "videos" / name).read_bytes() for name in written(tmp_path))
    assert fox == again != dog


def test_an_image(generate, tmp_path):
    Image.new("LA", (50, 70), (90, 200)).save(tmp_path / "start.png")
    assert generate("ti2v", "--image ../start.png") == 0
    frames, rate = decoded("a.mp4")
    assert (len(frames), frames[0].shape, rate) == (5, (32, 64, 3), 24)


@pytest.mark.parametrize(
    ("variant", "options", "message"),
    [
        ("t2v", "--size 830x480", "the nearest is 832x480"),
        ("t2v", "--size wide", "write it like 832x480"),
        ("t2v", "--guidance 4;3", "write 4 or 4,3"),
        ("t2v", "-o absent/a.mp4", "no folder"),
        ("t2v", "--prompt dog -o .", "must end in .mp4"),
        ("t2v", "--prompt caf\udce9", "--prompt is not UTF-8"),
        ("t2v", "--negative-prompt caf\udce9", "--negative-prompt is not UTF-8"),
        pytest.param("t2v", "--prompt " + "a" * 100_001, "Shorten it", id="a long second prompt"),
        ("ti2v", "--image absent.jpg", "No such file"),
    ],
)
def test_a_mistake_leaves_nothing(generate, tmp_path, capsys, variant, options, message):
    assert generate(variant, options) == 2
    err = capsys.readouterr().err
    assert message in err and "Denoising" not in err and not written(tmp_path)


def test_a_kill_while_writing_leaves_no_broken_file(generate, tmp_path, monkeypatch):
    encode = mp4._encode

    def encode_half(frames, path, fps):
        encode(frames[:2], path, fps)
        signal.raise_signal(signal.SIGTERM)

    monkeypatch.setattr(mp4, "_encode", encode_half)
    assert generate("t2v", "--guidance 1") == 130
    assert not written(tmp_path)


def test_inspect(capsys, tmp_path):
    bundle = bundles.shared("t2v")
    assert main(["inspect", str(bundle), "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    part = report["parts"]["transformer_2"]
    assert part["bytes"] == sum(x.stat().st_size for x in bundle.glob("transformer_2.onnx*"))
    assert part["plugins"]["SparseAttention"] == 4
    assert part["inputs"]["timestep"] == {"type": "float32", "shape": [1]}

    assert main(["inspect", str(bundle)]) == 0
    text = capsys.readouterr().out
    assert re.search(r"precision +bf16", text) and "4 SparseAttention" in text
    assert main(["inspect", str(tmp_path)]) == 2
    assert "is not a bundle" in capsys.readouterr().err


def test_inspect_tells_a_good_engine_from_a_damaged_one(capsys, tmp_path):
    bundle = bundles.small("ti2v", tmp_path)
    paths = records.PartPaths.of(bundle, read_manifest(bundle), "transformer")
    paths.engine.write_bytes(b"a plan")
    profiles = [records.Profile("832x480", {}, {})]
    records.write(paths, records.Record("", True, profiles, {"GPU": "Thor"}, {}, []))
    assert main(["inspect", str(bundle)]) == 0
    assert re.search(
        r"GPU Thor\)\n +engine +for 832x480\n.*not built", capsys.readouterr().out, re.S
    )
    paths.engine.write_bytes(b"cut")
    assert main(["inspect", str(bundle), "--json"]) == 0
    engine = json.loads(capsys.readouterr().out)["parts"]["transformer"]["engine"]
    assert "is damaged" in engine["problem"]
