"""What the second rounding of FP8 in 128x128 blocks adds, on real weights: GPT-2's matrices.

Run `python -m benchmarks.export.qwen_fp8_blocks`. It downloads GPT-2 and needs no GPU.
"""

from __future__ import annotations

from collections import defaultdict
from statistics import mean
from types import SimpleNamespace

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, FineGrainedFP8Config
from transformers.integrations.finegrained_fp8 import Fp8Quantize

from export.checkpoints.fp8_blocks import FP8_BLOCK, rescale_rows
from export.rounding.quantise import dequantise, quantise_fp8

_MODEL = "openai-community/gpt2"


@torch.no_grad()
def main() -> None:
    writer = Fp8Quantize(SimpleNamespace(quantization_config=FineGrainedFP8Config()))
    errors = defaultdict(list)
    for weight in AutoModelForCausalLM.from_pretrained(_MODEL).transformer.h.parameters():
        if weight.ndim != 2:
            continue
        original = weight.T.bfloat16().contiguous()  # GPT-2 stores them as [in, out].
        codes, scales = writer.convert({"x.weight": original}).values()
        stored = codes.float() * torch.kron(scales, torch.ones(FP8_BLOCK, FP8_BLOCK))
        searched = rescale_rows(codes.view(torch.uint8), scales, slice(None))
        routes = {
            "the checkpoint": stored,
            "decoded to BF16": stored.bfloat16(),
            "FP8 with a searched scale for each row": dequantise(searched),
            "FP8 with one scale": dequantise(quantise_fp8(stored)),
            "FP8 from the BF16 original": dequantise(quantise_fp8(original)),
        }
        for route, matrix in routes.items():
            errors[route].append((_distance(matrix, stored), _distance(matrix, original)))
    for route, pairs in errors.items():
        added, total = map(mean, zip(*pairs, strict=True))
        print(f"{route}: {added:.4f} from the checkpoint, {total:.4f} from the original")


def _distance(matrix: Tensor, exact: Tensor) -> float:
    return float((matrix.double() - exact).norm() / exact.double().norm())


if __name__ == "__main__":
    main()
