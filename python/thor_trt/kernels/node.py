"""The library's own checks of its tactics, through ctypes."""

from __future__ import annotations

import ctypes
import dataclasses
import json
import math
from collections.abc import Sequence
from ctypes import byref, c_char_p, c_double, c_float, c_int32, c_void_p
from typing import Any, Literal, cast

from thor_trt import contracts
from thor_trt.contracts import Shape
from thor_trt.kernels import abi

State = Literal["offered", "spare", "unchecked", "failed", "unavailable"]
_ITEM_BYTES = {"bfloat16": 2, "float32": 4, "int8": 1, "int32": 4}


@dataclasses.dataclass(frozen=True)
class Standing:
    """Whether a tactic is offered on this GPU. plugins/core/check/gate.h explains the states."""

    tactic: abi.Tactic
    state: State
    reason: str


@dataclasses.dataclass(frozen=True)
class HostTensor:
    dtype: str
    shape: Shape
    data: bytearray


def _zeros(dtype: str, shape: Shape) -> HostTensor:
    return HostTensor(dtype, shape, bytearray(math.prod(shape) * _ITEM_BYTES[dtype]))


def _pointers(tensors: Sequence[HostTensor]) -> ctypes.Array[c_void_p]:
    addresses = [ctypes.addressof(ctypes.c_char.from_buffer(tensor.data)) for tensor in tensors]
    return (c_void_p * len(tensors))(*addresses)


class CheckedNode(abi.Node):
    """A node with its sample inputs and its tactics' verdicts."""

    @property
    def name(self) -> str:
        return type(self.op).__name__

    def open_device(self) -> None:
        abi.check(self._dll, self._dll.thor_trt_internal_open_device())

    def _call(self, name: str, *arguments: Any) -> None:
        function = getattr(self._dll, f"thor_trt_internal_{name}")
        abi.check(self._dll, function(self._handle, *arguments))

    def _ask(self, name: str, *arguments: Any) -> str:
        text = c_char_p()
        self._call(name, *arguments, byref(text))
        return (text.value or b"").decode(errors="replace")

    def standings(self) -> list[Standing]:
        lines = [line.partition(" ") for line in self._ask("standings").split("\n")]
        return [
            Standing(tactic, cast(State, state), reason)
            for tactic, (state, _, reason) in zip(self.tactics, lines, strict=True)
        ]

    def verdict_place(self) -> tuple[str, str]:
        """The GPU, driver and build that verdicts are stored by, and their folder."""
        text = c_char_p()
        abi.check(self._dll, self._dll.thor_trt_internal_verdict_place(byref(text)))
        subject, _, folder = (text.value or b"").decode(errors="replace").partition("\n")
        return subject, folder

    def cases(self) -> list[contracts.Op]:
        """Ops of this node's kind that between them reach every kernel. The first is timed."""
        defaults = dataclasses.asdict(self.op)

        def parse(line: str) -> contracts.Op:
            pairs = (pair.split("=") for pair in line.split(";") if pair)
            values = {
                name: x if isinstance(defaults[name], str) else json.loads(x) for name, x in pairs
            }
            return contracts.make_op(self.name, values)

        return list(map(parse, self._ask("cases").split("\n")))

    def judge(self, tactic: abi.Tactic) -> tuple[bool, str]:
        """Whether it matches `portable`, and how. A bad tactic can ruin the calling process."""
        passed = c_int32()
        detail = self._ask("judge", tactic.number, byref(passed))
        return bool(passed), detail

    def store_verdict(self, tactic: abi.Tactic, passed: bool, detail: str) -> None:
        self._call("store", tactic.number, int(passed), detail.encode(errors="replace"))

    def milliseconds(self, tactic: abi.Tactic) -> float:
        result = c_float()
        self._call("time", tactic.number, byref(result))
        return result.value

    def sample_shapes(self, *, for_timing: bool = False) -> list[Shape]:
        return [tuple(shape) for shape in json.loads(self._ask("sample_shapes", int(for_timing)))]

    def sample(self) -> list[HostTensor]:
        inputs = list(map(_zeros, self.description["inputs"].values(), self.sample_shapes()))
        self._call("sample", _pointers(inputs))
        return inputs

    def run_sample(self, tactic: abi.Tactic) -> list[HostTensor]:
        views = [
            abi.view(0, dtype, shape, [math.prod(shape[i + 1 :]) for i in range(len(shape))])
            for dtype, shape in zip(
                self.description["inputs"].values(), self.sample_shapes(), strict=True
            )
        ]
        outputs = [_zeros(*output) for output in self.outputs(views)]
        self._call("run_sample", tactic.number, _pointers(outputs))
        return outputs

    def compare(
        self, tactic: abi.Tactic, actual: Sequence[HostTensor], portable: Sequence[HostTensor]
    ) -> float:
        """The relative error of two sets of outputs for the sample. Raises if they differ."""
        error = c_double()
        self._call("compare", tactic.number, _pointers(actual), _pointers(portable), byref(error))
        return error.value
