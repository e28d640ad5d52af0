"""`thor_trt.load`: the choice of backend, and what a part takes and gives."""

import json
import weakref

import ml_dtypes
import numpy as np
import onnx
import pytest
import torch

import thor_trt
from tests.support import exports
from thor_trt import Error, library
from thor_trt.runtime.backend import collector_paused

BF16 = ("--precision", "bf16")


@pytest.fixture(scope="module")
def t2v():
    return thor_trt.load(exports.bundle("t2v", *BF16), "reference")["transformer"]


@pytest.fixture(scope="module")
def ti2v():
    return thor_trt.load(exports.bundle("ti2v", *BF16), "reference")["transformer"]


@pytest.fixture
def copy(tmp_path):
    return exports.editable_copy(exports.bundle("t2v", *BF16), tmp_path / "moved bundle é")


@pytest.fixture
def no_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)


def inputs(batch=1, channels=16, size=(2, 4, 6), **changes):
    """Values that every float type holds exactly."""
    generator = np.random.default_rng(0)
    return {
        "hidden_states": generator.integers(-16, 16, (batch, channels, *size)) / np.float32(8),
        "timestep": 500 - 100 * np.arange(batch),
        "encoder_hidden_states": generator.integers(-16, 16, (batch, 5, 128)) / np.float32(8),
    } | changes


def sample(part, **arguments):
    return np.asarray(part(**arguments)["sample"])


def edit_manifest(folder, change):
    manifest = json.loads((folder / "manifest.json").read_text())
    change(manifest)
    (folder / "manifest.json").write_text(json.dumps(manifest))


class OnlyDlpack:
    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


FORMS = {
    "float16": lambda x: x.astype(np.float16),
    "bfloat16": lambda x: x.astype(ml_dtypes.bfloat16),
    "big-endian": lambda x: x.astype(">f4"),
    "negative strides": lambda x: x[..., ::-1].copy()[..., ::-1],
    "read-only": lambda x: np.broadcast_to(x, x.shape),
    "lists": lambda x: x.tolist(),
    "torch with a gradient": lambda x: torch.tensor(x, requires_grad=True),
    "DLPack": OnlyDlpack,
}


@pytest.mark.parametrize("form", FORMS)
def test_every_kind_of_array_gives_the_same_result(t2v, form):
    given = inputs()
    expected = sample(t2v, **given)
    assert (expected.dtype, expected.shape) == (np.float32, (1, 16, 2, 4, 6))
    for name in ("hidden_states", "encoder_hidden_states"):
        given[name] = FORMS[form](given[name])
    np.testing.assert_array_equal(sample(t2v, **given), expected)


def test_a_batch_is_its_entries_one_by_one(t2v):
    given = inputs(batch=3)
    alone = [sample(t2v, **{name: x[i : i + 1] for name, x in given.items()}) for i in range(3)]
    np.testing.assert_array_equal(sample(t2v, **given), np.concatenate(alone))


def test_the_timestep_is_not_rounded_to_bf16(t2v):
    assert (sample(t2v, **inputs(timestep=936.0)) != sample(t2v, **inputs(timestep=937.5))).any()


def test_a_ti2v_timestep_may_be_per_token_per_frame_or_single(ti2v):
    def run(timestep):
        return sample(ti2v, **inputs(batch=2, channels=48, timestep=timestep))

    per_frame = np.array([[0, 700], [0, 300]])
    np.testing.assert_array_equal(run(per_frame.repeat(6, 1)), run(per_frame))
    np.testing.assert_array_equal(run([700, 300]), run([[700, 700], [300, 300]]))
    np.testing.assert_array_equal(run(700), run([700, 700]))
    with pytest.raises(Error, match="differs between the tokens of one frame"):
        run(np.tile(per_frame, 6))
    with pytest.raises(Error, match=r"\[2, 2\] or \[2, 12\]"):
        run(np.zeros((2, 5)))


