"""One layer in each writer's NVFP4 and FP8: what is decoded, detected and refused."""

import pytest
import torch

from export.checkpoints.nvfp4_conventions import CONVENTIONS
from export.rounding import quantise
from export.rounding.options import NVFP4_CONVENTIONS
from tests.export import writers
from tests.export.writers import INPUT_BOUND, MODELOPT_HEADER, one_layer
from thor_trt import Error, formats

KEY = "x.weight"
NVFP4_WRITERS = {
    writers.modelopt: "modelopt",
    writers.modelopt_swizzled: "modelopt-swizzled",
    writers.comfyui: "comfyui",
    writers.lightx2v: "lightx2v",
    writers.lightx2v_alpha: "lightx2v",
    writers.compressed_tensors: "compressed-tensors",
}
COMFY_HEADER = {"_quantization_metadata": '{"layers": {"x": {"format": "nvfp4"}}}'}


def gaussian(rows=256, columns=256):
    return torch.randn(rows, columns, generator=torch.Generator().manual_seed(0))


def uneven(rows=256, columns=256):
    """With rows and columns of very different sizes, as trained weights have."""
    sizes = torch.randn(2, 512, generator=torch.Generator().manual_seed(1)).mul(0.7).exp()
    return 0.02 * gaussian(rows, columns) * sizes[0, :rows, None] * sizes[1, :columns]


def exactly_nvfp4():
    """128x128. No two scales of a row or column are alike, nor are even and odd columns."""
    scale_codes = 8 + (torch.arange(128)[:, None] * 9 + torch.arange(8) * 13) % 119
    codes = torch.randint(1, 4, (128, 8, 16), generator=torch.Generator().manual_seed(0))
    codes[..., 0::2] += 4
    codes[..., 1::2] += 8
    codes[..., 0] = 7
    scales = formats.decode_e4m3(scale_codes.byte())
    matrix = (formats.decode_e2m1(codes) * scales[..., None]).flatten(1) * 2.0**-12
    return matrix, formats.pack_nibbles(codes.byte().flatten(1)), scale_codes.char()


def error(actual, exact):
    return float((actual - exact).norm() / exact.norm())


def without(tensors, *names):
    return {name: tensor for name, tensor in tensors.items() if name not in names}


@pytest.mark.parametrize("writer", NVFP4_WRITERS)
def test_every_family_gives_the_same_codes_and_matrix(tmp_path, writer):
    matrix, codes, scales = exactly_nvfp4()
    weights = one_layer(tmp_path, writer(matrix))
    weights.convention = NVFP4_WRITERS[writer]
    assert weights.shapes == {KEY: (128, 128)}
    stored = weights.tensors[KEY].quantised()
    assert torch.equal(stored.codes, codes) and torch.equal(stored.block_scales, scales)
    assert torch.equal(weights.tensor(KEY), matrix)
    assert torch.equal(weights.tensor(KEY, slice(40, 99)), matrix[40:99])
    assert weights.tensors[KEY].input_bound() == pytest.approx(INPUT_BOUND)


@pytest.mark.parametrize("matrix", [gaussian(), uneven(), gaussian(80, 96)], ids="guo")
@pytest.mark.parametrize("writer", NVFP4_WRITERS)
def test_the_family_is_detected(tmp_path, writer, matrix):
    # ModelOpt writes ComfyUI's header entry too.
    header = MODELOPT_HEADER | COMFY_HEADER if writer is writers.modelopt_swizzled else None
    weights = one_layer(tmp_path, writer(matrix), header)
    assert error(weights.tensor(KEY), matrix) < 0.1
    assert weights.convention == NVFP4_WRITERS[writer]


def test_comfyui_marked_only_in_the_header(tmp_path):
    tensors = without(writers.comfyui(uneven()), "comfy_quant", "input_scale")
    weights = one_layer(tmp_path, tensors, COMFY_HEADER)
    assert error(weights.tensor(KEY), uneven()) < 0.1
    assert weights.tensors[KEY].input_bound() is None


def test_what_could_be_either_is_refused_until_it_is_named(tmp_path):
    weights = one_layer(tmp_path, without(writers.comfyui(uneven()), "comfy_quant"))
    with pytest.raises(Error, match=r"no writer's mark.*swizzled.*--nvfp4-convention"):
        weights.open()
    weights.convention = "comfyui"
    assert error(weights.tensor(KEY), uneven()) < 0.1


