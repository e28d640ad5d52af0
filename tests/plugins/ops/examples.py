"""Small cases that between them use every op, port and mode. Each `*_cases.py` adds its own."""

import importlib
from functools import partial
from pathlib import Path

from tests.plugins.ops import cases
from tests.plugins.ops.cases import attention_case, ffn_case, linear_case

EXAMPLES = {
    "linear-bf16": partial(linear_case, has_bias=0, epilogue="residual"),
    "linear-fp8": partial(linear_case, weight_format="fp8", norm="affine", has_input_bound=1),
    "linear-nvfp4": partial(
        linear_case, weight_format="nvfp4", norm="modulated", epilogue="gated_residual", parts=2
    ),
    "linear-side": partial(linear_case, weight_format="fp8", norm="rms", has_side=1),
    "linear-unrounded": partial(
        linear_case, (2, 35), weight_format="nvfp4", norm="rms", rounds_inputs=0
    ),
    "ffn": ffn_case,
    "ffn-calibrated": partial(ffn_case, has_input_bound=1),
    "self-attention": partial(attention_case, (2, 3, 9, 11), kept=2, output_blocks=1),
    "cross-attention": partial(attention_case, context_tokens=7, precision="bf16"),
    "projected-self": cases.projected_attention_case,
    "projected-cross": partial(
        cases.projected_attention_case, context_tokens=7, has_input_bound=1, has_attended_bound=1
    ),
    "qk-norm-rope": cases.qk_norm_rope_case,
    "mxfp8-pack": cases.mxfp8_pack_case,
    "mxfp8-pack-strided": partial(cases.mxfp8_pack_case, layout="odd rows"),
    "mxfp8-attention": cases.mxfp8_attention_case,
    "vsa-tile": cases.vsa_tile_case,
    "vsa-tile-strided": partial(cases.vsa_tile_case, has_gate=0, layout="heads first"),
    "vsa-attention": partial(cases.vsa_attention_case, kept=3, output_blocks=1),
}
for _path in sorted(Path(__file__).parent.glob("*_cases.py")):
    EXAMPLES |= importlib.import_module(f"tests.plugins.ops.{_path.stem}").EXAMPLES
