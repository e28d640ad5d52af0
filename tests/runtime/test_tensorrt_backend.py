"""The backend `tensorrt` on a one-layer bundle, over the stand-in and the fake CUDA runtime."""

import gc
import weakref

import ml_dtypes
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.engines import bundles
from tests.runtime import stand_ins
from thor_trt import Error
from thor_trt.bundle import bound_weights
from thor_trt.errors import OutOfMemory
from thor_trt.runtime.loading import open_backend
from thor_trt.runtime.trt import dlpack, plan_file
from thor_trt.runtime.trt.arrays import _size_class

BF16 = np.dtype(ml_dtypes.bfloat16)
SIZES = "--size", "64x32", "--size", "32x64", "--frames", "9"


@pytest.fixture
def folder(cuda, tmp_path, monkeypatch):
    monkeypatch.setattr(
        bound_weights, "_CHUNK_BYTES", 100
    )  # So that files are read in many pieces.
    monkeypatch.setattr(plan_file, "_CHUNK_BYTES", 100)
    return stand_ins.with_engines(
        bundles.write(tmp_path / "a", plugin=True), tmp_path / "b", *SIZES
    )


@pytest.fixture
def backend(folder):
    return open_backend(folder, "tensorrt", "wan22")[1]


@pytest.fixture
def graph(backend):
    return backend.open("transformer")


def latents(seed=0, size=(2, 4, 8)):
    return np.random.default_rng(seed).integers(-3, 4, (1, 16, *size)).astype(np.float32)


def expected(x):
    return np.moveaxis(x, 1, -1) @ bundles.weight().astype(np.float32).T


def check(graph, x, given=None):
    result = graph.run({"hidden_states": x if given is None else given})["sample"]
    np.testing.assert_array_equal(np.asarray(result, np.float32), expected(x))


class Foreign:
    """Another library's tensor on the GPU, which is `view` of the array `owner`."""

    def __init__(self, owner, view=lambda x: x, index=0):
        whole = dlpack.Layout(owner.address, owner.shape, owner.dtype).view()
        self._owner, self._view, self._index = owner, view(whole), index
        self.streams = []

    def __dlpack_device__(self):
        return dlpack.CUDA, self._index

    def __dlpack__(self, stream=None):
        self.streams.append(stream)
        x = self._view
        layout = dlpack.Layout(x.ctypes.data, x.shape, x.dtype, x.strides)
        return dlpack.export(layout, self.__dlpack_device__(), self._owner)


def test_a_loop_reuses_its_buffers_and_replays(graph, cuda):
    check(graph, latents())
    allocations = cuda.counts["allocations"]
    for seed in range(1, 6):
        check(graph, latents(seed))
    assert cuda.counts["allocations"] == allocations
    assert (cuda.counts["captures"], cuda.counts["replays"]) == (1, 4)


def test_any_order_of_shapes_and_of_kept_results_is_right(graph, cuda):
    sizes = [(frames, *size) for frames in (1, 2, 3) for size in ((4, 8), (8, 4))]
    generator, kept = np.random.default_rng(0), []
    for seed in range(120):
        x = latents(seed, sizes[generator.integers(len(sizes))])
        kept.append((x, graph.run({"hidden_states": x})["sample"]))
        while len(kept) > generator.integers(3):
            x, result = kept.pop(0)
            np.testing.assert_array_equal(np.asarray(result, np.float32), expected(x))
            del result
    assert cuda.counts["captures"] > 8 and cuda.counts["replays"] > 8  # Some were also dropped.


def test_a_shape_outside_the_profiles_is_refused_before_any_work(backend, cuda):
    for shape in (1, 16, 4, 4, 8), (1, 16, 1, 8, 8):
        with pytest.raises(Error, match=r"built for: 64x32, up to 9 frames; 32x64.*--size"):
            backend.check("transformer", {"hidden_states": shape})
    assert not cuda.allocations
    with pytest.raises(Error, match=r"does not take hidden_states of the shape \[1, 16, 1, 8, 8\]"):
        backend.open("transformer").run({"hidden_states": latents(size=(1, 8, 8))})
    assert backend.open("transformer").largest("f") == 3


def test_a_dlpack_tensor_on_the_gpu_is_not_copied(graph, backend, cuda):
    x = latents()
    tensor = Foreign(backend.upload(x, BF16))
    before = cuda.counts.copy()
    results = [graph.run({"hidden_states": tensor})["sample"].shape for _ in range(3)]
    assert (cuda.counts - before).keys() == {"allocations", "captures", "replays"}
    assert results == [(1, 2, 4, 8, 32)] * 3 and tensor.streams == [0x5EA] * 3
    check(graph, x, tensor)


def test_a_producer_may_overwrite_its_tensor_once_the_call_returns(graph, backend, cuda):
    owner = backend.upload(latents(), BF16)
    result = graph.run({"hidden_states": Foreign(owner)})["sample"]
    cuda.memory(owner.address, owner.size_bytes).fill(0)
    np.testing.assert_array_equal(np.asarray(result, np.float32), expected(latents()))


