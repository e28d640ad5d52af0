"""A part whose engine cannot be built runs on `cuda`, beside the others' engines."""

import shutil

import numpy as np
import pytest

import thor_trt
from engines import build
from engines.__main__ import main
from tests.runtime import stand_ins
from tests.runtime.test_engine_pipelines import BF16, PICTURE, VIDEO, conversation
from tests.support import exports, qwen_models
from tests.support.gpu import on_gpu
from thor_trt import Error
from thor_trt.bundle.manifest import read_manifest
from thor_trt.chat import language_model
from thor_trt.runtime import loading
from thor_trt.runtime.trt import dlpack
from thor_trt.runtime.trt.arrays import CudaArray
from thor_trt.runtime.trt.mixed import MixedBackend


@pytest.fixture(params=["reference", on_gpu("cuda")])
def other(request, monkeypatch, plugins):
    """The backend that plays `cuda`. The fake runtime's memory is the host's, so torch takes it."""
    stand_ins.install(monkeypatch, plugins, fake_cuda=request.param == "reference")
    if request.param == "reference":
        create = loading._create
        monkeypatch.setattr(CudaArray, "__dlpack_device__", lambda _: (dlpack.CPU, 0))
        monkeypatch.setattr(loading, "_why_not_cuda", lambda: None)
        monkeypatch.setattr(
            loading, "_create", lambda name, *x: create(name.replace("cuda", "reference"), *x)
        )
    return request.param


def test_a_failed_part_stops_neither_the_other_builds_nor_the_video(
    other, tmp_path, monkeypatch, capsys
):
    # The first takes a text that was uploaded for an engine; the second's caches go to one.
    lost, run_builder = ["transformer_2", "vae_decoder_first"], build._run_builder
    monkeypatch.setattr(
        build,
        "_run_builder",
        lambda job, *rest: -11 if job.paths.engine.stem in lost else run_builder(job, *rest),
    )
    folder = shutil.copytree(exports.bundle("i2v", *BF16), tmp_path / "wan")
    assert main(["build", str(folder), "--size", "48x32", "--frames", "13"]) == 2
    said = capsys.readouterr().err
    assert "transformer_2.engine was not built: TensorRT's builder crashed" in said
    assert "The other parts have engines" in said
    built = {path.stem for path in folder.glob("*.engine")}
    assert set(read_manifest(folder)["parts"]) - built == set(lost)

    mixed = thor_trt.WanPipeline(folder)
    said = capsys.readouterr().err
    assert mixed.backend == f"tensorrt+{other}"
    assert all(f"{part} runs on the backend 'cuda', since {part}.engine" in said for part in lost)
    ours, theirs = (
        x("a fox", image=PICTURE, **VIDEO).astype(int)
        for x in (mixed, thor_trt.WanPipeline(folder, other))
    )
    assert np.abs(ours - theirs).max() <= (2 if other == "cuda" else 0)  # cuDNN's choices vary.
    with pytest.raises(Error, match="has not been built"):
        thor_trt.WanPipeline(folder, "tensorrt")

    monkeypatch.setattr(loading, "_why_not_cuda", lambda: "PyTorch finds no GPU.")
    assert thor_trt.WanPipeline(folder).backend == "reference"
    assert "'cuda' cannot run transformer_2, vae_decoder_first: PyTorch" in capsys.readouterr().err


def test_states_are_updated_in_place_and_in_order_across_backends(other, monkeypatch):
    folder = qwen_models.bundle("next", *qwen_models.NVFP4)
    expected = conversation(folder, other)
    manifest, guest = loading.open_backend(folder, other, "qwen3-next")
    mixed = MixedBackend(folder, manifest, guest)
    monkeypatch.setattr(language_model, "open_backend", lambda *_, **__: (manifest, mixed))
    assert conversation(folder, "auto") == expected
