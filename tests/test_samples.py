import runpy
import subprocess
import sys

import av
import pytest
from PIL import Image

from tests.support import exports, host_build
from tests.video import bundles

SAMPLES = host_build.ROOT / "samples"


@pytest.fixture
def sample(monkeypatch, capsys, tmp_path):
    """Runs a Python sample in `tmp_path`, and gives what it printed."""

    def run(name, *arguments):
        monkeypatch.chdir(tmp_path)
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        capsys.readouterr()
        runpy.run_path(str(SAMPLES / name), run_name="__main__")
        return capsys.readouterr().out

    return run


def frame_sizes(path):
    with av.open(str(path)) as file:
        return [(frame.width, frame.height) for frame in file.decode()]


def test_denoise_step(sample):
    bundle = exports.bundle("t2v", "--precision", "nvfp4")
    assert "velocity (1, 16, 3, 16, 24)" in sample("denoise_step.py", bundle)


def test_text_to_video(sample, tmp_path):
    sample("text_to_video.py", bundles.small("t2v", tmp_path), "a fox", "a dog", "--steps", 2)
    assert [frame_sizes(path) for path in tmp_path.glob("video-[12].mp4")] == [[(64, 32)] * 5] * 2


def test_image_to_video(sample, tmp_path):
    Image.new("RGB", (100, 200), "teal").save(tmp_path / "tall.jpg")
    sample("image_to_video.py", bundles.small("i2v", tmp_path), "tall.jpg", "waves", "--steps", 2)
    assert frame_sizes(tmp_path / "video.mp4") == [(32, 64)] * 5


@pytest.mark.parametrize("own_model", [False, True])
def test_diffusers_ops(sample, own_model):
    printed = sample("diffusers_ops.py", *[exports.checkpoint("t2v")] * own_model)
    assert 0 < float(printed.split()[-1]) < 0.05  # Rounding to FP8 shows, and no more than that.


def test_describe_node(tmp_path):
    folder, program = host_build.build(), tmp_path / "describe_node"
    flags = ["-std=c99", "-Wall", "-Werror", f"-I{host_build.ROOT}/plugins/include"]
    library = [f"-L{folder}", f"-Wl,-rpath,{folder}", "-lthor_trt_kernels"]
    subprocess.run(["cc", SAMPLES / "describe_node.c", *flags, *library, "-o", program], check=True)
    assert "y is [32760, 13824]" in subprocess.check_output([program], text=True)
