"""Plans made by hand, written, and read back with onnx."""

import numpy as np
import onnx
import pytest
import torch
from onnx import TensorProto, helper
from safetensors.torch import save_file

from export.checkpoints.repository import open_repository
from export.checkpoints.stored_weights import StoredWeights
from export.checkpoints.tensor_files import TensorFiles
from export.output import writer
from export.rounding import quantise
from export.surgery.plan import Copied, Plan, Quantised
from thor_trt import Error, formats
from thor_trt.definitions.matmul import decode_weight

ROWS, COLUMNS = 72, 192  # Two matrices join inside a 128-row tile of scales.
DECLARED = {
    "odd": (TensorProto.FLOAT, [1, 3]),
    "joined": (TensorProto.BFLOAT16, [2 * ROWS, COLUMNS]),
    "nvfp4_weight": (TensorProto.INT8, [2 * ROWS, COLUMNS // 2]),
    "nvfp4_block_scales": (TensorProto.INT8, [256, COLUMNS // 16]),
    "nvfp4_global_scales": (TensorProto.FLOAT, [2]),
    "hidden_bound": (TensorProto.FLOAT, [2]),
    "fp8_weight": (TensorProto.INT8, [2 * ROWS, COLUMNS]),
    "fp8_global_scales": (TensorProto.FLOAT, [2]),
}
RECIPES = (
    Copied("odd", ("bias",)),
    Copied("joined", ("a", "b")),
    Quantised(
        ("a", "b"),
        "nvfp4",
        "nvfp4_weight",
        "nvfp4_global_scales",
        "nvfp4_block_scales",
        "hidden_bound",
        "bias",
    ),
    Quantised(("a", "b"), "fp8", "fp8_weight", "fp8_global_scales"),
)


@pytest.fixture
def tensors():
    a, b = torch.randn(2, ROWS, COLUMNS, generator=torch.Generator().manual_seed(0))
    return {"a": a.half(), "b": 100 * b, "bias": torch.tensor([0.5, -1.999, 1.0])}


def write(folder, tensors, recipes=RECIPES, declared=DECLARED, advance=lambda count: None):
    (folder / "part").mkdir()
    save_file(tensors, folder / "part/model.safetensors")
    weights = StoredWeights(TensorFiles(open_repository(str(folder)), ["part/model.safetensors"]))
    initializers = [TensorProto(name=n, data_type=t, dims=d) for n, (t, d) in declared.items()]
    initializers.append(onnx.numpy_helper.from_array(np.arange(3), "inline"))
    plan = Plan(helper.make_model(helper.make_graph([], "graph", [], [], initializers)), recipes)
    before = plan.model.SerializeToString()
    files = writer.write_part(folder, "part", plan, weights, advance)
    assert plan.model.SerializeToString() == before
    return folder / files["onnx"]


def read(path):
    arrays = {t.name: onnx.numpy_helper.to_array(t) for t in onnx.load(path).graph.initializer}
    arrays["joined"] = arrays["joined"].astype(np.float32)
    return {name: torch.tensor(array) for name, array in arrays.items()}


def test_copies_are_joined_cast_and_reshaped(tmp_path, tensors, monkeypatch):
    monkeypatch.setattr(writer, "_COPY_ELEMENTS", 5 * COLUMNS)
    written = read(write(tmp_path, tensors))
    assert torch.equal(written["odd"], tensors["bias"][None])
    assert torch.equal(written["joined"], torch.cat([tensors[k].bfloat16().float() for k in "ab"]))
    assert written["inline"].tolist() == [0, 1, 2]


@pytest.mark.parametrize(("weight_format", "tolerance"), [("nvfp4", 0.1), ("fp8", 0.03)])
def test_each_joined_matrix_keeps_its_own_scale(tmp_path, tensors, weight_format, tolerance):
    written = read(write(tmp_path, tensors))
    decoded = decode_weight(written, weight_format, "exact", f"{weight_format}_")
    for half, key in zip(decoded.chunk(2), "ab", strict=True):
        assert (half - tensors[key]).norm() < tolerance * tensors[key].float().norm()


def test_block_scales_are_swizzled_as_modelopt_expects(tmp_path, tensors):
    from modelopt.torch.quantization.qtensor.nvfp4_tensor import (
        cutlass_fp4_scale_to_modelopt_fp4_scale,
    )

    swizzled = read(write(tmp_path, tensors))["nvfp4_block_scales"]
    plain = cutlass_fp4_scale_to_modelopt_fp4_scale(swizzled, (2 * ROWS, COLUMNS))
    expected = torch.cat([quantise.quantise_nvfp4(tensors[key]).block_scales for key in "ab"])
    assert torch.equal(plain.view(torch.int8), expected)
    assert not formats.unswizzle_scales(swizzled, 256, COLUMNS // 16)[2 * ROWS :].any()


def test_the_hidden_bound_is_of_what_the_kernel_reads(tmp_path, tensors):
    written = read(write(tmp_path, tensors))
    row_norm, bias = written["hidden_bound"].tolist()
    largest = decode_weight(written, "nvfp4", "exact", "nvfp4_").double().norm(dim=1).max()
    assert largest <= row_norm <= 1.0001 * largest
    assert bias == 2.0  # -1.999 in BF16.


def test_data_is_aligned_and_progress_is_complete(tmp_path, tensors):
    counts = []
    path = write(tmp_path, tensors, advance=counts.append)
    *external, _ = onnx.load(path, load_external_data=False).graph.initializer
    for tensor in external:
        info = onnx.external_data_helper.ExternalDataInfo(tensor)
        assert (info.location, info.offset % 256) == ("part.onnx.data", 0)
    assert sum(counts) == sum(tensor.numel() for tensor in tensors.values())


@pytest.mark.parametrize("recipe", RECIPES[1:])
@pytest.mark.parametrize("value", [torch.nan, -torch.inf])
def test_a_weight_that_is_not_finite_is_named(tmp_path, tensors, recipe, value):
    tensors["b"][-1, -1] = value
    with pytest.raises(Error, match="b of part holds NaN or infinity"):
        write(tmp_path, tensors, (RECIPES[0], recipe))


def test_a_tensor_that_the_graph_leaves_out_is_an_error(tmp_path, tensors):
    with pytest.raises(Error, match="does not use bias"):
        write(tmp_path, tensors, RECIPES[1:2])


def test_a_recipe_of_the_wrong_size_is_caught(tmp_path, tensors):
    with pytest.raises(RuntimeError, match="odd gave 12 bytes, not 16"):
        write(tmp_path, tensors, declared=DECLARED | {"odd": (TensorProto.FLOAT, [4])})
