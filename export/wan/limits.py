"""Refuses before the export what the plugins would refuse while the engine is built."""

from __future__ import annotations

from export.wan.source.config import Config
from thor_trt.errors import Error

_MAX_HEADS = 64
_MAX_COLUMNS = 24576


def check_kernel_limits(config: Config, precision: str, where: str) -> None:
    fix = "Export it with --no-plugins."
    if config["num_attention_heads"] > _MAX_HEADS:
        raise Error(
            f"{where} has {config['num_attention_heads']} heads; the kernels take at most "
            f"{_MAX_HEADS}. {fix}"
        )
    multiples = {"ffn_dim": 64 if precision == "nvfp4" else 16, "text_dim": 16}
    for key, multiple in multiples.items():
        if config[key] % multiple or config[key] > _MAX_COLUMNS:
            raise Error(
                f"{where} has {key} {config[key]}; with --precision {precision} the kernels take "
                f"a multiple of {multiple} up to {_MAX_COLUMNS}. {fix}"
            )
    for key, multiple in {"in_channels": 4, "out_channels": 2}.items():
        if config[key] % multiple:
            raise Error(
                f"{where} has {key} {config[key]}; the kernels take a multiple of {multiple}. {fix}"
            )


def check_text_kernel_limits(config: Config) -> None:
    widths = {key: config[key] for key in ("d_model", "d_ff")}
    for name, width in (
        widths | {"num_heads * d_kv": config["num_heads"] * config["d_kv"]}
    ).items():
        if width % 16:
            raise Error(
                f"the text encoder has {name} {width}; the kernels take a multiple of 16. "
                "Export it with --no-plugins."
            )
