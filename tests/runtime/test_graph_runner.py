"""The graph runner: subgraphs, memory, and what a CUDA graph capture needs of it."""

import weakref

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import thor_trt
from tests.support import exports
from tests.support.gpu import needs_gpu
from thor_trt import Error, definitions
from thor_trt.kernels import native
from thor_trt.runtime.eager.backend import read_model, read_weights
from thor_trt.runtime.eager.cuda_graphs import Replayer
from thor_trt.runtime.eager.graph_runner import GraphRunner

NVFP4 = ("--precision", "nvfp4")
SHARED = ["modulation", "context", "kept_blocks"]


def opened(variant="t2v", device="cpu", options=NVFP4):
    path = exports.bundle(variant, *options) / "transformer.onnx"
    model = read_model(path)
    return model, {name: x.to(device) for name, x in read_weights(model, path, "cpu").items()}


def inputs(variant="t2v", device="cpu", size=(2, 4, 6), seed=0, kept=0):
    generator = torch.Generator().manual_seed(seed)
    channels, times = (48, (1, size[0])) if variant == "ti2v" else (16, (1,))
    values = {
        "hidden_states": torch.randn(1, channels, *size, generator=generator).bfloat16(),
        "timestep": 1000 * torch.rand(times, generator=generator),
        "encoder_hidden_states": torch.randn(1, 5, 128, generator=generator).bfloat16(),
        "kept_blocks": torch.tensor([kept], dtype=torch.int32),
    }
    return {name: x.to(device) for name, x in values.items()}


def test_one_block_runs_between_its_named_tensors_with_only_its_weights():
    model, weights = opened()
    names = ["stream.1", "stream.2", *SHARED]
    whole = GraphRunner(model, weights, definitions.run, outputs=names)(inputs())
    assert whole["stream.1"].shape == (1, 2, 2, 3, 256)

    own = {name: x for name, x in weights.items() if name.startswith("blocks.1.")}
    ends = {"inputs": ["stream.1", *SHARED], "outputs": ["stream.2"]}
    block = GraphRunner(model, own, definitions.run, **ends)
    assert torch.equal(block(whole)["stream.2"], whole["stream.2"])


def test_a_subgraph_names_what_it_lacks():
    model, weights = opened()
    with pytest.raises(Error, match="without encoder_hidden_states"):
        GraphRunner(model, weights, definitions.run, inputs=["stream.0"], outputs=["stream.1"])
    del weights["proj_out.bias"]
    with pytest.raises(Error, match=r"without proj_out\.bias"):
        GraphRunner(model, weights, definitions.run)


def test_intermediates_are_freed_after_their_last_use():
    made, alive = [], []

    def watched(op, tensors):
        alive.append(sum(reference() is not None for reference in made))
        outputs = definitions.run(op, tensors)
        made.extend(map(weakref.ref, outputs))
        return outputs

    GraphRunner(*opened(), watched)(inputs())
    assert len(made) == 14
    assert max(alive) == 3  # The stream, the text, and one attention's input.


class NoTransfers(TorchDispatchMode):
    """Stands in for a capture. Reading a meta tensor fails by itself."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        tensors = [x for x in tree_leaves((args, kwargs, result)) if isinstance(x, torch.Tensor)]
        assert len({x.device for x in tensors}) <= 1, f"{func} mixes the host and the device"
        return result


@pytest.mark.parametrize("variant", ["t2v", "ti2v"])
def test_a_plugin_graph_neither_reads_the_device_nor_uploads_to_it(variant):
    def shapes_only(op, tensors):
        assert all(x.is_meta and x.is_contiguous() for x in tensors)
        shapes = {port: x.shape for port, x in zip(op.inputs(), tensors, strict=True)}
        return [tensors[0].new_empty(shape) for shape in op.output_shapes(shapes)]

    runner = GraphRunner(*opened(variant, "meta"), shapes_only, "meta")
    given = inputs(variant, "meta", size=(21, 90, 160))
    with NoTransfers():
        assert runner(given)["sample"].shape == given["hidden_states"].shape


@needs_gpu
@pytest.mark.parametrize("variant", ["t2v", "ti2v"])
def test_replays_equal_plain_runs_with_new_data_and_shapes(variant):
    launches = []

    def counted(op, tensors):
        launches.append(op)
        return native.run(op, tensors)

    model, weights = opened(variant, "cuda")
    plain = GraphRunner(model, weights, native.run, "cuda")
    replayer, runner = Replayer(), GraphRunner(model, weights, counted, "cuda")
    small, large = (1, 2, 10), (5, 20, 20)
    calls = [(small, 0), (large, 0), (small, 0), (large, 2), (large, 1)]
    given = [inputs(variant, "cuda", size, seed, kept) for seed, (size, kept) in enumerate(calls)]
    results = [replayer.run(runner, x)["sample"] for x in given]
    for x, result in zip(given, results, strict=True):
        assert torch.equal(result, plain(x)["sample"])
    assert len(launches) == 2 * 2 * 14  # A plain run and a capture for each shape.


@needs_gpu
def test_auto_takes_the_gpu_and_its_part_takes_tensors_from_either_side():
    bundle = thor_trt.load(exports.bundle("t2v", *NVFP4))
    assert bundle.backend == "cuda"
    on_host, on_gpu = (bundle["transformer"](**inputs(device=x))["sample"] for x in ("cpu", "cuda"))
    assert np.isfinite(on_gpu).all()
    np.testing.assert_array_equal(on_host, on_gpu)
