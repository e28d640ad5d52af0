"""GGUF files, written by the `gguf` package."""

import gguf
import numpy as np

Type = gguf.GGMLQuantizationType
# Where a block keeps its FP16 scales, in the formats that the package can only decode.
SCALES = {Type.Q4_K: slice(0, 4), Type.Q5_K: slice(0, 4), Type.Q6_K: slice(208, 210)}


def encoded(values, kind):
    if kind not in SCALES:
        return gguf.quantize(values, kind)
    weights, size = gguf.GGML_QUANT_SIZES[kind]
    blocks = np.random.default_rng(0).integers(0, 256, (values.size // weights, size), np.uint8)
    blocks[:, SCALES[kind]].view(np.float16)[:] = 1e-4
    return blocks.reshape(*values.shape[:-1], -1)


def write_gguf(path, architecture, tensors, kind_of, fields=()):
    """`kind_of` gives the type for a name and its values."""
    writer = gguf.GGUFWriter(path, architecture)
    for key, value in dict(fields).items():
        writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, tensor in tensors.items():
        values = tensor.detach().float().contiguous().numpy()
        kind = kind_of(name, values)
        writer.add_tensor(name, encoded(values, kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return str(path)
