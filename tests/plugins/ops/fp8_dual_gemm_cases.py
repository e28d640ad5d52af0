"""Seeded inputs for `Fp8DualGemm`."""

from functools import partial

import torch

from tests.plugins.ops.cases import layer, normal, ordered
from thor_trt.contracts import Fp8DualGemm


def dual_gemm_case(
    shape=(1, 33), inputs=256, outputs=256, *, parts=1, seed=0, device="cpu", **attributes
):
    op, randn = Fp8DualGemm(**attributes), normal(seed, device)
    tensors = {
        "x": randn(*shape, inputs) + 0.25,
        **layer(randn, op.weight_format, outputs, inputs, parts, "gate_"),
        **layer(randn, op.weight_format, outputs, inputs, 1, "up_"),
        "norm_weight": 1 + randn(inputs) / 4,
        "output_scale": torch.tensor([0.01], device=device),  # Low enough for some to saturate.
        "input_bound": torch.tensor([2.0], device=device),  # Likewise.
    }
    tensors["up_global_scales"] *= 1.5
    return ordered(op, tensors)


EXAMPLES = {
    "geglu": partial(dual_gemm_case, activation="gelu", has_bias=1, output_format="fp8", parts=2),
    "swiglu": partial(dual_gemm_case, (1, 2), norm="rms"),
    "calibrated-swiglu": partial(dual_gemm_case, has_input_bound=1),
    "nvfp4-swiglu": partial(dual_gemm_case, norm="rms", weight_format="nvfp4"),
}
