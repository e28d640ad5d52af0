"""Writes packed_samples.safetensors: one small layer from each packer, and what that decodes it to.

The packers are too heavy for every test run. To write the file again, install auto-round and
bitsandbytes, and run `python -m tests.export.packed_samples`.
"""

import functools
from pathlib import Path

import torch
from safetensors.torch import save_file

PATH = Path(__file__).with_suffix(".safetensors")
ROWS, COLUMNS, GROUP = 32, 96, 32


def _linear():
    layer = torch.nn.Linear(COLUMNS, ROWS, bias=False).requires_grad_(False)
    layer.weight *= torch.randn(COLUMNS).exp()
    return layer


def _grid(layer, bits):
    low, high = layer.weight.unflatten(1, (-1, GROUP)).aminmax(dim=2)
    scales = (high - low) / (2**bits - 1)
    return scales, (-low / scales).round().clamp(1, 2**bits - 1)


def _gptq(bits, lowers_zeros, shuffles=False):
    from auto_round_extension.torch import qlinear_torch, qlinear_torch_zp

    kind = (qlinear_torch_zp if lowers_zeros else qlinear_torch).QuantLinear
    layer, packed = _linear(), kind(bits, GROUP, COLUMNS, ROWS, False, g_idx=shuffles)
    packed.device = "cpu"
    packed.pack(layer, *_grid(layer, bits), None, "cpu")
    if shuffles:
        packed.g_idx = packed.g_idx[torch.randperm(COLUMNS)]
    return packed.state_dict(), packed(torch.eye(COLUMNS).half()).T


def _awq():
    from auto_round.export.export_to_awq.utils import WQLinear_GEMM, dequantize_gemm

    layer = _linear()
    scales, zeros = (x.T.contiguous() for x in _grid(layer, 4))
    x = WQLinear_GEMM.from_linear(layer, 4, GROUP, scales=scales, zeros=zeros, device="cpu")
    return x.state_dict(), dequantize_gemm(x.qweight, x.qzeros, x.scales, 4, GROUP).T


def _four_bits(**options):
    import bitsandbytes

    layer = bitsandbytes.nn.Linear4bit(COLUMNS, ROWS, False, **options)
    layer.load_state_dict(_linear().state_dict())
    weight = layer.to("cpu").weight
    return layer.state_dict(), bitsandbytes.functional.dequantize_4bit(weight, weight.quant_state)


def _eight_bits():
    import bitsandbytes

    layer = bitsandbytes.nn.Linear8bitLt(COLUMNS, ROWS, False, has_fp16_weights=False)
    layer.load_state_dict(_linear().state_dict())
    tensors = layer.to("cpu").state_dict()
    return tensors, bitsandbytes.functional.int8_vectorwise_dequant(layer.weight, tensors["SCB"])


WRITERS = {
    **{f"gptq{bits}": functools.partial(_gptq, bits, True) for bits in (2, 3, 4, 8)},
    "gptq_shuffled": functools.partial(_gptq, 4, True, True),
    "gptq_v2": functools.partial(_gptq, 4, False),
    "awq": _awq,
    "nf4": functools.partial(_four_bits, quant_type="nf4", compress_statistics=True),
    "fp4": functools.partial(_four_bits, compress_statistics=False, quant_storage=torch.bfloat16),
    "int8": _eight_bits,
}

if __name__ == "__main__":
    torch.manual_seed(0)
    stored = {}
    for name, write in WRITERS.items():
        tensors, decoded = write()
        stored |= {f"{name}.{key}": x.data.contiguous() for key, x in tensors.items()}
        stored[name] = decoded.half().contiguous()
    save_file(stored, PATH)
