"""Our TensorRT host runs two execution contexts of one plugin at once, a thread and stream each."""

import pytest
import torch

from tests.plugins.ops.cases import named
from tests.plugins.ops.examples import EXAMPLES
from tests.support import trt_driver
from tests.support.gpu import needs_gpu
from thor_trt import library

LAYERS = ("ffn", "self-attention", "moe-bf16", "delta-prefill", "gated-attention-decode")


def run_together(binaries, name, scratch):
    """How many of the enqueues gave other bits than alone, and whether the two contexts' differ."""
    folders = []
    for seed in (0, 1):
        op, inputs = EXAMPLES[name](seed=seed)
        folders.append(scratch / str(seed))
        folders[-1].mkdir()
        for index, x in enumerate(inputs):
            (folders[-1] / f"input{index}").write_bytes(x.view(torch.uint8).numpy().tobytes())
    shapes = {port: tuple(x.shape) for port, x in named(op, inputs).items()}
    host = trt_driver.Host(binaries)
    facts = host.run_together(host.build(op, [[shapes] * 3]), shapes, folders)
    return int(facts["disturbed"][0][0]), facts["distinct"] == [["1"]]


@needs_gpu
@pytest.mark.parametrize("name", LAYERS)
def test_two_contexts_do_not_disturb_each_other(name, tmp_path):
    binaries = library.find("kernels").parent
    if not (binaries / "trt_host").exists():
        pytest.skip("needs THOR_TRT_LIBRARY_DIR to name a build made with -DTHOR_TRT_TESTS=ON")
    assert run_together(binaries, name, tmp_path) == (0, True)


@pytest.mark.parametrize("name", ["ffn", "gated-attention-decode"])
def test_contexts_that_come_and_go_in_two_threads_leak_nothing(name, tmp_path):
    """The host is built with AddressSanitizer, which looks for leaks as it ends."""
    disturbed, _ = run_together(trt_driver.built_folder(sanitize=True), name, tmp_path)
    assert disturbed == 0
