"""What `runtime/backend.py` promises, on each backend."""

import ml_dtypes
import numpy as np
import pytest

from tests.runtime import stand_ins
from tests.support import qwen_models
from tests.support.gpu import on_gpu
from thor_trt import Error
from thor_trt.runtime.loading import open_backend

BACKENDS = ["reference", "tensorrt on a fake", on_gpu("cuda"), on_gpu("tensorrt")]


@pytest.fixture(scope="module", params=BACKENDS)
def backend(request, tmp_path_factory, plugins):
    name, _, fake = request.param.partition(" ")
    folder = qwen_models.bundle("dense", "--precision", "fp8")
    with pytest.MonkeyPatch.context() as patch:
        if name == "tensorrt":
            stand_ins.install(patch, plugins, fake_cuda=bool(fake))
            copy = tmp_path_factory.mktemp("engines") / "bundle"
            folder = stand_ins.with_engines(folder, copy, "--max-context", "16")
        yield open_backend(folder, name, "qwen3-next")[1]


def empty_state(graph):
    sizes, ports = {"slots": 1, "capacity": 16}, {x: graph.inputs[x] for x in graph.states}
    shapes = {name: [sizes.get(size, size) for size in port.shape] for name, port in ports.items()}
    return {name: graph.backend.zeros(shapes[name], ports[name].dtype) for name in ports}


def step(token, position):
    return {
        "input_ids": [[token]],
        "lengths": [1],
        "positions": [position],
        "slots": [0],
        "logit_rows": [0],
    }


def test_a_state_in_place_advances_once_a_call_as_one_that_is_handed_on(backend):
    graph = backend.open("decoder")
    own, handed = empty_state(graph), empty_state(graph)
    for position in range(5):  # On a GPU: a plain run, a capture, and replays.
        given = step(7 * position, position)
        ours = graph.run(given | own, ["logits"], in_place=own)
        assert list(ours) == ["logits"]
        logits = ours.pop("logits").numpy().astype(np.float32)
        before = {name: x.numpy().tobytes() for name, x in handed.items()}
        theirs = graph.run(given | handed)
        assert before == {name: x.numpy().tobytes() for name, x in handed.items()}
        handed = {name: theirs[f"next_{name}"] for name in handed}
        np.testing.assert_allclose(logits, np.asarray(theirs["logits"], np.float32), atol=0.1)
    np.testing.assert_allclose(own["state.0"], handed["state.0"], rtol=0.01, atol=1e-3)
    assert own["state.0"].numpy().any()


@pytest.mark.parametrize(
    ("changes", "options", "message"),
    [
        ({"lengths": [1, 1]}, {}, "equal sizes wherever the inputs share a name"),
        ({"input_ids": [[]]}, {}, "no size of 0"),
        ({"input_ids": [[0.5]]}, {}, "input_ids has the type float64; give integers"),
        ({"input_ids": [[2**31]]}, {}, "does not fit the type int32"),
        ({"input_ids": [[1], [2, 3]]}, {}, "input_ids must be a NumPy array"),
        ({"positions": None}, {}, "also needs positions"),
        ({"mask": [1]}, {}, "no input 'mask'"),
        ({}, {"outputs": ["hidden"]}, "no output 'hidden'"),
        ({}, {"in_place": ["positions"]}, "no state 'positions'"),
        ({"state.0": np.zeros(1)}, {"in_place": ["state.0"]}, "cannot be updated in place"),
    ],
)
def test_a_bad_call_is_named(backend, changes, options, message):
    graph = backend.open("decoder")
    with pytest.raises(Error, match=message):
        graph.run(step(0, 0) | empty_state(graph) | changes, **options)


def test_arrays_are_cast_sliced_and_copied(backend):
    values = np.arange(12.0).reshape(4, 3)
    array = backend.upload(values, ml_dtypes.bfloat16)
    assert (array.shape, array.numpy().dtype) == ((4, 3), ml_dtypes.bfloat16)
    assert backend.upload(array, ml_dtypes.bfloat16) is array
    backend.copy(array[:1], array[3:])
    backend.copy(array[1:2], [[-1, -2, -3]])
    array.numpy().fill(0)
    expected = [[9, 10, 11], [-1, -2, -3], [6, 7, 8], [9, 10, 11]]
    assert backend.upload(array, np.float32).numpy().tolist() == expected and values[0, 1] == 1
    with pytest.raises(Error, match="cannot copy the shape"):
        backend.copy(array, array[1:])
    with pytest.raises(Error, match="no part 'encoder'; it has decoder"):
        backend.open("encoder")
