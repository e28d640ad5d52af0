"""The C ABI through ctypes. This module does not import torch."""

from __future__ import annotations

import ctypes
import dataclasses
import functools
import json
import weakref
from collections.abc import Sequence
from ctypes import POINTER, byref, c_char_p, c_int32, c_int64, c_void_p
from pathlib import Path

from thor_trt import library
from thor_trt.contracts import Op, Shape
from thor_trt.errors import Error

VERSION = library.ABI_VERSION
MAX_RANK = 8
ALIGNMENT = 16
DTYPES = ("bfloat16", "float32", "int8", "int32")


class View(ctypes.Structure):
    """A `thor_trt_tensor`."""

    _fields_ = (
        ("data", c_void_p),
        ("dtype", c_int32),
        ("rank", c_int32),
        ("dims", c_int64 * MAX_RANK),
        ("strides", c_int64 * MAX_RANK),
    )


def view(address: int, dtype: str, shape: Sequence[int], strides: Sequence[int]) -> View:
    if dtype not in DTYPES or len(shape) > MAX_RANK:
        raise Error(
            f"a plugin cannot take a {dtype} tensor with {len(shape)} axes; "
            f"use {', '.join(DTYPES)} with at most {MAX_RANK}."
        )
    return View(address, DTYPES.index(dtype), len(shape), tuple(shape), tuple(strides))


@dataclasses.dataclass(frozen=True)
class Tactic:
    number: int
    name: str
    arithmetic: str


@functools.cache
def load(path: Path) -> ctypes.CDLL:
    try:
        dll = ctypes.CDLL(str(path))
        version = dll.thor_trt_abi_version()
    except (OSError, AttributeError) as error:
        raise Error(f"cannot load {path}: {error}. Reinstall thor-trt.") from error
    if version != VERSION:
        raise Error(f"{path} has ABI {version}, but this package needs {VERSION}. Reinstall it.")
    views = (POINTER(View), c_int32)
    dll.thor_trt_last_error.restype = dll.thor_trt_node_describe.restype = c_char_p
    dll.thor_trt_node_launch.argtypes = (
        *(c_void_p, c_int32, *views, *views),
        *(c_void_p, c_int64, c_void_p),
    )
    return dll


def check(dll: ctypes.CDLL, status: int) -> None:
    if status:
        raise Error(dll.thor_trt_last_error().decode(errors="replace"))


def _array(views: Sequence[View]) -> tuple[ctypes.Array[View], int]:
    return (View * len(views))(*views), len(views)


class Node:
    """An op inside the kernel library."""

    def __init__(self, op: Op, path: Path | None = None) -> None:
        self._dll = dll = load(path or library.find("kernels"))
        self.op = op
        self._handle = c_void_p()
        name = type(op).__name__.encode()
        pairs = dataclasses.asdict(op).items()
        text = ";".join(f"{key}={int(x) if isinstance(x, bool) else x}" for key, x in pairs)
        check(dll, dll.thor_trt_node_create(name, text.encode(), byref(self._handle)))
        weakref.finalize(self, dll.thor_trt_node_destroy, self._handle)
        self.description = json.loads(dll.thor_trt_node_describe(self._handle))
        self.tactics = [Tactic(**tactic) for tactic in self.description["tactics"]]

    def best_tactic(self) -> Tactic:
        """For the current GPU."""
        number = c_int32()
        check(self._dll, self._dll.thor_trt_node_tactic(self._handle, byref(number)))
        return next(tactic for tactic in self.tactics if tactic.number == number.value)

    def outputs(self, inputs: Sequence[View]) -> list[tuple[str, Shape]]:
        """Checks the inputs, and gives each output's type and shape."""
        outputs, count = _array([View()] * len(self.description["outputs"]))
        status = self._dll.thor_trt_node_outputs(self._handle, *_array(inputs), outputs, count)
        check(self._dll, status)
        return [(DTYPES[output.dtype], tuple(output.dims[: output.rank])) for output in outputs]

    def workspace_bytes(self, tactic: Tactic | None, inputs: Sequence[View]) -> int:
        """With no tactic, enough for every one that is offered."""
        size, number = c_int64(), tactic.number if tactic else 0
        call = self._dll.thor_trt_node_workspace
        check(self._dll, call(self._handle, number, *_array(inputs), byref(size)))
        return size.value

    def fastest_tactic(
        self,
        inputs: Sequence[View],
        outputs: Sequence[View],
        workspace: int,
        workspace_bytes: int,
        stream: int,
    ) -> Tactic:
        """In the arithmetic of `best_tactic`. It may time tactics, but not in a graph capture."""
        number = c_int32()
        tensors = (*_array(inputs), *_array(outputs))
        memory = (c_void_p(workspace), c_int64(workspace_bytes), c_void_p(stream))
        status = self._dll.thor_trt_node_tune(self._handle, *tensors, *memory, byref(number))
        check(self._dll, status)
        return next(tactic for tactic in self.tactics if tactic.number == number.value)

    def launch(
        self,
        tactic: Tactic,
        inputs: Sequence[View],
        outputs: Sequence[View],
        workspace: int,
        workspace_bytes: int,
        stream: int,
    ) -> None:
        tensors = (*_array(inputs), *_array(outputs))
        status = self._dll.thor_trt_node_launch(
            self._handle, tactic.number, *tensors, workspace, workspace_bytes, stream
        )
        check(self._dll, status)
