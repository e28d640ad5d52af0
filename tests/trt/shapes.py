"""A few nodes of every op, and input shapes for them."""

from thor_trt.contracts import HEAD_WIDTH, FusedLinear, Nvfp4SplitNFfn, SparseAttention

WIDTH, HIDDEN = 2 * HEAD_WIDTH, 192

NODES = {
    "linear-bf16": FusedLinear(has_bias=0),
    "linear-fp8": FusedLinear("fp8", norm="affine", epilogue="gelu", epsilon=3e-5),
    "linear-nvfp4": FusedLinear("nvfp4", norm="modulated", epilogue="gated_residual", shards=2),
    "ffn": Nvfp4SplitNFfn(),
    "self-attention": SparseAttention(2, key_offset=WIDTH, value_offset=2 * WIDTH, output_blocks=1),
    "cross-attention": SparseAttention(2, "cross", "bf16", value_offset=WIDTH),
}


def input_shapes(op, grid):
    """For activations on a (frames, height, width) grid, with one timestep for each frame."""
    is_self_attention = getattr(op, "mode", None) == "self"
    shapes = {
        "x": (1, *grid, 3 * WIDTH if is_self_attention else WIDTH),
        "residual": (1, *grid, WIDTH),
        "norm_weight": (WIDTH,),
        "norm_bias": (WIDTH,),
        "modulation_table": (1, 6, WIDTH),
        "modulation": (1, max(grid[0], 1), 6, WIDTH),
        "hidden_bound": (2,),
        "context": (1, 9, 2 * WIDTH),
        "query_gain": (WIDTH,),
        "key_gain": (WIDTH,),
        "kept_blocks": (1,),
    }
    packing = 2 if getattr(op, "weight_format", "nvfp4") == "nvfp4" else 1
    for prefix, rows, columns in (
        ("", WIDTH, WIDTH),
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
