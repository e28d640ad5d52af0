"""The terms in which a model is described to the code that knows no model."""

from __future__ import annotations

import argparse
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from thor_trt.errors import Error

try:  # pydantic needs this one on Python 3.11.
    from typing_extensions import TypedDict as TypedDict
except ImportError:  # `--help` and `doctor` work with nothing installed.
    from typing import TypedDict as TypedDict

Shapes = dict[str, tuple[int, ...]]
Inputs = Mapping[str, tuple[int | str, ...]]  # As a graph declares them. A dynamic size has a name.
Fields = Mapping[str, Any]  # A manifest, or its `config` and `options` alone.


class Bounds:
    """For `Annotated`: pydantic's constraints, such as `ge` or `min_length`, without its import."""

    def __init__(self, **bounds: float) -> None:
        self._bounds = bounds

    def __get_pydantic_core_schema__(self, source: type, handler: Callable[[type], Any]) -> Any:
        return handler(source) | self._bounds


@dataclass(frozen=True)
class Profile:
    """A range of the dynamic inputs' shapes, for which an engine is built."""

    label: str
    smallest: Shapes
    largest: Shapes
    # Where `largest` is no typical call: both the widest and the tallest, or the largest pool.
    tuned: Shapes = field(default_factory=dict)

    @property
    def optimum(self) -> Shapes:
        """What TensorRT tunes for."""
        return self.largest | self.tuned

    def takes(self, shapes: Mapping[str, Sequence[int]]) -> bool:
        return all(
            len(shape) == len(self.largest[name])
            and all(map(_between, self.smallest[name], shape, self.largest[name]))
            for name, shape in shapes.items()
            if name in self.largest
        )

    def volume(self) -> int:
        return sum(map(math.prod, self.largest.values()))


@dataclass(frozen=True)
class Step:
    """A call of a part, whose cost `thor-trt inspect` counts."""

    label: str
    inputs: Shapes
    kept_blocks: int = 0


@dataclass(frozen=True)
class Kind:
    """What a part is. The first two functions take the manifest and the graph's inputs.

    `profiles` also takes the model's `build_options` as keywords, and `steps` its `count_options`.
    """

    profiles: Callable[..., list[Profile]]
    steps: Callable[..., list[Step]]
    # For trtexec: the integer inputs of a typical call at these shapes. A range is counted through.
    typical_values: Callable[[Fields, Shapes], dict[str, int | range]] = lambda *_: {}


@dataclass(frozen=True)
class Option:
    """A command-line option that gives a size. Its value is None unless the user gives one."""

    name: str
    help: str
    metavar: str = "N"
    parse: Callable[[str], Any] = int
    repeats: bool = False

    @property
    def flag(self) -> str:
        return f"--{self.name.replace('_', '-')}"

    def add_to(self, group: argparse._ArgumentGroup) -> None:
        action = "append" if self.repeats else "store"
        group.add_argument(
            self.flag, action=action, type=self.parse, metavar=self.metavar, help=self.help
        )


@dataclass(frozen=True)
class Model:
    name: str  # In the manifest.
    title: str  # For messages, as are the next two.
    subject: str
    entries: str  # What opens its bundles.
    parts: Mapping[str, Kind]
    schema: Callable[[Fields], type]  # The TypedDict that such a manifest must follow.
    check: Callable[[Fields], None]  # Raises ValueError for what that type cannot say.
    build_options: Sequence[Option]  # Of `engines build`, and of its export.
    count_options: Sequence[Option]  # Of `thor-trt inspect`.


def resolve(
    name: str, declared: Sequence[int | str], dynamic: Sequence[int | None]
) -> tuple[int, ...]:
    """The shape of the input `name`, with each dynamic size taken from that axis of `dynamic`."""
    pairs = zip(declared, dynamic, strict=False)
    sizes = [fixed if isinstance(fixed, int) else free for fixed, free in pairs]
    shape = tuple(size for size in sizes if size is not None)
    if not len(shape) == len(declared) == len(dynamic):
        raise Error(f"the input {name!r} is not one of this model's. Export the model again.")
    return shape


def dynamic_inputs(inputs: Inputs) -> Inputs:
    return {name: shape for name, shape in inputs.items() if str in map(type, shape)}


def _between(low: int, size: int, high: int) -> bool:
    return low <= size <= high
