"""Refuses before the export what the plugins would refuse while the engine is built."""

from __future__ import annotations

from export.wan.source.config import Config
from thor_trt.contracts import FusedLinear, Limit, SparseAttention
from thor_trt.errors import Error

_PATCH_CELLS = 4  # A token holds 1x2x2 cells of each latent channel.


def check_kernel_limits(config: Config, precision: str, where: str) -> None:
    linear = FusedLinear("fp8").limits()
    inputs, outputs = (
        Limit(linear[size].most // _PATCH_CELLS, linear[size].step // _PATCH_CELLS) for size in "KN"
    )
    heads = SparseAttention().limits()["heads"]
    _check(
        f"{where} has {config['num_attention_heads']} heads", config["num_attention_heads"], heads
    )
    hidden = FusedLinear("nvfp4" if precision == "nvfp4" else "fp8").limits()["K"]
    _check(f"{where} has ffn_dim {config['ffn_dim']} in {precision}", config["ffn_dim"], hidden)
    for key, limit in {
        "text_dim": linear["K"],
        "in_channels": inputs,
        "out_channels": outputs,
    }.items():
        _check(f"{where} has {key} {config[key]}", config[key], limit)


def check_text_kernel_limits(config: Config) -> None:
    widths = {key: config[key] for key in ("d_model", "d_ff")}
    widths["num_heads * d_kv"] = config["num_heads"] * config["d_kv"]
    for name, width in widths.items():
        _check(f"the text encoder has {name} {width}", width, FusedLinear().limits()["K"])


def _check(finding: str, size: int, limit: Limit) -> None:
    if not limit.takes(size):
        raise Error(f"{finding}; the kernels take {limit}. Export it with --no-plugins.")
