"""The NVFP4 activation quantiser on its own, and its definition."""

from ctypes import c_float, c_int64, c_void_p

import torch

from thor_trt import formats, library
from thor_trt.definitions.matmul import SMALLEST_BOUND, layer_norm
from thor_trt.kernels import abi

EPSILON = 1e-6


def prepare(x, modulation=None, in_hardware=False):
    """A launch, and the codes, block scales and row scales that it fills.

    `modulation` [2, 2, K] is a table and its addend, each a shift and a scale; None is no norm.
    """
    rows, columns = x.shape
    outputs = (
        x.new_empty((rows, columns // 2), dtype=torch.int8),
        x.new_full((-(-rows // 128) * 128, columns // 16), -1, dtype=torch.int8),
        x.new_empty((rows, 1), dtype=torch.float32),
    )
    dll = abi.load(library.find("kernels"))

    def launch():
        status = dll.thor_trt_internal_quantise_nvfp4(
            *(c_void_p(x.data_ptr()), c_int64(rows), columns),
            *(c_void_p(None if modulation is None else modulation.data_ptr()), c_float(EPSILON)),
            *(c_void_p(output.data_ptr()) for output in outputs),
            int(in_hardware),
            c_void_p(torch.cuda.current_stream().cuda_stream),
        )
        abi.check(dll, status)

    return launch, outputs


def define(x, modulation=None):
    x = x.float()
    if modulation is not None:
        shift, scale = modulation.sum(0)
        x = layer_norm(x, EPSILON) * (1 + scale) + shift
    bounds = x.abs().amax(-1, keepdim=True).clamp(min=SMALLEST_BOUND)
    row_scales = bounds * (1 / (formats.E4M3_MAX * formats.E2M1_MAX))
    return *formats.encode_nvfp4(x, 1 / row_scales), row_scales


def decode(codes, block_scales, row_scales):
    return formats.decode_nvfp4(codes, block_scales) * row_scales
