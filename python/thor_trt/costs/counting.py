"""What is counted, and for which GPU."""

from __future__ import annotations

import math
import operator
from collections.abc import Mapping
from dataclasses import astuple, dataclass

from thor_trt.contracts import Op, Shape

BF16, FP32 = 2, 4  # Bytes.
_BYTES = {"bfloat16": BF16, "float32": FP32, "int8": 1, "int32": 4}


@dataclass(frozen=True)
class Cost:
    flops: int = 0  # Of matrix products alone.
    activation_bytes: int = 0  # Read and written, workspace included.
    weight_bytes: int = 0
    state_bytes: int = 0  # Caches and recurrent states.

    @property
    def bytes(self) -> int:
        return self.activation_bytes + self.weight_bytes + self.state_bytes

    def __add__(self, other: Cost) -> Cost:
        return Cost(*map(operator.add, astuple(self), astuple(other)))


@dataclass(frozen=True)
class Gpu:
    shard_bytes: int  # Of L2, for one shard of a GEMM's weights.
    multiprocessors: int
    has_fp4: bool  # Without it NVFP4 matrices are widened, and experts take BF16 activations.


THOR = Gpu(shard_bytes=(32 << 20) // 2, multiprocessors=20, has_fp4=True)


def hopper(l2_bytes: int, multiprocessors: int) -> Gpu:
    return Gpu(l2_bytes // 3, multiprocessors, has_fp4=False)


class Call:
    """One node at one size. `kept_blocks` is the value of that input, if the op has it."""

    def __init__(
        self, op: Op, inputs: Mapping[str, Shape], gpu: Gpu = THOR, kept_blocks: int = 0
    ) -> None:
        self.op, self.gpu, self.kept_blocks = op, gpu, kept_blocks
        self.shapes = {**inputs, **dict(zip(op.outputs(), op.output_shapes(inputs), strict=True))}
        self._types = op.inputs() | op.outputs()

    def bytes(self, *ports: str) -> int:
        """A port that the attributes leave out has none."""
        present = (port for port in ports if port in self._types)
        return sum(math.prod(self.shapes[port]) * _BYTES[self._types[port]] for port in present)

    def bytes_of_inputs_but(self, *ports: str) -> int:
        return self.bytes(*(port for port in self.op.inputs() if port not in ports))

    def rows(self, port: str = "x") -> int:
        return math.prod(self.shapes[port][:-1])


def ceil_div(size: int, step: int) -> int:
    return -(-size // step)


def round_up(size: int, step: int) -> int:
    return ceil_div(size, step) * step
