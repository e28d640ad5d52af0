"""Our host runs the plugin library on real data. On a GPU it needs only prebuilt binaries."""

import functools
import math

import pytest
import torch

from tests.plugins.ops import cases, harness
from tests.plugins.ops.cases import attention_case, ffn_case, linear_case, named
from tests.plugins.ops.fp8_dual_gemm_cases import dual_gemm_case
from tests.plugins.ops.fused_moe_cases import assert_moe_matches, moe_case
from tests.plugins.ops.gated_attention_cases import gated_attention_case
from tests.plugins.ops.gated_delta_net_cases import delta_case
from tests.plugins.ops.stateful import relative_error
from tests.support import trt_driver
from tests.support.gpu import needs_gpu
from thor_trt import Error, contracts, definitions, library
from thor_trt.kernels import abi

GRIDS = (1, 1, 1, 1), (1, 2, 9, 7), (1, 3, 14, 13)  # The smallest, the optimum and the largest.
CASES = {
    "linear-bf16": linear_case,
    "linear-fp8": functools.partial(linear_case, weight_format="fp8", norm="affine"),
    "linear-nvfp4": functools.partial(
        linear_case,
        weight_format="nvfp4",
        norm="modulated",
        epilogue="gated_residual",
        per_frame=True,
    ),
    "ffn": ffn_case,
    "self-attention": functools.partial(attention_case, kept=2, output_blocks=1),
    "cross-attention": functools.partial(attention_case, context_tokens=77, precision="bf16"),
    "projected-self": functools.partial(cases.projected_attention_case, kept=2, per_frame=True),
    "projected-cross": functools.partial(cases.projected_attention_case, context_tokens=77),
    "qk-norm-rope": cases.qk_norm_rope_case,
    "mxfp8-pack": cases.mxfp8_pack_case,
    "mxfp8-attention": cases.mxfp8_attention_case,
    "vsa-tile": cases.vsa_tile_case,
    "vsa-attention": functools.partial(cases.vsa_attention_case, kept=3, output_blocks=1),
    "dual-gemm": functools.partial(dual_gemm_case, norm="rms"),
    "moe": moe_case,
    "delta-net": lambda grid: delta_case((math.prod(grid),)),
    # The caches start empty, since only their valid part reaches a separate output.
    "gated-attention": lambda grid: gated_attention_case(
        (math.prod(grid),), (0,), capacity=math.prod(grid)
    ),
}


def read_outputs(op, shapes, prefix):
    kinds = zip(op.outputs().values(), op.output_shapes(shapes), strict=True)
    return [
        torch.frombuffer(
            bytearray(prefix.with_name(f"{prefix.name}{index}").read_bytes()),
            dtype=getattr(torch, dtype),
        ).view(shape)
        for index, (dtype, shape) in enumerate(kinds)
    ]


def results(binaries, make_case, scratch):
    """(op, inputs, outputs, arithmetic) at both ends of a profile, for each tactic on offer."""
    ops, inputs = zip(*map(make_case, GRIDS), strict=True)
    op = ops[0]
    shapes = [{name: tuple(x.shape) for name, x in named(op, point).items()} for point in inputs]
    plan = trt_driver.Host(binaries, THOR_TRT_TACTICS="portable,sm90").build(op, [shapes])
    ((chosen, workspace),) = plan.choices
    offered = [int(number) for number in plan.facts["offered"][0]]
    assert chosen in offered

    folders = {end: scratch / f"end{end}" for end in (0, 2)}
    for end, folder in folders.items():
        folder.mkdir()
        for index, x in enumerate(inputs[end]):
            (folder / f"input{index}").write_bytes(x.view(torch.uint8).numpy().tobytes())
    tactics = {t.number: t for t in abi.Node(op, binaries / "libthor_trt_kernels.so").tactics}
    for number in offered:
        plan.choices = [(number, workspace)]
        trt_driver.Host(binaries).run(
            plan, [shapes[end] for end in folders], folders=folders.values()
        )
        for end, folder in folders.items():
            outputs = read_outputs(op, shapes[end], folder / "output")
            replayed = read_outputs(op, shapes[end], folder / "replay")
            assert all(map(harness.same_bits, outputs, replayed)), "the CUDA graph gave other bits"
            yield op, inputs[end], outputs, tactics[number].arithmetic


@needs_gpu
@pytest.mark.parametrize("make_case", CASES.values(), ids=CASES)
def test_plugin_matches_its_definition(make_case, tmp_path):
    try:
        binaries = library.find("plugins").parent
    except Error as error:
        pytest.skip(str(error))
    if not (binaries / "trt_host").exists():
        pytest.skip("needs THOR_TRT_LIBRARY_DIR to name a build made with -DTHOR_TRT_TESTS=ON")
    for op, inputs, outputs, arithmetic in results(binaries, make_case, tmp_path):
        if isinstance(op, contracts.FusedMoe):
            assert_moe_matches(op, inputs, outputs[0])
        else:
            harness.assert_matches(op, inputs, outputs, arithmetic)
        if isinstance(op, contracts.GatedDeltaNet | contracts.GatedAttention):
            assert max(map(relative_error, outputs[1:], definitions.run(op, inputs)[1:])) < 2e-3


@pytest.mark.parametrize("make_case", CASES.values(), ids=CASES)
def test_fake_gpu_zeroes_all_of_each_output(make_case, tmp_path):
    found = list(results(trt_driver.built_folder(sanitize=False), make_case, tmp_path))
    assert len(found) in (2, 4)  # Both ends, of one tactic or two.
    assert not any(output.any() for _, _, outputs, _ in found for output in outputs)
