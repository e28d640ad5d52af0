"""What all decoded matrices share, and the one that folds in a scaling of its inputs."""

from __future__ import annotations

from abc import abstractmethod

from torch import Tensor

from export.checkpoints.stored_tensor import DAMAGED, ScaledMatrix, StoredTensor
from export.checkpoints.tensor_files import TensorFiles
from thor_trt.contracts import Shape

INPUT_FACTORS = "pre_quant_scale"


class DecodedMatrix(ScaledMatrix):
    """It has no codes that could carry over, so its storage counts as BF16."""

    kind: str  # For notices.

    def adopt(self, shape: Shape) -> None:
        """Where the header cannot tell its shape, it takes the config's. Decoding checks that."""

    def check_type(self) -> None:
        """Decoding checks its tensors."""

    def values(self, rows: slice = slice(None)) -> Tensor:
        try:
            values = self._decode(rows)
            if values.shape != (len(range(self.shape[0])[rows]), self.shape[1]):
                raise ValueError(f"they decode to {list(values.shape)}")
        except (RuntimeError, ValueError, LookupError) as error:
            raise self._error(
                f"and its scales are not a matrix {list(self.shape)} in {self.kind} ({error}). "
                "Use the config that came with these weights, or the BF16 checkpoint."
            ) from None
        if not values.isfinite().all():
            raise self._error(f"holds NaN or infinity. {DAMAGED}")
        return values

    def input_bound(self) -> None:
        """Any calibration was for a format that its activations will not have."""

    @abstractmethod
    def _decode(self, rows: slice) -> Tensor:
        """In FP32."""

    def _part(self, name: str, rows: slice = slice(None)) -> Tensor:
        return self._files.read(self.parts[name], rows)


class SmoothedMatrix(DecodedMatrix):
    """AWQ, SmoothQuant and SVDQuant scale a layer's inputs by channel. We scale its columns."""

    def __init__(self, files: TensorFiles, inner: StoredTensor) -> None:
        super().__init__(files, inner.key, (INPUT_FACTORS, "svdquant_lora_a", "svdquant_lora_b"))
        self._inner, self.shape = inner, inner.shape
        self.parts |= inner.parts
        self.kind = "a format that scales the activations by channel"

    def adopt(self, shape: Shape) -> None:
        if isinstance(self._inner, DecodedMatrix):
            self._inner.adopt(shape)
        self.shape = self._inner.shape

    def check_type(self) -> None:
        self._inner.check_type()

    def _decode(self, rows: slice) -> Tensor:
        values = self._inner.values(rows).float()
        if "svdquant_lora_a" in self.parts:
            up, down = self._part("svdquant_lora_b", rows), self._part("svdquant_lora_a")
            values = values + up.float() @ down.float()
        return values * self._part(INPUT_FACTORS).view(self.shape[1])