def test_a_mark_that_the_data_contradicts_is_refused(tmp_path):
    with pytest.raises(Error, match=r"_quantization_metadata.*row-major.*--nvfp4-convention"):
        one_layer(tmp_path, writers.modelopt(uneven()), COMFY_HEADER).open()


def test_the_flag_offers_every_convention():
    assert tuple(CONVENTIONS) == NVFP4_CONVENTIONS


@pytest.mark.parametrize(
    ("writer", "usable", "limit"),
    [
        (writers.fp8_comfyui, True, 0.03),
        (writers.fp8_per_channel, True, 0.03),
        (writers.fp8_unscaled, True, 0.05),
        (writers.fp8_blocks, False, 0.03),
        (writers.fp8_blocks_as_qwen, False, 0.03),
        (writers.fp8_e5m2, False, 0.06),
    ],
)
@pytest.mark.parametrize("shape", [(256, 384), (128, 128), (200, 320)])
def test_fp8(tmp_path, writer, usable, limit, shape):
    matrix = uneven(*shape)
    tensors = writer(matrix)
    weights = one_layer(tmp_path, tensors)
    assert weights.shapes == {KEY: shape} and weights.tensors[KEY].input_bound() is None
    assert error(weights.tensor(KEY), matrix) < limit
    assert torch.equal(weights.tensor(KEY, slice(100, 150)), weights.tensor(KEY)[100:150])
    one_block = shape == (128, 128) and "blocks" in writer.__name__
    assert weights.storage(KEY).usable == (usable or one_block)
    if usable:
        assert torch.equal(
            weights.tensors[KEY].quantised().codes, tensors["weight"].view(torch.int8)
        )


@pytest.mark.parametrize("shape", [(16, 2048), (32, 4096), (256, 16384)])
def test_as_many_blocks_as_rows(tmp_path, shape):
    tensors = writers.fp8_blocks(gaussian(*shape))
    scales = torch.kron(tensors["weight_scale"], torch.ones(128, 128))[: shape[0]]
    assert torch.equal(one_layer(tmp_path, tensors).tensor(KEY), tensors["weight"].float() * scales)


@pytest.mark.parametrize("shape", [(128, 128), (80, 96)])
@pytest.mark.parametrize("writer", NVFP4_WRITERS)
def test_an_all_zero_nvfp4_matrix(tmp_path, writer, shape):
    matrices = {"x": torch.zeros(shape), "y": uneven(*shape)}
    tensors = {f"{k}.{name}": x for k, y in matrices.items() for name, x in writer(y).items()}
    header = MODELOPT_HEADER if writer is writers.modelopt_swizzled else None
    weights = writers.layers(tmp_path, tensors, header)
    assert torch.equal(weights.tensor(KEY, slice(10, 50)), torch.zeros(40, shape[1]))
    assert weights.convention == NVFP4_WRITERS[writer]
    assert error(weights.tensor("y.weight"), matrices["y"]) < 0.1


@pytest.mark.parametrize(
    ("writer", "zeros"),
    [
        (writers.fp8_comfyui, (slice(None),)),
        (writers.fp8_e5m2, (slice(None),)),
        (writers.fp8_per_channel, (slice(120, 140),)),
        (writers.fp8_blocks, (slice(None),)),
        (writers.fp8_blocks, (slice(128, 256), slice(128))),
    ],
)
def test_fp8_under_a_scale_of_zero(tmp_path, writer, zeros):
    matrix, rows = uneven(256, 384), slice(100, 200)
    matrix[zeros] = 0
    tensors = writer(matrix)
    assert tensors["weight"].float().isnan().any()
    weights = one_layer(tmp_path, tensors)
    decoded = [weights.tensor(KEY, rows)]
    if writer is not writers.fp8_e5m2:
        decoded.append(quantise.dequantise(weights.tensors[KEY].quantised(rows)))
    for values in decoded:
        assert ((values - matrix[rows]).norm(dim=1) <= 0.06 * matrix[rows].norm(dim=1)).all()


def test_an_activation_scale_beside_e5m2_is_not_used(tmp_path):
    scale = torch.tensor(INPUT_BOUND / torch.finfo(torch.float8_e5m2).max)
    weights = one_layer(tmp_path, writers.fp8_e5m2(gaussian()) | {"scale_input": scale})
    assert weights.tensors[KEY].input_bound() is None


