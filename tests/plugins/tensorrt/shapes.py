"""A few nodes of every op, and input shapes for them."""

import math

from tests.plugins.ops.cases import named
from tests.plugins.ops.examples import EXAMPLES
from thor_trt import contracts
from thor_trt.contracts import HEAD_WIDTH, FusedLinear, Nvfp4SplitNFfn, SparseAttention
from thor_trt.contracts.video import VideoOp
from thor_trt.contracts.vsa import TILE_SLOTS, count_tiles

WIDTH, HIDDEN = 2 * HEAD_WIDTH, 192

NODES = {
    "linear-bf16": FusedLinear(has_bias=0),
    "linear-fp8": FusedLinear("fp8", norm="affine", epilogue="gelu", epsilon=3e-5),
    "linear-nvfp4": FusedLinear("nvfp4", norm="modulated", epilogue="gated_residual", shards=2),
    "ffn": Nvfp4SplitNFfn(),
    "self-attention": SparseAttention(2, key_offset=WIDTH, value_offset=2 * WIDTH, output_blocks=1),
    "cross-attention": SparseAttention(2, "cross", "bf16", value_offset=WIDTH),
    "projected-self": contracts.ProjectedAttention(2),
    "projected-cross": contracts.ProjectedAttention(2, "cross"),
    "qk-norm-rope": contracts.QkNormRope(2, key_offset=WIDTH),
    "mxfp8-pack": contracts.Mxfp8Pack(2, key_offset=WIDTH, value_offset=2 * WIDTH),
    "mxfp8-attention": contracts.Mxfp8Attention(2),
    "vsa-tile": contracts.Vsa64Tile(2, has_gate=1, key_offset=WIDTH, value_offset=2 * WIDTH),
    "vsa-attention": contracts.VsaAttention(2, has_gate=1, output_blocks=1),
    "sample-tokens": contracts.SampleTokens(has_mask=1),
    "draft-tokens": contracts.DraftTokens(3),
    "video-conv": contracts.VideoConv(40, 3, 3, "double_size", 2, "ring", "norm_silu", 1, 1),
    "video-activation": contracts.VideoActivation("plain", activation="norm"),
}


def _sequence_cases():
    """Every other op takes [B, T, C]. Its first example serves, with other numbers of tokens."""
    found, covered = {}, {type(op) for op in NODES.values()}
    for name, make in EXAMPLES.items():
        op, inputs = make()
        if type(op) not in covered:
            covered.add(type(op))
            found[name] = op, inputs
    return found


_SEQUENCE_CASES = _sequence_cases()
NODES |= {name: op for name, (op, _) in _SEQUENCE_CASES.items()}


def _video_shapes(op, grid):
    x = (*grid, WIDTH)
    shapes = {"x": x, "residual": x, "gain": (WIDTH,), "x_position": (1,), "position": (1,)}
    if isinstance(op, contracts.VideoConv):
        sums = op.sums_shape(x)
        shapes |= {"x": (4, *x[1:]), "residual": sums, "cache": sums, "gain": (op.channels,)}
        shapes |= {"weight": op.weight_shape(WIDTH), "bias": (op.phases, op.channels)}
    return {name: shapes[name] for name in op.inputs()}


def input_shapes(op, grid):
    """For activations on a (frames, height, width) grid, with one timestep for each frame."""
    if inputs := dict(_SEQUENCE_CASES.values()).get(op):
        return {
            name: (len(x), math.prod(grid), x.shape[-1])
            if x.shape[:-1] == inputs[0].shape[:-1]
            else (*x.shape,)
            for name, x in named(op, inputs).items()
        }
    if "history" in op.inputs():  # The grid's tokens are the batch.
        rest = {"logits": (2, 64), "masks": (2, 2), "settings": (7,)}
        rest |= dict.fromkeys(("input_ids", "uniforms", "stops"), (2,))
        return {x: (math.prod(grid), *rest.get(x, ())) for x in op.inputs()} | {"history": (3, 8)}
    if isinstance(op, VideoOp):
        return _video_shapes(op, grid)
    takes_qkv = getattr(op, "mode", "self" if hasattr(op, "key_offset") else "") == "self"
    shapes = {
        "x": (1, *grid, 3 * WIDTH if takes_qkv else WIDTH),
        "residual": (1, *grid, WIDTH),
        "norm_weight": (WIDTH,),
        "norm_bias": (WIDTH,),
        "modulation_table": (1, 6, WIDTH),
        "modulation": (1, max(grid[0], 1), 6, WIDTH),
        "hidden_bound": (2,),
        "query_bound": (2,),
        "context": (1, 9, 2 * WIDTH),
        "query_gain": (WIDTH,),
        "key_gain": (WIDTH,),
        "kept_blocks": (1,),
        "like": (1, *grid, WIDTH),
    }
    if isinstance(op, contracts.Mxfp8Attention):
        pack = contracts.Mxfp8Pack(op.heads)
        shapes |= zip(pack.outputs(), pack.output_shapes(shapes), strict=True)
    elif isinstance(op, contracts.VsaAttention):
        tiled = (1, op.heads, count_tiles(grid) * TILE_SLOTS, HEAD_WIDTH)
        shapes |= dict.fromkeys(("query", "key", "value", "gate"), tiled)
    packing = 2 if getattr(op, "weight_format", "nvfp4") == "nvfp4" else 1
    for prefix, rows, columns in (
        ("", WIDTH, WIDTH),
        ("query_", WIDTH, WIDTH),
        ("out_", WIDTH, WIDTH),
        ("up_", HIDDEN, WIDTH),
        ("down_", WIDTH, HIDDEN),
    ):
        shapes[f"{prefix}weight"] = (rows, columns // packing)
        shapes[f"{prefix}block_scales"] = (-(-rows // 128) * 128, columns // 16)
        shapes[f"{prefix}global_scales"] = (1,)
        shapes[f"{prefix}bias"] = (rows,)
    return {name: shapes[name] for name in op.inputs()}


def profile(op, smallest=(1, 1, 1), optimum=(2, 5, 7), largest=(3, 9, 11)):
    return [input_shapes(op, grid) for grid in (smallest, optimum, largest)]
