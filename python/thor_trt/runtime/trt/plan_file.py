"""Read an engine's file into TensorRT, and check its tensors against what the bundle says."""

from __future__ import annotations

import functools
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

from thor_trt.bundle.ports import Port
from thor_trt.errors import Error
from thor_trt.models.description import Profile
from thor_trt.runtime.trt import installation

_CHUNK_BYTES = 1 << 26  # The bindings copy each read, so a whole engine would be held twice.
_TYPES = {
    "BF16": "bfloat16",
    "BOOL": "bool",
    "FLOAT": "float32",
    "HALF": "float16",
    "INT8": "int8",
    "INT32": "int32",
    "INT64": "int64",
}


@functools.cache
def _runtime(trt: ModuleType) -> Any:
    """It must outlive its engines."""
    return trt.Runtime(installation.logger(trt))


def deserialise_new(trt: ModuleType, path: Path) -> Any:
    """An engine that this machine has only just built."""
    engine = deserialise(trt, path)
    if engine is None:
        raise Error("TensorRT cannot load the engine that it built; its messages are above.")
    return engine


def deserialise(trt: ModuleType, path: Path) -> Any:
    """The engine, or None if TensorRT refuses it."""
    base: Any = trt.IStreamReaderV2
    origins = {
        trt.SeekPosition.SET: os.SEEK_SET,
        trt.SeekPosition.CUR: os.SEEK_CUR,
        trt.SeekPosition.END: os.SEEK_END,
    }

    class Reader(base):
        def read(self, num_bytes: int, stream: int) -> bytes:
            return file.read(min(num_bytes, _CHUNK_BYTES))

        def seek(self, offset: int, where: Any) -> bool:
            file.seek(offset, origins[where])
            return True

    runtime = _runtime(trt)
    with path.open("rb") as file:
        return runtime.deserialize_cuda_engine(Reader())


def mismatch(
    trt: ModuleType,
    engine: Any,
    inputs: Mapping[str, Port],
    outputs: Mapping[str, Port],
    profiles: Sequence[Profile],
) -> str | None:
    """The first way in which the engine is not as expected."""
    names = {engine.get_tensor_name(index) for index in range(engine.num_io_tensors)}
    if odd := names ^ {*inputs, *outputs}:
        return f"{'has the unknown' if min(odd) in names else 'lacks the'} tensor {min(odd)!r}"
    for name, port in {**inputs, **outputs}.items():
        mode = trt.TensorIOMode.INPUT if name in inputs else trt.TensorIOMode.OUTPUT
        on_device = engine.get_tensor_location(name) == trt.TensorLocation.DEVICE
        if engine.get_tensor_mode(name) != mode or not on_device:
            return f"does not have {name!r} as an {mode.name.lower()} on the device"
        dtype, shape = engine.get_tensor_dtype(name).name, tuple(engine.get_tensor_shape(name))
        if _TYPES.get(dtype) != port.dtype.name or not _agree(shape, port.shape):
            return f"has {name!r} as {dtype} {list(shape)}, not {port.dtype} {list(port.shape)}"
    if engine.num_optimization_profiles != max(1, len(profiles)):
        return f"has {engine.num_optimization_profiles} profiles, not {len(profiles)}"
    for index, profile in enumerate(profiles):
        for name, largest in profile.largest.items():
            low, _, high = engine.get_tensor_profile_shape(name, index)
            if (tuple(low), tuple(high)) != (profile.smallest[name], largest):
                return f"takes other shapes of {name!r} than its record says"
    return None


def _agree(found: Sequence[int], declared: Sequence[int | str]) -> bool:
    """TensorRT may fix a size that is the same in every profile, or not work out an output's."""
    return len(found) == len(declared) and all(
        size in (-1, wanted) or isinstance(wanted, str)
        for size, wanted in zip(found, declared, strict=True)
    )