def test_kept_blocks_follows_the_manifests_sparsity_unless_given(t2v, copy):
    edit_manifest(copy, lambda manifest: manifest["options"].update(sparsity=0.5))
    sparse = thor_trt.load(copy, "reference")["transformer"]
    given = inputs(size=(5, 20, 20))  # 500 tokens are 4 key blocks.
    half, dense = sample(t2v, **given, kept_blocks=2), sample(t2v, **given)
    assert (half != dense).any()
    np.testing.assert_array_equal(sample(sparse, **given), half)
    for everything in (0, np.array([-1]), 2**32 + 1):
        np.testing.assert_array_equal(sample(sparse, **given, kept_blocks=everything), dense)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (inputs(latents=0), "no input 'latents'; it takes hidden_states"),
        (inputs(timestep=None), "also needs timestep"),
        (inputs(channels=4), r"give \[batch, 16, frames, height, width\]"),
        (inputs(batch=0), "no size of 0"),
        (inputs(hidden_states=np.zeros((16, 2, 4, 6))), "hidden_states has the shape"),
        (inputs(size=(1, 3, 4)), "multiples of the patch"),
        (inputs(encoder_hidden_states=np.zeros((1, 5, 64))), "text_tokens, 128"),
        (inputs(encoder_hidden_states=np.zeros((2, 5, 128))), "one text for each latent"),
        (inputs(encoder_hidden_states="a red fox"), "array or DLPack tensor of numbers"),
        (inputs(timestep=np.zeros((1, 12))), "timestep has the shape"),
        (inputs(timestep=[1, 2]), "timestep has the shape"),
        (inputs(timestep=torch.tensor([1j])), "complex"),
        (inputs(kept_blocks=0.9), "one integer"),
        (inputs(kept_blocks=[1, 2]), "one integer"),
    ],
)
def test_a_bad_input_is_named(t2v, given, message):
    with pytest.raises(Error, match=message):
        t2v(**given)


def test_parts_are_listed_and_loaded_once():
    bundle = thor_trt.load(str(exports.bundle("t2v", *BF16)), "reference")
    assert list(bundle)[:3] == ["transformer", "transformer_2", "text_encoder"]
    assert bundle["transformer"] is bundle["transformer"]
    assert bundle.get("vae") is None
    with pytest.raises(Error, match="no part 'vae'; it has transformer, transformer_2"):
        bundle["vae"]


def test_the_other_parts_take_and_give_their_graphs_tensors():
    bundle = thor_trt.load(exports.bundle("t2v", *BF16), "reference")
    ids = np.ones((1, 512), np.int64)
    states = bundle["text_encoder"](input_ids=ids, attention_mask=ids)["last_hidden_state"]
    assert (states.dtype, states.shape) == (np.float32, (1, 512, 128))
    too_long = np.ones((1, 513), np.int64)
    with pytest.raises(Error, match=r"give \[1, 1 to 512\]"):
        bundle["text_encoder"](input_ids=too_long, attention_mask=too_long)
    latents = np.ones((1, 16, 1, 2, 2))
    outputs = bundle["vae_decoder_first"](latents=latents)
    assert outputs.pop("frames").shape == (1, 16, 16, 3)
    caches = {name.removeprefix("next_"): x for name, x in outputs.items()}
    assert bundle["vae_decoder_next"](latents=latents, **caches)["frames"].shape == (4, 16, 16, 3)


@pytest.mark.parametrize(
    ("part", "given", "message"),
    [
        ("text_encoder", {"input_ids": 10**6, "attention_mask": 1}, "input_ids holds 1000000"),
        ("text_encoder", {"input_ids": -1, "attention_mask": 1}, "input_ids holds -1"),
        ("text_encoder", {"input_ids": 1, "attention_mask": 2}, "from 0 to 1"),
        ("vae_encoder_first", {"frames": 0}, r"give \[1, 16\*height, 16\*width, 3\]"),
    ],
)
def test_the_other_parts_refuse_what_their_graphs_cannot_take(part, given, message):
    shape = (1, 512) if part == "text_encoder" else (1, 32, 40, 3)
    bundle = thor_trt.load(exports.bundle("ti2v", *BF16), "reference")
    with pytest.raises(Error, match=message):
        bundle[part](**{name: np.full(shape, value) for name, value in given.items()})


