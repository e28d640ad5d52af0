"""Writes jobs for the C++ host in tests/support/trt_host, and reads what it prints."""

import ctypes
import dataclasses
import functools
import json
import os
import struct
import subprocess
from pathlib import Path

import pytest

from tests.support import host_build

FLOAT32, INT32, CHAR, BYTES = 1, 5, 6, 8  # PluginFieldType
_REFUSED = 3


class Refused(Exception):
    """The plugin returned a failure. The text holds what it logged and which call failed."""


@dataclasses.dataclass(frozen=True)
class Field:
    name: str
    type: int
    length: int
    data: bytes

    @classmethod
    def of(cls, name, value):
        """As NVIDIA's ONNX parser delivers an attribute."""
        if isinstance(value, str):
            return cls(name, CHAR, len(value) + 1, value.encode() + b"\0")
        if isinstance(value, float):
            return cls(name, FLOAT32, 1, struct.pack("f", value))
        return cls(name, INT32, 1, struct.pack("i", value))

    def __str__(self):
        return f"field {self.name} {self.type} {self.length} {self.data.hex() or '-'}"


@dataclasses.dataclass
class Plan:
    """What TensorRT would save for one layer, and all else that the build printed."""

    op: object
    fields: dict
    choices: list  # (tactic, workspace bytes) for each profile.
    facts: dict


def built_folder(sanitize=True):
    """The fake-GPU build. One serves all of these tests, to save compiling."""
    folder = host_build.build(sanitize)
    if not (folder / "trt_host").exists():
        pytest.skip("needs TensorRT's headers: install them, or set TENSORRT_ROOT")
    return folder


def tensorrt_major():
    path = built_folder(sanitize=False) / "libthor_trt_plugins.so"
    return ctypes.CDLL(str(path)).thor_trt_tensorrt_major()


def tensors(ports, shapes):
    """`shapes` is a list, or a dict by port name."""
    if isinstance(shapes, dict):
        shapes = [shapes[name] for name in ports]
    pairs = zip(ports.values(), shapes, strict=True)
    return ",".join(f"{dtype}:{'x'.join(map(str, shape))}" for dtype, shape in pairs)


class Host:
    def __init__(self, folder, **environment):
        self._folder = Path(folder)
        self._environment = environment

    def build(self, op, profiles, *, seed=0, fields=None, ports=None, save_after=None):
        """A profile is the input shapes at its minimum, optimum and maximum."""
        if fields is None:
            fields = [Field.of(*item) for item in dataclasses.asdict(op).items()]
        describe = functools.partial(tensors, ports or op.inputs())
        lines = [f"profile {' '.join(map(describe, profile))}" for profile in profiles]
        lines += [] if save_after is None else [f"save_after {save_after}"]
        facts = self._start(op, "build", [f"seed {seed}", *fields, *lines])
        saved = {
            name: Field(name, int(kind), int(length), bytes.fromhex(data.strip("-")))
            for name, kind, length, data in facts["field"]
        }
        return Plan(op, saved, [tuple(map(int, words)) for words in facts["choice"]], facts)

    def run(self, plan, shapes, *, profile=0, folders=None, ask_workspace=False):
        """Calls the plugin once for each set of input shapes, in a new process."""
        op = plan.op
        lines = [*plan.fields.values(), *(f"choice {t} {size}" for t, size in plan.choices)]
        lines += ["ask_workspace"] * ask_workspace
        for inputs, folder in zip(shapes, folders or ["-"] * len(shapes), strict=True):
            outputs = tensors(op.outputs(), op.output_shapes(inputs))
            place = json.dumps(str(folder), ensure_ascii=False)
            lines.append(f"call {profile} {tensors(op.inputs(), inputs)} {outputs} {place}")
        return self._start(op, "run", lines)

    def run_together(self, plan, shapes, folders):
        """Two contexts at once, each on the inputs in its folder."""
        op = plan.op
        sides = tensors(op.inputs(), shapes), tensors(op.outputs(), op.output_shapes(shapes))
        places = (json.dumps(str(folder), ensure_ascii=False) for folder in folders)
        lines = [*plan.fields.values(), *(f"choice {t} {size}" for t, size in plan.choices)]
        return self._start(op, "run", [*lines, " ".join(("together", *sides, *places))])

    def _start(self, op, phase, lines):
        library = self._folder / "libthor_trt_plugins.so"
        done = subprocess.run(
            [self._folder / "trt_host", library, type(op).__name__, phase],
            input="\n".join(map(str, lines)),
            env={**os.environ, **self._environment},
            capture_output=True,
            text=True,
            timeout=120,
        )
        if done.returncode == _REFUSED:
            raise Refused(done.stderr)
        assert (done.returncode, done.stderr) == (0, ""), done.stderr
        facts = {}
        for key, *words in map(str.split, done.stdout.splitlines()):
            facts.setdefault(key, []).append(words)
        return facts
