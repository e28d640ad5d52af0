"""Defaults, presets and refusals, which need only a manifest."""

import dataclasses
import hashlib
import json
import re

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from thor_trt import Error
from thor_trt.models.wan import NEGATIVE_PROMPT, PRESETS
from thor_trt.runtime.eager.backend import TorchBackend
from thor_trt.video.canvas import choose_canvas
from thor_trt.video.sampling import choose_sampling

UNIPC = {"_class_name": "UniPCMultistepScheduler", "flow_shift": 3.0}
HIGH, LOW = "transformer", "transformer_2"


def manifest(variant="t2v", preset=None, scheduler=UNIPC, parts=(HIGH, LOW), **options):
    stride, recorded = 16 if variant == "ti2v" else 8, PRESETS.get(preset)
    usual = {"attention": "fp8", "plugins": True, "sparsity": recorded.sparsity if preset else 0}
    config = {
        "variant": variant,
        "boundary_ratio": {"t2v": 0.875, "i2v": 0.9}.get(variant),
        "scheduler": scheduler,
        "preset": preset and dataclasses.asdict(recorded),
        "vae_stride": [4, stride, stride],
        "patch": [1, 2, 2],
        "latents_mean": [0] * 16,
        "default_size": [832, 480],
        "default_frames": 81,
    }
    options = usual | {"preset": preset} | options
    files = dict.fromkeys((*parts, "text_encoder"))
    return json.loads(json.dumps({"config": config, "options": options, "parts": files}))


def canvas(model, width=None, height=None, frames=None, image=None, backend=None):
    return choose_canvas(model, backend or TorchBackend("reference"), width, height, frames, image)


def plan(sampling):
    return [(step.expert, step.guidance) for step in sampling.steps]


def test_the_defaults_are_wans():
    assert plan(choose_sampling(manifest())) == [(HIGH, 4)] * 26 + [(LOW, 3)] * 14
    assert plan(choose_sampling(manifest("i2v"))) == [(HIGH, 3.5)] * 15 + [(LOW, 3.5)] * 25
    assert plan(choose_sampling(manifest("ti2v"))) == [(HIGH, 5)] * 50
    wan21 = manifest(parts=[HIGH])
    wan21["config"]["boundary_ratio"] = None
    assert choose_sampling(wan21).shift == 5
    assert hashlib.sha256(NEGATIVE_PROMPT.encode()).hexdigest().startswith("ce96e0324e4b54ce")


@pytest.mark.parametrize(
    ("model", "given", "expected"),
    [
        (manifest(), {}, "unipc 40 12 4 then 3 0"),
        (manifest(), {"shift": 3}, "unipc 40 3 4 then 3 0"),
        (manifest(scheduler=UNIPC | {"flow_shift": 8}), {}, "unipc 40 8 4 then 3 0"),
        (manifest("i2v"), {}, "unipc 40 5 3.5 0"),
        (manifest(sparsity=0.5), {}, "unipc 40 12 4 then 3 0.5 from step 15"),
        (manifest(sparsity=0.5), {"dense_steps": 0}, "unipc 40 12 4 then 3 0.5"),
        (manifest(preset="4step"), {"sparsity": 0.5}, "euler 4 5 none 0.5 from step 3"),
        (
            manifest(),
            {"guidance": [2, 1], "sparsity": 0.5},
            "unipc 40 12 2 then none 0.5 from step 15",
        ),
        (manifest(), {"preset": "4step-sparse-t2v"}, "euler 4 5 none 0.9"),
        (manifest("i2v", "4step-sparse-i2v"), {}, "euler 4 7 none 0.9"),
        (manifest(preset="4step"), {"steps": 6, "shift": 2, "guidance": 3}, "euler 6 2 3 0"),
        (manifest(preset="4step-sparse-t2v"), {"preset": "none"}, "unipc 40 12 4 then 3 0"),
        (manifest(preset="4step-sparse-t2v"), {"sparsity": 0}, "euler 4 5 none 0"),
        (manifest(preset="4step-sparse-t2v", sparsity=0.8), {}, "euler 4 5 none 0.8"),
        (manifest("ti2v", "fastwan", scheduler={}), {}, "dmd 3 8 none 0"),
        (manifest("ti2v", attention="vsa"), {"preset": "vsa-14b"}, "unipc 50 5 5 0.9"),
        (
            manifest("ti2v", scheduler={"_class_name": "FlowMatchEulerDiscreteScheduler"}),
            {},
            "euler 50 1 5 0",
        ),
    ],
)
def test_the_caller_then_the_preset_then_the_checkpoint(model, given, expected):
    summary = str(choose_sampling(model, **given))
    assert " ".join(field.partition(" ")[2] for field in summary.split(", ")) == expected