@pytest.mark.parametrize(
    ("dtype", "view"),
    [
        (np.float32, lambda x: x),
        (BF16, lambda x: x.transpose(0, 1, 2, 4, 3)),
        (BF16, lambda x: x[:, ::-1, 1:]),
        (BF16, lambda x: x.reshape(-1)[1:513].reshape(1, 16, 1, 4, 8)),
    ],
    ids=["another type", "transposed", "reversed", "unaligned"],
)
def test_other_dlpack_tensors_on_the_gpu_are_converted(graph, backend, dtype, view):
    check(graph, view(latents()), Foreign(backend.upload(latents(), dtype), view))


def test_torch_tensors_on_the_host_are_taken(graph):
    x = latents()
    check(graph, x, torch.tensor(x, requires_grad=True))
    check(graph, x.swapaxes(3, 4), torch.tensor(x).bfloat16().transpose(3, 4))


def test_bad_tensors_are_named(graph, backend):
    for value, message in [
        (Foreign(backend.upload(latents(), BF16), index=1), "on another device"),
        (torch.zeros(3, dtype=torch.float8_e4m3fn), "of numbers"),
        (torch.zeros(0), "is empty"),
        (torch.tensor([1j]), "is complex"),
    ]:
        with pytest.raises(Error, match=f"hidden_states .*{message}"):
            graph.run({"hidden_states": value})


@pytest.mark.parametrize("dtype", [BF16, np.float32, np.int32])
def test_torch_reads_our_capsules_and_then_releases_their_memory(dtype):
    array = np.arange(6).reshape(2, 3).astype(dtype)
    layout = dlpack.Layout(array.ctypes.data, array.shape, array.dtype)
    owner = torch.nn.Module()
    alive = weakref.ref(owner)
    tensor = torch.from_dlpack(dlpack.export(layout, (dlpack.CPU, 0), owner))
    del owner
    assert (tensor.tolist(), tensor.data_ptr()) == (array.tolist(), array.ctypes.data)
    assert str(tensor.dtype) == f"torch.{array.dtype}" and alive()
    del tensor
    assert not alive()


def test_a_result_is_ready_when_exported_and_outlives_its_array(graph, cuda):
    capsule = graph.run({"hidden_states": latents()})["sample"].__dlpack__(stream=1)
    seen = dlpack.read(capsule).view()
    np.testing.assert_array_equal(seen.astype(np.float32), expected(latents()))
    check(graph, latents(1))
    np.testing.assert_array_equal(seen.astype(np.float32), expected(latents()))


@given(st.integers(0, 2**40))
def test_a_buffer_fits_its_array_and_wastes_little(size):
    assert size <= _size_class(size) <= max(size * 1.125, size + 256)


def test_closing_or_dropping_frees_everything(folder, cuda):
    _, backend = open_backend(folder, "tensorrt", "wan22")
    graph = backend.open("transformer")
    for _ in range(3):
        graph.run({"hidden_states": latents()})
    backend.close("transformer")
    assert not cuda.allocations and not cuda._graphs
    with pytest.raises(Error, match="was closed"):
        graph.run({"hidden_states": latents()})
    for _ in range(3):
        backend.open("transformer").run({"hidden_states": latents()})
    del backend, graph
    gc.collect()
    assert not cuda.allocations and not cuda._graphs


def test_idle_buffers_make_room_before_memory_runs_out(backend, cuda):
    cuda.capacity = 3 << 20
    backend.zeros([2 << 20], np.int8)
    held = backend.zeros([3 << 19], np.int8)
    with pytest.raises(OutOfMemory):
        backend.zeros([2 << 20], np.int8)
    assert not held.numpy().any()


def test_a_dropped_backend_makes_room_for_the_next(folder, cuda):
    open_backend(folder, "tensorrt", "wan22")[1].open("transformer")
    cuda.capacity = cuda.used_bytes() + (folder / "transformer.engine").stat().st_size
    check(open_backend(folder, "tensorrt", "wan22")[1].open("transformer"), latents())


def test_an_engine_that_cannot_be_captured_says_so_once_and_runs(graph, cuda, monkeypatch, caplog):
    monkeypatch.setenv("STAND_IN", "uncapturable")
    for seed in range(4):
        check(graph, latents(seed))
    assert caplog.text.count("cannot be captured") == 1 and not cuda._graphs


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("unloadable", "refused by TensorRT.*Delete it, and run:\n  python -m engines build"),
        ("all-fp32", r"has 'hidden_states' as FLOAT \[1, 16, -1, -1, -1\], not bfloat16"),
        ("host-tensors", "does not have 'hidden_states' as an input on the device"),
        ("failing", "could not run"),
    ],
)
def test_a_fault_in_tensorrt_is_one_error(backend, monkeypatch, fault, message):
    monkeypatch.setenv("STAND_IN", fault)
    with pytest.raises(Error, match=message):
        check(backend.open("transformer"), latents())


def test_a_finaliser_cannot_reorder_the_fake_runtimes_work(cuda):
    class Cycle:
        def __init__(self):
            self.itself = self

    def first():
        weakref.finalize(Cycle(), cuda.cudaStreamSynchronize, stream)
        _garbage = [[] for _ in range(10 * gc.get_threshold()[0])]
        done.append("first")

    done, (_, stream) = [], cuda.cudaStreamCreateWithFlags(0)
    cuda.enqueue(stream, first)
    cuda.enqueue(stream, lambda: done.append("second"))
    cuda.cudaStreamSynchronize(stream)
    assert done == ["first", "second"]
