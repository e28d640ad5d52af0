"""Our weight quantisers against ModelOpt's, on the CPU, with one of A14B's FFN matrices."""

from __future__ import annotations

import importlib.util
import platform
import re
import statistics
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
from torch import Tensor

from benchmarks.common.row import Row
from benchmarks.runner.link import reported
from export.rounding.quantise import QuantisedMatrix, quantise_fp8, quantise_nvfp4
from thor_trt import Error
from thor_trt.formats import E4M3_MAX, NVFP4_BLOCK

_SHAPE = (13824, 5120)
_REPEATS = 3


@reported
def run() -> Iterator[Row]:
    if not importlib.util.find_spec("modelopt"):
        raise Error("weight_quantise compares with ModelOpt; run `pip install nvidia-modelopt`.")
    torch.set_num_threads(1)
    matrix = 0.02 * torch.randn(_SHAPE, generator=torch.Generator().manual_seed(0))
    yield _compare("weight_quantise", quantise_nvfp4, _modelopt_nvfp4, matrix.bfloat16())
    yield _compare("weight_quantise_from_fp32", quantise_nvfp4, _modelopt_nvfp4, matrix)
    yield _compare("weight_quantise_to_fp8", quantise_fp8, _modelopt_fp8, matrix.bfloat16())


def _modelopt_nvfp4(matrix: Tensor) -> QuantisedMatrix:
    from modelopt.torch.quantization.qtensor import NVFP4QTensor

    packed, block_scales, global_scale = NVFP4QTensor.quantize(matrix, NVFP4_BLOCK)
    codes = packed._quantized_data.view(torch.int8)
    return QuantisedMatrix(codes, global_scale.item(), block_scales.view(torch.int8))


def _modelopt_fp8(matrix: Tensor) -> QuantisedMatrix:
    from modelopt.torch.export.quant_utils import QUANTIZATION_FP8, to_quantized_weight
    from modelopt.torch.quantization.utils import reduce_amax

    scale = reduce_amax(matrix).float() / E4M3_MAX
    codes = to_quantized_weight(matrix, scale, QUANTIZATION_FP8)
    return QuantisedMatrix(codes.view(torch.int8), scale.item())


def _compare(
    name: str,
    ours: Callable[[Tensor], QuantisedMatrix],
    peer: Callable[[Tensor], QuantisedMatrix],
    matrix: Tensor,
) -> Row:
    differing = (_all_bytes(ours(matrix)) != _all_bytes(peer(matrix))).count_nonzero().item()
    if differing:
        raise AssertionError(f"{name}: {differing} bytes differ from ModelOpt's")
    # In turns, so that other load on the machine falls on both.
    turns = [[_time_ms(side, matrix) for side in (ours, peer)] for _ in range(_REPEATS)]
    ours_ms, peer_ms = map(statistics.median, zip(*turns, strict=True))
    card = f"one thread of {_processor()}"
    return Row(name, card, ours_ms, "ModelOpt", peer_ms, differing)


def _processor() -> str:
    named = re.search(r"^model name\s*: (.+)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    return named[1] if named else platform.machine()


def _all_bytes(matrix: QuantisedMatrix) -> Tensor:
    parts = (matrix.codes, matrix.block_scales, torch.tensor(matrix.global_scale))
    return torch.cat([part.reshape(-1).view(torch.int8) for part in parts if part is not None])


def _time_ms(quantiser: Callable[[Tensor], QuantisedMatrix], matrix: Tensor) -> float:
    """CPU time, which does not run on while the process waits for a core or is stopped."""
    start = time.process_time()
    quantiser(matrix)
    return 1000 * (time.process_time() - start)
