"""The low-rank term of the ops that take a LoRA."""

import functools

import pytest
import torch

from tests.plugins.ops import harness
from tests.plugins.ops.cases import (
    ffn_case,
    linear_case,
    named,
    ordered,
    projected_attention_case,
    with_lora,
)
from tests.support.gpu import needs_gpu
from thor_trt import definitions
from thor_trt.contracts.linear import LORA_RANK
from thor_trt.definitions.matmul import decode_weight
from thor_trt.kernels import native

every_format = pytest.mark.parametrize("weight_format", ["nvfp4", "fp8", "bf16"])
every_tactic = pytest.mark.parametrize("tactic", harness.GEMM_TACTICS)
linear = functools.partial(linear_case, device="cuda")
OPS = {
    "linear": functools.partial(linear, (1, 300), weight_format="nvfp4", epilogue="gelu"),
    "ffn": functools.partial(ffn_case, (2, 3, 55), 320, 1088, device="cuda"),
    "self": functools.partial(projected_attention_case, (2, 5, 11, 13), 3, 576, device="cuda"),
}
OPS["cross"] = functools.partial(OPS["self"], context_tokens=77)


def share_that_arrives(case, run):
    """Of a change of 0.5% to the weights, along the direction that it gives the output in FP64."""
    op, inputs = with_lora(case, 16, size=0.005)
    tensors = named(op, inputs)
    down, up = tensors["lora_factors"][8:-8].double().view(2, -1)
    wanted = tensors["x"].double() @ down.view(16, -1).T @ up.view(-1, 16).T
    found = run(op, inputs)[0].double() - run(*case)[0].double()
    return float((found * wanted).sum() / wanted.square().sum())


@every_format
def test_the_definition_adds_the_factors_product_to_each_parts_weights(weight_format):
    op, inputs = with_lora(linear_case((1, 5), 64, 48, weight_format=weight_format), 8, 0, 16)
    tensors = named(op, inputs)
    weight, factors = (
        decode_weight(tensors, weight_format, "exact"),
        tensors["lora_factors"].float(),
    )
    first_down, first_up, last_down, last_up = factors[8:-8].split([512, 128, 1024, 256])
    weight[:16] += first_up.view(16, 8) @ first_down.view(8, 64)
    weight[32:] += last_up.view(16, 16) @ last_down.view(16, 64)
    expected = tensors["x"].float() @ weight.T + tensors["bias"]
    torch.testing.assert_close(definitions.run(op, inputs, "exact")[0], expected.bfloat16())


@every_format
def test_a_small_change_reaches_the_definitions_output(weight_format):
    case = linear_case((1, 256), weight_format=weight_format)
    assert 0.95 < share_that_arrives(case, definitions.run) < 1.05


@needs_gpu
@every_tactic
@every_format
def test_a_small_change_reaches_the_output(tactic, weight_format):
    def run(op, inputs):
        return native.run(op, inputs, harness.find_tactic(op, tactic))

    share = share_that_arrives(linear((1, 300), 1024, 1024, weight_format=weight_format), run)
    print(f"{share:.1%} arrives")
    assert 0.95 < share < 1.05


@needs_gpu
@every_tactic
@every_format
@pytest.mark.parametrize(
    ("rows", "inputs", "outputs", "ranks"),
    [
        (1, 64, 8, [8]),
        (1500, 320, 1800, [72, 0, 136]),  # Parts end inside tiles, and Thor's blocks take several.
        (257, 1088, 1024, [0, LORA_RANK.most, 64, 0]),
    ],
)
def test_sizes_and_ranks(tactic, weight_format, rows, inputs, outputs, ranks):
    inputs -= 0 if weight_format == "nvfp4" else 48
    options = {"weight_format": weight_format, "parts": outputs, "epilogue": "gelu"}
    harness.check(with_lora(linear((1, rows), inputs, outputs, **options), *ranks), tactic)


@needs_gpu
@every_tactic
@pytest.mark.parametrize("parts", [2, 256])
def test_a_matrix_of_zeros_takes_one(tactic, parts):
    op, inputs = with_lora(linear((1, 40), weight_format="fp8", parts=parts), 8)
    tensors = named(op, inputs)
    tensors["weight"].zero_()
    tensors["global_scales"][::2], tensors["global_scales"][1::2] = 0, 2.0**-126
    harness.check((op, inputs), tactic)


@needs_gpu
@every_tactic
@pytest.mark.parametrize("name", OPS)
def test_a_captured_op_takes_a_lora_and_gives_the_same_bits_without(tactic, name):
    plain = OPS[name]()
    op, inputs = with_lora(plain, 72)
    (expected,) = native.run(*plain, harness.find_tactic(op, tactic))
    entries = {port: x * 0 for port, x in named(op, inputs).items() if port.endswith("lora")}
    without = ordered(op, named(op, inputs) | entries)

    def compare(op, inputs, outputs, arithmetic):
        assert harness.same_bits(outputs[0], expected)

    harness.check_replay(without, (op, inputs), tactic)
    harness.check_replay((op, inputs), without, tactic, compare)


@needs_gpu
@pytest.mark.parametrize("entry", [(-8, 8), (4, 8), (392, 8), (8, -8), (8, 4), (8, 2**31 - 8)])
def test_a_bad_entry_counts_as_none(entry):
    op, inputs = with_lora(linear((1, 40), 64, 64), LORA_RANK.most, 64)
    named(op, inputs)["lora"][0] = torch.tensor(entry)
    harness.check((op, inputs), "portable")


@needs_gpu
def test_last_rows_past_2_to_the_31_elements():
    harness.check_last_rows(with_lora(linear((1, 151_200), 15360, 64), 8), "portable")