@pytest.mark.parametrize(("steps", "high"), [(4, 2), (8, 4), (3, 2), (1, 1)])
def test_a_four_step_preset_changes_experts_half_way(steps, high):
    sampling = choose_sampling(manifest(preset="4step"), steps=steps, shift=20)
    assert plan(sampling) == [(HIGH, 1)] * high + [(LOW, 1)] * (steps - high)


@pytest.mark.parametrize(
    ("model", "given", "message"),
    [
        (manifest(), {"steps": 0}, "steps must be from 1"),
        (manifest(), {"steps": 2.5}, "whole number"),
        (manifest(), {"dense_steps": 41}, "from 0 to the video's 40 steps"),
        (manifest(), {"shift": 0}, "shift must be from"),
        (manifest(), {"guidance": float("nan")}, "finite number"),
        (manifest(), {"guidance": (1, 2, 3)}, "one or two numbers"),
        (manifest(), {"guidance": -1}, "0 or more"),
        (manifest("ti2v"), {"guidance": (4, 3)}, "one expert"),
        (manifest(), {"sparsity": 1}, "up to, but not, 1"),
        (manifest(attention="mxfp8"), {"sparsity": 0.5}, "always dense"),
        (manifest(plugins=False), {"preset": "4step-sparse-t2v"}, "always dense"),
        (manifest(), {"preset": "fastwan-14b"}, "another kind of sparsity"),
        (manifest(), {"preset": "fast"}, "no preset 'fast'; use one of 4step"),
        (manifest(preset="fastwan"), {"steps": 4}, "exactly 3 steps"),
        (manifest(parts=[HIGH]), {}, "lacks transformer_2"),
        (manifest(scheduler={"_class_name": "DDIMScheduler"}), {}, "is 'DDIMScheduler'"),
        (manifest(scheduler=UNIPC | {"use_karras_sigmas": True}), {}, "use_karras_sigmas=True"),
    ],
)
def test_bad_sampling(model, given, message):
    with pytest.raises(Error, match=message):
        choose_sampling(model, **given)


@given(st.integers(-40, 1400), st.integers(-40, 800), st.integers(-5, 130))
@example(64, 32, 5)  # Random draws are all but never valid.
@example(48, 32, 5)
@example(64, 32, 7)
def test_the_advice_for_a_bad_size_is_near_and_valid(width, height, frames):
    try:
        canvas(manifest("ti2v"), width, height, frames)
        assert (width % 32, height % 32, frames % 4) == (0, 0, 1) and min(width, height, frames) > 0
    except Error as error:
        size = re.search(r"nearest is (\d+)x(\d+)", str(error)) or (None, width, height)
        count = re.search(r"use (\d+) or", str(error)) or (None, frames)
        advised = canvas(manifest("ti2v"), int(size[1]), int(size[2]), int(count[1]))
        assert abs(advised.width - max(width, 32)) <= 16 >= abs(advised.height - max(height, 32))
        assert abs(advised.frames - max(frames, 1)) < 4


@pytest.mark.parametrize(
    ("model", "given", "message"),
    [
        (manifest(), (1280, 720, 401), "Use at most 285,"),
        (manifest(attention="vsa"), (1280, 720, 401), "Use at most 189,"),
        (manifest(), (16, 16, 10**30 + 1), "Use at most 4093,"),
        (manifest(), (32000, 16, 1), "too large for even one frame"),
        (manifest(), (832.0, 480), "width must be a whole number"),
        (manifest(), (832,), "both the width and the height"),
        (manifest("i2v"), (), "give it an image"),
        (manifest(), (None, None, None, "a.png"), "text-to-video model"),
    ],
)
def test_bad_canvas(model, given, message):
    with pytest.raises(Error, match=message):
        canvas(model, *given)


def test_a_crop_past_a_tenth_is_reported_without_engines_too(caplog):
    canvas(manifest("i2v"), 832, 480, image=np.zeros((90, 160), np.uint8))
    assert not caplog.text
    canvas(manifest("i2v"), 832, 480, image=np.zeros((9, 9), np.uint8))
    assert "42% of the 9x9 image is cropped to fit 832x480. The size 624x624" in caplog.text


def test_the_size_follows_the_image_as_far_as_the_engines_allow():
    class Engines:
        def check(self, part, shapes):
            if set(next(iter(shapes.values()))[3:]) != {60, 104}:
                raise Error("no profile")

        def built_for(self, part, name):
            return [(1, 36, 21, *size) for size in ((90, 160), (104, 60), (60, 104))]

    def size(width, height, backend=None):
        image = np.zeros((height, width), np.uint8)
        chosen = canvas(manifest("i2v"), image=image, backend=backend)
        return chosen.width, chosen.height

    assert [size(52, 30), size(30, 40), size(9, 9)] == [(832, 480), (544, 720), (624, 624)]
    assert [size(30, 40, Engines()), size(9, 9, Engines())] == [(480, 832), (832, 480)]
    with pytest.raises(Error, match="no profile"):
        canvas(manifest(), 640, 640, backend=Engines())
