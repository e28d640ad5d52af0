"""One model's tensors, under the model's own names and decoded from any number format."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from export.checkpoints.comfy_marks import ComfyMarks
from export.checkpoints.decoded_matrices import (
    DecodedMatrix,
    decoded_matrix,
    refuse_changed_activations,
)
from export.checkpoints.fp8_matrix import Fp8Matrix
from export.checkpoints.nvfp4_conventions import CONVENTIONS, detect_convention
from export.checkpoints.nvfp4_matrix import Nvfp4Layout, Nvfp4Matrix
from export.checkpoints.repository import abridge
from export.checkpoints.stored_tensor import StoredTensor
from export.checkpoints.tensor_files import FP8_TYPES, TensorFiles
from export.checkpoints.weights import Weights
from thor_trt.contracts import Shape
from thor_trt.errors import Error

_MARKERS = ("scaled_fp8", "comfy_quant")  # ComfyUI's. They hold no weights.


def wrong_shape(files: TensorFiles, key: str, found: Shape, expected: Shape) -> Error:
    return Error(
        f"{files.file_of(key)}: {key} has shape {list(found)}, but the config implies "
        f"{list(expected)}. Use the config that came with these weights."
    )


class StoredWeights(Weights):
    """`rename` gives the model's name for a stored key, or None to skip it.

    `as_comfyui` also takes the formats that only ComfyUI loads, and lists them in `decoded`.
    """

    def __init__(
        self,
        files: TensorFiles,
        rename: Callable[[str], str | None] = str,
        as_comfyui: bool = False,
    ) -> None:
        self.files = files
        self.quantization_config: Mapping[str, Any] = {}  # From the config, if there is one.
        self.convention: str | None = None  # Of NVFP4. `open` detects it, unless it is set.
        self.why_convention = "--nvfp4-convention says so"
        self.decoded: list[DecodedMatrix] = []
        self._marks = ComfyMarks(files) if as_comfyui else None
        self._fp8: list[Fp8Matrix] = []
        self._nvfp4: list[Nvfp4Matrix] = []
        names = {key: rename(key) for key in files.entries if not key.endswith(_MARKERS)}
        self.skipped = [key for key, name in names.items() if name is None]
        stored = {key: self._describe(key) for key in sorted(names) if names[key]}
        scales = {key for tensor in stored.values() for key in tensor.parts.values()}
        self._tensors: dict[str, StoredTensor] = {}
        for key in sorted(stored.keys() - scales):
            name = str(names[key]).removesuffix("_packed")
            if (other := self._tensors.setdefault(name, stored[key])) is not stored[key]:
                raise Error(f"{files.where} has {name} as {other.key} and as {key}. Remove one.")
        super().__init__(self._tensors)

    def require(self, shapes: Mapping[str, Shape]) -> None:
        """The tensors must be exactly these."""
        for name in sorted(shapes.keys() & self.shapes.keys()):
            tensor = self._tensors[name]
            tensor.check_type()
            if tensor.shape != shapes[name]:
                raise wrong_shape(self.files, tensor.key, tensor.shape, shapes[name])
        if missing := sorted(shapes.keys() - self.shapes.keys()):
            raise Error(
                f"{self.files.where} lacks {abridge(missing)}. Use a checkpoint of the whole "
                "model, with the config that came with it."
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
        if 0 < len(bare := [x.key for x in self._fp8 if not x.scale_name]) < len(self._fp8):
            raise Error(
                f"{self.files.where} lacks the scale of {abridge(bare)}, though its other FP8 "
                "matrices have one. Use another conversion, or the BF16 checkpoint."
            )
        self.shapes = dict(shapes)  # In the model's order.

    def open(self) -> None:
        """Fetches the files, and settles how to read them."""
        self.files.fetch()
        if self.decoded:
            marks = ComfyMarks(self.files)  # Those in tensors may not have shown before.
            for matrix in self.decoded:
                refuse_changed_activations(self.files, matrix.key, marks)
        if not self._nvfp4:
            self.convention = None
        elif self.convention is None:
            found = detect_convention(self.files, self._nvfp4, self.quantization_config)
            self.convention, self.why_convention = found

    def _describe(self, key: str) -> StoredTensor:
        """By its type and its scales alone. Writers' lists of what they left out are unreliable."""
        entry = self.files.entries[key]
        if len(entry.shape) == 2 and key.endswith((".weight", ".weight_packed")):
            if self._marks and (matrix := decoded_matrix(self.files, key, self._marks)):
                self.decoded.append(matrix)
                return matrix
            if entry.dtype == "U8":
                self._nvfp4.append(Nvfp4Matrix(self.files, key, self._nvfp4_layout))
                return self._nvfp4[-1]
            if entry.dtype in FP8_TYPES:
                self._fp8.append(Fp8Matrix(self.files, key))
                return self._fp8[-1]
        return StoredTensor(self.files, key)

    def _nvfp4_layout(self) -> Nvfp4Layout:
        if self.convention is None:
            self.open()
        return CONVENTIONS[str(self.convention)]