def test_a_bundle_loads_after_a_move_and_a_change_of_directory(t2v, copy, monkeypatch):
    monkeypatch.chdir(copy.parent)
    bundle = thor_trt.load(copy.name, "reference")
    monkeypatch.chdir("/")
    np.testing.assert_array_equal(
        sample(bundle["transformer"], **inputs()), sample(t2v, **inputs())
    )


@pytest.mark.parametrize(
    ("backend", "message"),
    [("tensorrt", "python -m engines build"), ("cuda", "finds no GPU"), ("gpu", "use one of auto")],
)
def test_a_backend_that_cannot_run_says_why(copy, no_gpu, backend, message):
    with pytest.raises(Error, match=message):
        thor_trt.load(copy, backend)


def test_auto_says_that_it_chose_the_cpu(copy, no_gpu, capsys):
    assert thor_trt.load(copy).backend == "reference"
    assert "backend 'reference' on the CPU, since PyTorch finds no GPU" in capsys.readouterr().err


def test_auto_takes_a_gpu_only_with_the_kernels(copy, monkeypatch, capsys):
    def missing(name):
        raise Error("the kernels are not built.")

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(library, "find", lambda name: copy)
    assert thor_trt.load(copy).backend == "cuda"
    assert "backend 'cuda'" in capsys.readouterr().err
    monkeypatch.setattr(library, "find", missing)
    assert thor_trt.load(copy).backend == "reference"
    assert "the kernels are not built" in capsys.readouterr().err


def test_auto_keeps_a_full_size_model_off_the_cpu(copy, no_gpu):
    size = 700 * 2**20  # Less than the smallest released Wan in NVFP4.
    with (copy / "transformer.onnx.data").open("r+b") as file:
        file.truncate(size)
    edit_manifest(copy, lambda manifest: manifest["files"].update({"transformer.onnx.data": size}))
    with pytest.raises(Error, match="needs a GPU"):
        thor_trt.load(copy)
    assert thor_trt.load(copy, "reference").backend == "reference"


def set_place(model, key, value):
    tensor = next(tensor for tensor in model.graph.initializer if tensor.external_data)
    next(entry for entry in tensor.external_data if entry.key == key).value = value


def plugin(model):
    return next(node for node in model.graph.node if node.domain)


def set_version(model):
    next(x for x in plugin(model).attribute if x.name == "plugin_version").s = b"2"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda model: model.Clear(), "holds no graph"),
        (lambda model: set_place(model, "location", "../other.data"), "outside the bundle"),
        (lambda model: set_place(model, "offset", str(2**40)), "beyond the end"),
        (lambda model: set_place(model, "length", "6"), "is damaged"),
        (lambda model: setattr(plugin(model), "op_type", "Newer"), "unknown plugin 'Newer'"),
        (lambda model: setattr(model.graph.node[0], "op_type", "Loop"), "cannot run the op Loop"),
        (set_version, "needs version 2"),
    ],
)
def test_a_graph_that_cannot_be_used_is_refused(copy, change, message):
    path = copy / "transformer.onnx"
    model = onnx.load(path, load_external_data=False)
    change(model)
    size = path.write_bytes(model.SerializeToString())
    edit_manifest(copy, lambda manifest: manifest["files"].update({path.name: size}))
    with pytest.raises(Error, match=message):
        thor_trt.load(copy, "reference")["transformer"]


def test_a_file_that_is_not_onnx_is_refused(copy):
    path = copy / "transformer.onnx"
    path.write_bytes(b"\xff" * path.stat().st_size)
    with pytest.raises(Error, match=r"transformer\.onnx is damaged"):
        thor_trt.load(copy, "reference")["transformer"]


@pytest.mark.parametrize("ending", ["close", "del"])
def test_the_weights_go_with_the_bundle_and_its_last_part(copy, ending):
    bundle = thor_trt.load(copy, "reference")
    part = bundle["transformer"]
    weight = weakref.ref(next(iter(part._graph._weights.values())))
    with collector_paused():
        if ending == "close":
            with bundle:
                pass
            for use in (lambda: part(**inputs()), lambda: bundle["transformer"]):
                with pytest.raises(Error, match="closed"):
                    use()
        else:
            bundle = None
            assert np.isfinite(sample(part, **inputs())).all()
            part = None
        assert weight() is None
