"""Tiny cases, in sizes that fill no tile, which between them reach every kernel and path."""

import dataclasses
import json
import re
from functools import partial

import torch

from tests.plugins.ops import cases
from tests.plugins.ops.examples import EXAMPLES
from tests.plugins.ops.fp8_dual_gemm_cases import dual_gemm_case
from tests.plugins.ops.fused_moe_cases import moe_case
from tests.plugins.ops.gated_attention_cases import gated_attention_case
from tests.plugins.ops.gated_delta_net_cases import delta_case, drafts_case
from tests.plugins.ops.tokens_cases import draft_case, out_of_range, sample_case
from tests.plugins.ops.video_cases import BLOCK_END, activation_case, conv_case
from thor_trt.kernels import abi

FORMATS = ("bf16", "fp8", "nvfp4")
GRID = (1, 3, 5, 9)  # 135 tokens: a block of keys and a few more.


def _with_lora(make_case, *ranks):
    return lambda **options: cases.with_lora(make_case(**options), *ranks)


def _linear():
    for weight_format in FORMATS:
        linear = partial(cases.linear_case, inputs=192, outputs=136, weight_format=weight_format)
        for path, shape in (("gemv", (1, 3)), ("gemm", (1, 3, 43))):
            yield f"{path}-{weight_format}", partial(linear, shape, epilogue="gelu")
            gated = {"norm": "modulated", "epilogue": "gated_residual", "per_frame": True}
            yield f"{path}-{weight_format}-gated", partial(linear, shape, outputs=192, **gated)
        yield f"lora-{weight_format}", _with_lora(partial(linear, (1, 41)), 72, 8)
        yield f"gemv-{weight_format}-rms", partial(linear, (1, 1), norm="rms", epilogue="residual")
    # More steps of depth than a pipeline has stages.
    yield (
        "gemm-deep",
        partial(cases.linear_case, (1, 169), 1088, 264, weight_format="fp8", shards=2),
    )
    yield "gemv-deep", partial(cases.linear_case, (1, 8), 4160, 24, weight_format="nvfp4")
    # With strips enough for every multiprocessor, a block takes two tiles of tokens.
    yield "gemv-two-tiles", partial(cases.linear_case, (1, 9), 64, 1096, weight_format="fp8")
    for weight_format in "fp8", "bf16":
        for outputs in 2120, 4232, 8456, 12680:  # Each is just too wide for one of Hopper's tiles.
            wide = partial(cases.linear_case, (1, 193), 16, outputs, weight_format=weight_format)
            yield f"gemm-{weight_format}-{outputs}", wide
    # On an H100, so many strips and such long rows make a block take several teams of warps.
    yield "gemv-teams", partial(cases.linear_case, (1, 2), 2112, 2120, weight_format="nvfp4")
    # Seven such rows exceed shared memory, so their ends stay outside it.
    yield "gemv-long-rows", partial(cases.linear_case, (1, 7), 16448, 1096, weight_format="nvfp4")
    side = partial(cases.linear_case, weight_format="fp8", norm="rms", has_side=1)
    yield "gemv-side", partial(side, (1, 2), 64, 136)
    yield "gemv-side-two-tiles", partial(side, (1, 9), 64, 1096)
    unrounded = partial(cases.linear_case, weight_format="nvfp4", norm="rms", rounds_inputs=0)
    yield "gemv-runs", partial(unrounded, (1, 67), 64, 24)
    yield "gemm-rms", partial(cases.linear_case, (1, 33), 64, 8, weight_format="fp8", norm="rms")
    yield "ffn-ragged", partial(cases.ffn_case, (1, 3, 43), 192, 320, per_frame=True)
    yield "dual-gemm-ragged", partial(dual_gemm_case, (1, 129), 704, 144, norm="rms")
    nvfp4_dual = partial(dual_gemm_case, inputs=704, outputs=136, weight_format="nvfp4")
    yield "dual-gemm-ragged-nvfp4", partial(nvfp4_dual, (1, 129), norm="rms")
    yield "dual-gemv-ragged-nvfp4", partial(nvfp4_dual, (1, 7))
    yield "dual-gemv-ragged", partial(dual_gemm_case, (1, 7), 192, 144, output_format="fp8")


def _attention():
    for precision in ("fp8", "bf16"):
        attend = partial(cases.attention_case, heads=1, precision=precision)
        yield f"dense-{precision}", partial(attend, GRID)
        yield f"sparse-{precision}", partial(attend, (1, 1, 1, 259), kept=2, output_blocks=1)
        yield f"cross-{precision}", partial(attend, (2, 5), context_tokens=129)
        vsa = partial(cases.vsa_attention_case, (1, 5, 3, 5), 1, precision=precision)
        yield f"vsa-{precision}", partial(vsa, kept=3)
        yield f"vsa-{precision}-ungated", partial(vsa, has_gate=0)
    projected = partial(cases.projected_attention_case, heads=1, width=64)
    yield "projected-self-ragged", partial(projected, GRID, per_frame=True)
    yield "projected-cross-ragged", partial(projected, (2, 67), context_tokens=5)
    yield "mxfp8-attention-ragged", partial(cases.mxfp8_attention_case, (1, 129), 1)
    for layout in cases.LAYOUTS:
        yield f"mxfp8-pack-{layout}", partial(cases.mxfp8_pack_case, (2, 129), layout=layout)
        yield f"vsa-tile-{layout}", partial(cases.vsa_tile_case, GRID, layout=layout)


