"""`thor-trt`, and its subcommands `generate` and `inspect`."""

import hashlib
import json
import re
import signal
import threading
from pathlib import Path

import av
import numpy as np
import pytest
from PIL import Image

from tests.video import bundles
from thor_trt.bundle.manifest import read_manifest
from thor_trt.cli import main
from thor_trt.runtime.trt import records
from thor_trt.video import mp4
from thor_trt.video.settings import read_settings
from thor_trt.video.vae import Vae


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

    assert generate("ti2v", "--continue-from a.mp4 --frames 9 -o b.mp4") == 0
    longer, _ = decoded("b.mp4")
    distances = np.abs(np.array(longer, int)[:, None] - frames).mean((2, 3, 4))
    assert len(longer) == 9 and distances.argmin(0).tolist() == [0, 1, 2, 3, 4]
    assert read_settings(Path("b.mp4"))["continue_from"]["name"] == "a.mp4"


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
        ("ti2v", "--continue-from absent.mp4", "No such file"),
        ("ti2v", "--continue-from ../videos/a.mp4", "would be lost"),
        ("ti2v", "--continue-from a-1.mp4 --prompt dog", "would be lost"),
        ("ti2v", "--image a.png --last-image b.png", "TI2V takes no last image"),
        ("i2v", "--image a.png --continue-from b.mp4", "only one of them"),
        ("i2v", "--last-image b.png", "an image to start from"),
        ("t2v", "--continue-from b.mp4", "text-to-video model"),
        ("t2v", "--decoder fast", "--fast-decoder taew2_1"),
        ("t2v", "--step-cache -1", "0 or more"),
        ("t2v", "--count 0", "1 video or more"),
    ],
)
def test_a_mistake_leaves_nothing(generate, tmp_path, capsys, variant, options, message):
    assert generate(variant, options) == 2
    err = capsys.readouterr().err
    assert message in err and "Denoising" not in err and not written(tmp_path)


def test_encoding_overlaps_decoding_and_a_kill_leaves_no_file(generate, tmp_path, monkeypatch):
    encode, decode, began = mp4._encode, Vae.decode, threading.Event()

    def decode_until_killed(*arguments):
        yield next(decode(*arguments))
        assert began.wait(60) and written(tmp_path)
        signal.raise_signal(signal.SIGTERM)

    monkeypatch.setattr(mp4, "_encode", lambda *x: began.set() or encode(*x))
    monkeypatch.setattr(Vae, "decode", decode_until_killed)
    assert generate("t2v", "--guidance 1") == 130
    assert not written(tmp_path)


def test_a_full_disk_is_reported_from_the_encoders_thread(generate, tmp_path, monkeypatch, capsys):
    def fail(*_):
        raise OSError(28, "the disk is full")

    monkeypatch.setattr(mp4, "_encode", fail)
    assert generate("t2v", "--guidance 1") == 2
    assert "cannot write a.mp4: the disk is full" in capsys.readouterr().err


def test_batches_have_a_seed_for_each_video_and_keep_earlier_ones(generate, tmp_path):
    (tmp_path / "prompts.txt").write_bytes("\ufeffa dog\r\n \r\n一只猫\r\n".encode())
    assert generate("t2v", "--frames 1 --guidance 1 --seed 7 --count 2") == 0
    assert generate("t2v", "--frames 1 --guidance 1 --seed 9 --prompt-file ../prompts.txt") == 0
    assert written(tmp_path) == [f"a-{number}.mp4" for number in range(1, 6)]
    made = [read_settings(Path(name)) for name in written(tmp_path)]
    assert [x["prompt"] for x in made] == [*["a fox"] * 3, "a dog", "一只猫"]
    assert [x["seed"] for x in made] == [7, 8, 9, 10, 11]


def test_a_batch_keeps_what_another_writes_meanwhile(generate, tmp_path, monkeypatch, capsys):
    encode = mp4._encode
    monkeypatch.setattr(mp4, "_encode", lambda *x: encode(*x) or Path("a-1.mp4").write_text("its"))
    assert generate("t2v", "--frames 1 --guidance 1 --count 1") == 0
    assert written(tmp_path) == ["a-1.mp4", "a-2.mp4"] and Path("a-1.mp4").read_text() == "its"
    assert "Wrote a-2.mp4" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("a fox".encode("utf-16"), "Save it as UTF-8"),
        ("a fox".encode("utf-16-le"), "Save it as UTF-8"),
        (b" \n\n", "holds no prompt"),
        (b"a\n" * 2**19 + b"a", "the limit is 1.0 MiB"),
    ],
    ids=["UTF-16", "UTF-16 with no mark", "blank", "too large"],
)
def test_bad_prompt_files(generate, tmp_path, capsys, content, message):
    (tmp_path / "prompts.txt").write_bytes(content)
    assert generate("t2v", "--prompt-file ../prompts.txt") == 2
    assert message in capsys.readouterr().err


def test_a_video_says_how_it_was_made_and_is_made_again(generate, tmp_path, capsys):
    start, end = Path("start.png").absolute(), Path("end.png").absolute()
    Image.effect_noise((64, 32), 50).save(start)
    Image.effect_noise((64, 32), 50).save(end)
    assert generate("i2v", f"--image {start} --last-image {end} --guidance 2,1 --shift 4") == 0
    capsys.readouterr()
    assert main(["inspect", "a.mp4"]) == 0
    shown, digest = capsys.readouterr().out, hashlib.sha256(end.read_bytes()).hexdigest()
    assert re.search(r"prompt +a fox\n", shown) and f"(name end.png, sha256 {digest})" in shown
    assert str(tmp_path).encode() not in Path("a.mp4").read_bytes()

    def like(*options):
        bundle = str(bundles.shared("i2v"))
        return main(["generate", bundle, "--backend=reference", "--like=a.mp4", *options])

    assert like("-o", "b.mp4") == 0
    assert Path("b.mp4").read_bytes() == Path("a.mp4").read_bytes()
    assert "another bundle" not in capsys.readouterr().err
    Image.new("L", (64, 32)).save(end)
    assert like("-o", "c.mp4") == 2
    assert "has changed. Give that with --last-image" in capsys.readouterr().err
    assert like("-o", "c.mp4", "--last-image", "end.png", "--steps", "1", "--prompt", "hi") == 0
    old, new = (read_settings(Path(name)) for name in ("a.mp4", "c.mp4"))
    assert {key for key in old if old[key] != new[key]} == {"last_image", "steps", "prompt"}


def test_videos_that_do_not_say_how_they_were_made(tmp_path, capsys):
    mp4.write_mp4(np.zeros((1, 16, 16, 3), np.uint8), tmp_path / "plain.mp4", 16)
    (tmp_path / "text.mp4").write_text("no video")
    for name, message in {"plain": "does not say", "text": "as an MP4", "no": "No such"}.items():
        assert main(["inspect", str(tmp_path / f"{name}.mp4")]) == 2
        assert message in capsys.readouterr().err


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
