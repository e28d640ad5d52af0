"""One layer's tensors as each quantiser stores them, made by its own library where there is one."""

import functools
import json

import torch
from safetensors.torch import load_file, save_file

from export.checkpoints.repository import open_file
from export.checkpoints.stored_weights import StoredWeights
from export.checkpoints.tensor_files import TensorFiles
from tests.export.editing import WEIGHTS
from tests.support import exports
from thor_trt.models.wan_names import to_original

INPUT_BOUND = 42.0
MODELOPT_HEADER = {"quantization_config": json.dumps({"quant_method": "modelopt"})}


def modelopt(weight):
    from modelopt.torch.quantization.qtensor import NVFP4QTensor

    packed, scales, global_scale = NVFP4QTensor.quantize(weight, 16)
    return {
        "weight": packed._quantized_data,
        "weight_scale": scales,
        "weight_scale_2": global_scale,
        "input_scale": torch.tensor(INPUT_BOUND / 2688),
    }


def modelopt_swizzled(weight):
    from modelopt.torch.export.diffusers_utils import swizzle_nvfp4_scales

    tensors = swizzle_nvfp4_scales({f"x.{name}": x for name, x in modelopt(weight).items()})
    return {key.removeprefix("x."): tensor for key, tensor in tensors.items()}


def comfyui(weight, **options):
    from comfy_kitchen.backends import eager

    global_scale = weight.abs().max().float() / 2688
    codes, scales = eager.quantize_nvfp4(weight, global_scale, **options)
    return {
        "weight": codes,
        "weight_scale": scales,
        "weight_scale_2": global_scale,
        "input_scale": torch.tensor(INPUT_BOUND / 2688),
        "comfy_quant": torch.tensor(list(b'{"format": "nvfp4"}'), dtype=torch.uint8),
    }


def lightx2v(weight):
    """Its own writer needs a Blackwell GPU. comfy-kitchen can write the same bytes."""
    tensors = comfyui(weight, hi_first=False)
    return {
        "weight": tensors["weight"],
        "weight_scale": tensors["weight_scale"],
        "weight_global_scale": 1 / tensors["weight_scale_2"],
        "input_absmax": torch.tensor(INPUT_BOUND),
    }


def lightx2v_alpha(weight):
    tensors = lightx2v(weight)
    activations, weights = 2688 / tensors.pop("input_absmax"), tensors.pop("weight_global_scale")
    return tensors | {"input_global_scale": activations, "alpha": 1 / (activations * weights)}


def compressed_tensors(weight):
    from compressed_tensors.compressors.nvfp4.base import NVFP4PackedCompressor
    from compressed_tensors.quantization import preset_name_to_scheme
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    scheme, weight = preset_name_to_scheme("NVFP4", ["Linear"]), weight.float()
    global_scale = generate_gparam(weight.min(), weight.max())
    low, high = weight.unflatten(1, (-1, 16)).aminmax(dim=2)
    scales, _ = calculate_qparams(low, high, scheme.weights, global_scale)
    tensors = {"weight": weight, "weight_scale": scales, "weight_global_scale": global_scale}
    tensors["input_global_scale"] = torch.tensor([2688 / INPUT_BOUND])
    return NVFP4PackedCompressor.compress(tensors, scheme)


def _compressed_fp8(weight, preset, largest):
    from compressed_tensors.compressors import FloatQuantizationCompressor
    from compressed_tensors.quantization import preset_name_to_scheme

    tensors = {"weight": weight.float(), "weight_scale": largest.float() / 448}
    return FloatQuantizationCompressor.compress(tensors, preset_name_to_scheme(preset, ["Linear"]))


def fp8_per_channel(weight):
    return _compressed_fp8(weight, "FP8_DYNAMIC", weight.abs().amax(1, keepdim=True))


def fp8_blocks(weight):
    largest = torch.nn.functional.max_pool2d(weight.float().abs()[None], 128, ceil_mode=True)[0]
    return _compressed_fp8(weight, "FP8_BLOCK", largest)


def fp8_blocks_as_qwen(weight):
    tensors = fp8_blocks(weight)
    return {"weight": tensors["weight"], "weight_scale_inv": tensors["weight_scale"]}


def fp8_comfyui(weight, dtype=torch.float8_e4m3fn):
    from comfy_kitchen.backends import eager

    scale = weight.abs().max().float() / torch.finfo(dtype).max
    codes = eager.quantize_per_tensor_fp8(weight.float(), scale, dtype)
    return {"weight": codes, "scale_weight": scale, "scale_input": torch.ones(())}


def fp8_e5m2(weight):
    return fp8_comfyui(weight, torch.float8_e5m2)


def fp8_unscaled(weight):
    return {"weight": weight.to(torch.float8_e4m3fn)}


def save(path, tensors, metadata=None):
    path.parent.mkdir(parents=True, exist_ok=True)
    save_file({key: x.contiguous().clone() for key, x in tensors.items()}, path, metadata)
    return str(path)


def one_layer(folder, tensors, metadata=None):
    """The weights of a file that holds just the layer "x"."""
    return layers(folder, {f"x.{name}": x for name, x in tensors.items()}, metadata)


def layers(folder, tensors, metadata=None):
    repository, name = open_file(save(folder / "x.safetensors", tensors, metadata))
    return StoredWeights(TensorFiles(repository, [name]))


@functools.cache
def plain(variant="ti2v", part="transformer"):
    return load_file(exports.checkpoint(variant) / WEIGHTS.replace("transformer", part))


def single_file(path, writer=None, tensors=None, prefix="", metadata=None):
    """A transformer under the original names, with the blocks' matrices through `writer`."""
    stored = {}
    for key, tensor in (plain() if tensors is None else tensors).items():
        name = prefix + to_original(key)
        if writer and key.startswith("blocks.") and tensor.ndim == 2:
            stored |= {name.removesuffix("weight") + n: x for n, x in writer(tensor).items()}
        else:
            stored[name] = tensor
    return save(path, stored, metadata)
