"""One model's tensors, under the model's own names and decoded from any number format."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, Protocol, TypeGuard, runtime_checkable

from torch import Tensor

from export.checkpoints.fp8_matrix import Fp8Matrix
from export.checkpoints.nvfp4_conventions import CONVENTIONS, detect_convention
from export.checkpoints.nvfp4_matrix import Nvfp4Matrix
from export.checkpoints.stored_tensor import ScaledMatrix, Storage, StoredTensor
from export.checkpoints.tensor_files import FP8_TYPES, TensorFiles
from export.messages import abridge
from export.rounding.quantise import QuantisedMatrix
from thor_trt.contracts import Shape
from thor_trt.errors import Error

_MARKERS = ("scaled_fp8", "comfy_quant")  # ComfyUI's. They hold no weights.


class Weights(Protocol):
    @property
    def shapes(self) -> Mapping[str, Shape]: ...

    def tensor(self, key: str, rows: slice = ...) -> Tensor: ...


@runtime_checkable
class QuantisedWeights(Weights, Protocol):
    """Weights of which some may come quantised. `tensor` decodes those."""

    def storage(self, key: str) -> Storage: ...

    def quantised(self, key: str, rows: slice = ...) -> QuantisedMatrix:
        """For a key whose storage is `usable` or `in_blocks`."""

    def input_bound(self, key: str) -> float | None:
        """The calibrated maximum of the input of the layer with this weight."""


def has_codes(weights: Weights) -> TypeGuard[QuantisedWeights]:
    """Asked for each matrix, for which `isinstance` with a protocol is too slow."""
    return hasattr(weights, "quantised")


def storage_of(weights: Weights, key: str) -> Storage:
    return weights.storage(key) if has_codes(weights) else Storage()


def wrong_shape(files: TensorFiles, key: str, found: Shape, expected: Shape) -> Error:
    return Error(
        f"{files.file_of(key)}: {key} has shape {list(found)}, but the config implies "
        f"{list(expected)}. Use the config that came with these weights, or download them again."
    )


def _describe(files: TensorFiles, key: str) -> StoredTensor:
    """By its type and its scales alone. Writers' lists of what they left out are unreliable."""
    entry = files.entries[key]
    if len(entry.shape) == 2 and key.endswith((".weight", ".weight_packed")):
        if entry.dtype == "U8":
            return Nvfp4Matrix(files, key)
        if entry.dtype in FP8_TYPES:
            return Fp8Matrix(files, key)
    return StoredTensor(files, key)


class StoredWeights:
    """`rename` gives the model's name for a stored key, or None to skip it."""

    def __init__(self, files: TensorFiles, rename: Callable[[str], str | None] = str) -> None:
        self.files = files
        self.quantization_config: Mapping[str, Any] = {}  # From the config, if there is one.
        self.convention: str | None = None  # Of NVFP4. `open` detects it, unless it is set.
        self.why_convention = "--nvfp4-convention says so"
        names = {key: rename(key) for key in files.entries if not key.endswith(_MARKERS)}
        self.skipped = [key for key, name in names.items() if name is None]
        stored = {key: _describe(files, key) for key, name in names.items() if name}
        scales = {key for tensor in stored.values() for key in tensor.parts.values()}
        self._tensors: dict[str, StoredTensor] = {}
        for key in sorted(stored.keys() - scales):
            name = str(names[key]).removesuffix("_packed")
            if (other := self._tensors.setdefault(name, stored[key])) is not stored[key]:
                raise Error(f"{files.where} has {name} as {other.key} and as {key}. Remove one.")
        self.shapes = {name: tensor.shape for name, tensor in self._tensors.items()}

    def require(self, shapes: Mapping[str, Shape]) -> None:
        """The tensors must be exactly these."""
        for name in sorted(shapes.keys() & self.shapes.keys()):
            tensor = self._tensors[name]
            tensor.check_type()
            if tensor.shape != shapes[name]:
                raise wrong_shape(self.files, tensor.key, tensor.shape, shapes[name])
        if missing := sorted(shapes.keys() - self.shapes.keys()):
            raise Error(
                f"{self.files.where} lacks {abridge(missing)}. Download it again, with the config "
                "that came with these weights."
            )
        extra = sorted(self._tensors[name].key for name in self.shapes.keys() - shapes.keys())
        if smoothed := [key for key in extra if key.endswith("pre_quant_scale")]:
            raise Error(
                f"{self.files.where} holds {abridge(smoothed)}: AWQ, SmoothQuant or SVDQuant "
                "scales the activations by channel at run time, which the kernels do not. Use a "
                "checkpoint in plain NVFP4 or FP8, or the BF16 one."
            )
        if extra:
            raise Error(
                f"{self.files.where} holds {abridge(extra)}, which the model has no place for, and "
                "leaving them out would change the model. Use a supported model with the config "
                "that came with it, and give any LoRA as a file of its own."
            )
        fp8 = [tensor for tensor in self._tensors.values() if isinstance(tensor, Fp8Matrix)]
        if 0 < len(bare := [tensor.key for tensor in fp8 if not tensor.scale_name]) < len(fp8):
            raise Error(
                f"{self.files.where} lacks the scale of {abridge(bare)}, though its other FP8 "
                "matrices have one. Download it again."
            )
        self.shapes = dict(shapes)

    def download_bytes(self) -> int:
        return self.files.download_bytes()

    def open(self) -> None:
        """Fetches the files, and settles how to read them."""
        self.files.fetch()
        nvfp4 = [tensor for tensor in self._tensors.values() if isinstance(tensor, Nvfp4Matrix)]
        if not nvfp4:
            self.convention = None
        elif self.convention is None:
            found = detect_convention(self.files, nvfp4, self.quantization_config)
            self.convention, self.why_convention = found

    def tensor(self, key: str, rows: slice = slice(None)) -> Tensor:
        """BF16, FP16 and FP32 come as they are, and all else in FP32."""
        return self._ready(key).values(rows)

    def storage(self, key: str) -> Storage:
        return self._tensors[key].storage

    def quantised(self, key: str, rows: slice = slice(None)) -> QuantisedMatrix:
        matrix = self._ready(key)
        assert isinstance(matrix, ScaledMatrix)
        return matrix.quantised(rows)

    def input_bound(self, key: str) -> float | None:
        tensor = self._tensors[key]
        return tensor.input_bound() if isinstance(tensor, ScaledMatrix) else None

    def _ready(self, key: str) -> StoredTensor:
        tensor = self._tensors[key]
        if isinstance(tensor, Nvfp4Matrix):
            if self.convention is None:
                self.open()
            tensor.layout = CONVENTIONS[str(self.convention)]
        return tensor
