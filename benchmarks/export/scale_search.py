"""What `--scale-search` gains on real weights: GPT-2's block matrices in NVFP4.

Run `python -m benchmarks.export.scale_search [--text FILE]`. It downloads GPT-2 and needs no GPU.
"""

from __future__ import annotations

import argparse
import sys
import time
from collections.abc import Callable
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
from torch import Tensor

from export.rounding.quantise import dequantise, quantise_nvfp4
from thor_trt.formats import NVFP4_BLOCK

_MODEL = "openai-community/gpt2"
_WINDOW = 512
_WINDOWS = 16


def _modelopt(matrix: Tensor) -> Tensor:
    from modelopt.torch.quantization.qtensor import NVFP4QTensor

    packed, scales, global_scale = NVFP4QTensor.quantize(matrix, NVFP4_BLOCK)
    return packed.dequantize(
        torch.float32, scale=scales, double_scale=global_scale, block_sizes={-1: NVFP4_BLOCK}
    )


_ROUNDINGS: dict[str, Callable[[Tensor], Tensor]] = {
    "unquantised": lambda matrix: matrix,
    "ModelOpt's default": _modelopt,
    "scale search": lambda matrix: dequantise(quantise_nvfp4(matrix, scale_search=True)),
}


@torch.no_grad()
def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--text", type=Path, help="default: Python's language reference")
    path = parser.parse_args().text
    from transformers import AutoModelForCausalLM, AutoTokenizer

    text = path.read_text() if path else " ".join(" ".join(topics.values()).split())
    tokens = torch.tensor(AutoTokenizer.from_pretrained(_MODEL)(text, verbose=False).input_ids)
    if len(tokens) < _WINDOW:
        parser.error(f"the text has {len(tokens)} tokens; give at least {_WINDOW}")
    windows = tokens.unfold(0, _WINDOW, max(_WINDOW, len(tokens) // _WINDOWS))[:_WINDOWS]
    model = AutoModelForCausalLM.from_pretrained(_MODEL)
    weights = [weight for weight in model.transformer.h.parameters() if weight.ndim == 2]
    originals = [weight.T.contiguous() for weight in weights]  # GPT-2 stores them as [in, out].
    for name, rounding in _ROUNDINGS.items():
        rounding(originals[0])  # Leaves imports out of the time.
        start = time.perf_counter()
        rounded = [rounding(matrix) for matrix in originals]
        seconds = time.perf_counter() - start
        errors = [(a - b).norm() / b.norm() for a, b in zip(rounded, originals, strict=True)]
        for weight, matrix in zip(weights, rounded, strict=True):
            weight.copy_(matrix.T)
        print(
            f"{name}: mean weight error {sum(errors) / len(errors):.4f}, perplexity "
            f"{_perplexity(model, windows):.2f} on {windows.numel()} tokens, {seconds:.1f} s",
            flush=True,
        )
    return 0


def _perplexity(model: Any, windows: Tensor) -> float:
    losses = [model(window, labels=window).loss for window in windows.split(1)]
    return float(torch.stack(losses).mean().exp())


if __name__ == "__main__":
    sys.exit(main())
