"""Exports the smallest models that the kernels take, with what they compute."""

import dataclasses
import json
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np
from safetensors.torch import save_file

from export.__main__ import main
from export.qwen import miniature as qwen
from export.qwen.config import Layer
from export.qwen.shapes import tensor_shapes
from export.wan.source import miniature as wan
from tests.release import outputs

WAN_SIZES = {"num_attention_heads": 1, "ffn_dim": 64, "num_layers": 1}
WAN_SIZES |= {"text_dim": 64, "freq_dim": 16}
QWEN = dataclasses.replace(
    qwen.CONFIG,
    layers=(Layer(has_attention=False, has_experts=True), Layer(True, False)),
    vocabulary=264,
    width=64,
    heads=1,
    key_heads=1,
    delta_key_heads=1,
    mlp_width=64,
    experts=4,
    chosen_experts=2,
    expert_width=64,
    shared_width=64,
)
# The checkpoint and the export's options. Between them, their graphs have every op.
EXPORTS = {
    "wan": ("t2v", "wan22", "--precision", "nvfp4", "--sparsity", "0.5"),
    "wan-fp8": ("t2v/transformer", "wan22", "--precision", "fp8", "--sparsity", "0.5"),
    "wan-mxfp8": ("t2v/transformer", "wan22", "--precision", "nvfp4", "--attention", "mxfp8"),
    "wan-vsa": ("fastwan/transformer", "wan22", "--attention", "vsa", "--sparsity", "0.5"),
    "wan-i2v": ("i2v", "wan22", "--precision", "nvfp4"),
    "qwen": ("qwen", "qwen3-next", "--precision", "nvfp4"),
}


def write_qwen_checkpoint(folder):
    folder.mkdir()
    weights = qwen.RandomWeights(tensor_shapes(QWEN))
    save_file({x: weights.tensor(x) for x in weights.shapes}, folder / "model.safetensors")
    configs = {"config.json": QWEN.to_transformers(), "generation_config.json": qwen.GENERATION}
    files = qwen.text_files() | {name: json.dumps(x).encode() for name, x in configs.items()}
    for name, content in files.items():
        (folder / name).write_bytes(content)


def _write_checkpoints(folder):
    with (
        mock.patch.dict(wan._VAE_SIZES, base_dim=4),
        mock.patch.dict(wan._TEXT_SIZES, d_ff=64, num_layers=1, num_heads=1),
    ):
        for variant in ("t2v", "i2v", "fastwan"):
            wan.write(folder / variant, variant, **WAN_SIZES)
    write_qwen_checkpoint(folder / "qwen")


def write(folder):
    with tempfile.TemporaryDirectory() as checkpoints:
        _write_checkpoints(Path(checkpoints))
        for name, (model, *options) in EXPORTS.items():
            paths = ["--model", f"{checkpoints}/{model}", "--out", str(folder / name)]
            if status := main([*options, *paths, "--no-build"]):
                raise SystemExit(status)
            np.savez(folder / f"{name}.npz", **outputs.compute(folder / name, "reference"))