@pytest.mark.parametrize("value", [-1.0, torch.nan, torch.inf])
@pytest.mark.parametrize(
    ("writer", "name"),
    [
        (writers.modelopt, "weight_scale"),
        (writers.modelopt, "weight_scale_2"),
        (writers.modelopt, "input_scale"),
        (writers.lightx2v, "weight_global_scale"),
        (writers.lightx2v, "input_absmax"),
        (writers.lightx2v_alpha, "alpha"),
        (writers.fp8_comfyui, "scale_weight"),
        (writers.fp8_per_channel, "weight_scale"),
        (writers.fp8_blocks_as_qwen, "weight_scale_inv"),
    ],
)
def test_a_bad_scale_is_named(tmp_path, writer, name, value):
    tensors = writer(gaussian())
    scales = tensors[name].float().clone()
    scales.view(-1)[-1] = torch.nan if value == torch.inf and tensors[name].itemsize == 1 else value
    weights = one_layer(tmp_path, tensors | {name: scales.to(tensors[name].dtype)})
    with pytest.raises(Error, match=rf"x\.safetensors: {KEY} has a {name} that is negative"):
        weights.tensor(KEY), weights.tensors[KEY].input_bound()


@pytest.mark.parametrize("dtype", [torch.float8_e8m0fnu, torch.uint8])
@pytest.mark.parametrize(
    ("writer", "name"),
    [
        (writers.fp8_blocks, "weight_scale"),
        (writers.fp8_comfyui, "scale_input"),
        (writers.comfyui, "weight_scale_2"),
    ],
)
def test_the_header_shows_a_scale_that_is_no_float(tmp_path, writer, name, dtype):
    tensors = writer(gaussian())
    weights = one_layer(tmp_path, tensors | {name: tensors[name].to(dtype)})
    with pytest.raises(Error, match=f"{KEY} has a {name} of type"):
        weights.require(weights.shapes)


@pytest.mark.parametrize(
    ("writer", "change", "message"),
    [
        (writers.modelopt, lambda t: without(t, "weight_scale_2"), "lacks NVFP4's"),
        (writers.modelopt, lambda t: t | {"weight_scale": t["weight_scale"][:, :8]}, r"\[256, 8\]"),
        (writers.modelopt, lambda t: t | {"weight_scale_2": torch.ones(2)}, "2 values"),
        (writers.lightx2v, lambda t: t | {"weight_global_scale": torch.zeros(())}, "divided by"),
        (writers.fp8_comfyui, lambda t: without(t, "scale_weight"), "scale is gone"),
        (writers.fp8_e5m2, lambda t: without(t, "scale_weight"), "scale is gone"),
        (writers.fp8_comfyui, lambda t: t | {"scale_weight": torch.ones(1, 256)}, r"\[1, 256\]"),
        (writers.fp8_comfyui, lambda t: t | {"scale_weight": torch.ones(256, 8)}, "128x128"),
        (writers.fp8_unscaled, lambda t: writers.fp8_unscaled(gaussian() * torch.nan), "NaN"),
    ],
)
def test_a_layer_that_cannot_be_decoded(tmp_path, writer, change, message):
    with pytest.raises(Error, match=f"{KEY}.*{message}"):
        one_layer(tmp_path, change(writer(gaussian()))).tensor(KEY)


@pytest.mark.parametrize("matrix", [gaussian().bfloat16(), uneven()], ids=["gaussian", "uneven"])
def test_the_scale_search_improves_the_matrix_and_worsens_no_block(matrix):
    matrix[3] = 0
    usual, searched = (quantise.quantise_nvfp4(matrix, search) for search in (False, True))
    assert searched.global_scale == usual.global_scale

    def block_errors(rounded):
        values = formats.decode_nvfp4(rounded.codes, formats.swizzle_scales(rounded.block_scales))
        return (values * rounded.global_scale - matrix).view(-1, 16).norm(dim=1)

    assert (block_errors(searched) <= block_errors(usual) * 1.0001).all()
    assert block_errors(searched).norm() < 0.92 * block_errors(usual).norm()
    reported = quantise.rounding_error(searched, matrix)
    actual = float(block_errors(searched).norm() / matrix.float().norm())
    assert reported == pytest.approx(actual, 1e-4)
