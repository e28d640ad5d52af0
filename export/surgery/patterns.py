"""Patterns over the nodes that produce a tensor, and rules built from them.

A pattern looks through casts and through reshapes that keep the rows (`tensors.origin`).
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

import onnx
import onnx_graphsurgeon as gs
import torch

from export.surgery.tensors import aliases, evaluate, origin, producer
from export.surgery.weights import Weight

Found = dict[str, gs.Tensor]  # By the names in the pattern.
Pattern = Callable[[gs.Tensor, Found], None]  # Adds to the dict, or raises Mismatch.
Context = TypeVar("Context")


class Mismatch(Exception):
    """`depth` counts the nodes that matched before it."""

    def __init__(self, reason: str, depth: int = 0) -> None:
        super().__init__(reason)
        self.depth = depth


def require(condition: object, reason: str) -> None:
    if not condition:
        raise Mismatch(reason)


def anything(name: str) -> Pattern:
    return lambda tensor, found: found.update({name: tensor})


def weight(name: str) -> Pattern:
    def match(tensor: gs.Tensor, found: Found) -> None:
        require(isinstance(origin(tensor), Weight), f"{tensor.name} is not from the checkpoint")
        found[name] = origin(tensor)

    return match


def reshaped(pattern: Pattern) -> Pattern:
    """`pattern` behind any reshapes, even those that change the rows."""
    return lambda tensor, found: pattern(aliases(tensor)[-1], found)


def ones(tensor: gs.Tensor, found: Found) -> None:
    require((_value(tensor) == 1).all(), f"{tensor.name} is not 1")


def node(op: str, *inputs: Pattern, name: str = "", **attributes: Any) -> Pattern:
    """An output of `op`, with any inputs if none are given. `name` receives that output.

    Each of `attributes` must have that value, given or by default; None stands for no value.
    """
    orders = (inputs, inputs[::-1]) if op in ("Add", "Mul") else (inputs,)

    def match(tensor: gs.Tensor, found: Found) -> None:
        source = origin(tensor)
        require(source.inputs, f"expected {op} but found {source.name}")
        actual = producer(source)
        require(actual.op == op, f"expected {op} but found {actual.op}")
        failures = []
        for order in orders:
            attempt: Found = {name: source} if name else {}
            try:
                _match_node(actual, order, attributes, attempt)
            except Mismatch as failure:
                failures.append(failure)
            else:
                return found.update(attempt)
        closest = max(failures, key=lambda failure: failure.depth)
        raise Mismatch(str(closest), closest.depth + 1)

    return match


def _match_node(
    actual: gs.Node, inputs: tuple[Pattern, ...], attributes: Mapping[str, Any], found: Found
) -> None:
    for key, wanted in attributes.items():
        value = actual.attrs[key] if key in actual.attrs else _default(actual.op, key)
        require(value == wanted, f"{actual.op} has {key}={value}, not {wanted}")
    if not inputs:
        return
    count = len(actual.inputs)
    require(count == len(inputs), f"{actual.op} has {count} inputs, not {len(inputs)}")
    for matched, (pattern, tensor) in enumerate(zip(inputs, actual.inputs, strict=True)):
        try:
            pattern(tensor, found)
        except Mismatch as failure:
            raise Mismatch(str(failure), failure.depth + matched) from None


def _default(op: str, attribute: str) -> Any:
    default = onnx.defs.get_schema(op).attributes[attribute].default_value
    value = onnx.helper.get_attribute_value(default)
    return value.decode() if isinstance(value, bytes) else value


@dataclass(frozen=True)
class NearMiss:
    rule: str
    node: str
    reason: str
    depth: int  # The greater, the closer it came.


@dataclass
class Outcome:
    count: int = 0
    near_misses: list[NearMiss] = field(default_factory=list)


@dataclass(frozen=True)
class Rule(Generic[Context]):
    """`pattern` is tried at each node of the type `anchor`, whose output it finds as "root".

    `check` may raise Mismatch, and changes nothing. `replace` gives "root" a new producer.
    """

    name: str
    anchor: str
    pattern: Pattern
    check: Callable[[Found, Context], None]
    replace: Callable[[Found, Context], None]

    def apply(self, graph: gs.Graph, context: Context) -> Outcome:
        outcome = Outcome()
        for candidate in [node for node in graph.nodes if node.op == self.anchor]:
            found: Found = {"root": candidate.outputs[0]}
            bonus = 0
            try:
                self.pattern(found["root"], found)
                bonus = len(graph.nodes)  # Failing only the check is the closest miss.
                self.check(found, context)
            except Mismatch as failure:
                miss = NearMiss(self.name, candidate.name, str(failure), failure.depth + bonus)
                outcome.near_misses.append(miss)
            else:
                self.replace(found, context)
                outcome.count += 1
        if outcome.count:
            graph.cleanup().toposort()
        return outcome


def same(name: str) -> Pattern:
    """Anything, but the same tensor wherever a pattern has this name."""

    def match(tensor: gs.Tensor, found: Found) -> None:
        found[f"{name}#{origin(tensor).name}"] = origin(tensor)

    return match


def the_one(found: Found, name: str) -> gs.Tensor:
    tensors = [tensor for key, tensor in found.items() if key.startswith(f"{name}#")]
    require(len(tensors) == 1, f"{' and '.join(x.name for x in tensors)} are not one tensor")
    return tensors[0]


def constant(*values: float) -> Pattern:
    def match(tensor: gs.Tensor, found: Found) -> None:
        require(_value(tensor).flatten().tolist() == [*values], f"{tensor.name} is not {values}")

    return match


def _value(tensor: gs.Tensor) -> torch.Tensor:
    try:
        return evaluate(tensor, {})
    except LookupError:
        raise Mismatch(f"{tensor.name} is not a constant") from None