def _qwen():
    for weight_format in FORMATS:
        moe = partial(moe_case, width=192, hidden=64, experts=5, top_k=2)
        for path, shape in (("decode", (1, 1)), ("prefill", (1, 67))):
            yield f"moe-{path}-{weight_format}", partial(moe, shape, expert_format=weight_format)
        whole_panels = partial(moe, (1, 67), width=128, hidden=128, shared_hidden=384)
        yield f"moe-tuned-{weight_format}", partial(whole_panels, expert_format=weight_format)
    yield (
        "moe-large-router",
        partial(moe_case, (1, 391), 64, 64, 1022, top_k=1, expert_format="bf16"),
    )
    yield "moe-many-groups", partial(moe_case, (1, 31), width=64, hidden=64, experts=24, top_k=2)
    # Rows so long that the first kernel, or the second, has no room to park its weights.
    few = partial(moe_case, hidden=64, experts=2, top_k=1)
    yield "moe-wide-rows", partial(few, (1, 32), width=2560)
    yield "moe-three-strips-a-block", partial(few, (1, 2), width=4352)
    yield "moe-wide-hidden-rows", partial(few, (1, 8), width=64, shared_hidden=10240)
    full = partial(gated_attention_case, capacity=67, heads=(2, 1))
    yield "gated-attention-decode-fills-cache", partial(full, (1, 1), (66, 31))
    yield "gated-attention-drafts-fill-cache", partial(full, (5, 0), (62, 3))
    two_tiles = partial(full, (8, 6), (59, 29), heads=(6, 1))  # Five tokens a block, then three.
    yield "gated-attention-drafts-in-two-tiles", two_tiles
    yield "gated-attention-prefill-fills-cache", partial(full, (9, 0), (58, 3))
    yield "gated-attention-prefill-split", partial(full, (9, 3), (254, 3), capacity=263)
    uneven = partial(full, (45, 9), capacity=345, heads=(3, 1))  # A block of rows and a few more.
    yield "gated-attention-prefill-uneven-group", partial(uneven, (300, 0))
    yield "gated-attention-past-the-end", partial(full, (9, -1), (64, 1 << 30), tokens=5)
    # The scan takes wider blocks as the sequences' heads outnumber the multiprocessors.
    for batch in (9, 17):
        yield f"delta-prefill-{batch}", partial(delta_case, (2,) * batch, heads=(1, 4))
    for group in (1, 3, 5):  # Two blocks a head, and a block that takes its heads in turn.
        yield f"delta-decode-{group}", partial(delta_case, (1, 1), heads=(2, 2 * group))
    for tokens, group in (1, 2), (3, 5), (8, 2), (4, 3), (9, 2):  # The last is a prefill.
        case = partial(drafts_case, (tokens, 1), (7, 1), heads=(2, 2 * group))
        yield f"delta-drafts-{tokens}-{group}", case
    for tokens in 1, 2:  # So many heads that each has one block of its cluster.
        case = partial(drafts_case, (tokens,) * 17, (1,) * 17, heads=(1, 4))
        yield f"delta-drafts-{tokens}-many", case
    paired = partial(drafts_case, (2, 0, 1) * 30, (1,) * 90, heads=(1, 3))
    yield "delta-drafts-paired", paired  # Two blocks share three heads.
    yield "delta-many-chunks", partial(delta_case, (259,), heads=(1, 1))
    yield "delta-bad-lengths", partial(delta_case, (9, -1), tokens=5, heads=(1, 2))
    yield "sample-out-of-range", partial(sample_case, 9, 2, 2051, has_mask=1, edit=out_of_range)
    yield "draft-out-of-range", partial(draft_case, 9, drafts=7, edit=out_of_range)


def _video():
    for channels in 8, 64, 96, 128, 160, 200:  # Each width of tile, and a last one half empty.
        ring = {"time_taps": 3, "frames": 1, "seen": 1, **BLOCK_END}
        yield f"video-conv-{channels}", partial(conv_case, (3, 9, 17, 40), channels, **ring)
    yield (
        "video-conv-wide-tiles",
        partial(conv_case, (1, 9, 17, 8), 128 * 31, taps=1, resample="double_rate"),
    )
    yield "video-conv-smaller", partial(conv_case, (1, 9, 35, 8), 192, resample="half_size")
    for residual, source in ("repeated", (1, 3, 5, 32)), ("averaged", (3, 12, 20, 8)):
        options = {"source": source, "residual": residual, "time_factor": 2}
        yield f"video-{residual}", partial(activation_case, **options)


AWKWARD = {**EXAMPLES, **dict(_video()), **dict(_linear()), **dict(_attention()), **dict(_qwen())}
del AWKWARD["self-attention"]  # It reaches nothing more, and takes racecheck long.


def _describe(tensor):
    """With the bytes from its first element to its last, gaps included."""
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    span = tensor.as_strided((last + 1,), (1,)).clone()
    description = {
        "dtype": str(tensor.dtype).removeprefix("torch."),
        "shape": tuple(tensor.shape),
        "strides": tensor.stride(),
        "misalignment": tensor.data_ptr() % abi.ALIGNMENT,
        "size": span.nbytes,
    }
    return description, span.view(torch.uint8).numpy().tobytes()


def write(folder, name, op, inputs):
    """Stores a case for `replay`, which does without torch. Gives the path of its description."""
    path = folder / (re.sub(r"\W", "-", name) + ".json")
    descriptions, contents = zip(*map(_describe, inputs), strict=True)
    case = {"op": type(op).__name__, "attributes": dataclasses.asdict(op), "inputs": descriptions}
    path.write_text(json.dumps(case))
    path.with_suffix(".bin").write_bytes(b"".join(contents))
    return path
