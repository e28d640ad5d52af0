"""Checks for ops whose outputs are `y` and then `next_<state>` for each of their states."""

import dataclasses

import pytest
import torch

from tests.plugins.ops import harness
from tests.plugins.ops.cases import named, ordered
from tests.support.gpu import on_gpu
from thor_trt import definitions
from thor_trt.kernels import native

# For a test that holds both the definition and the kernels to the same fact.
on_both_devices = pytest.mark.parametrize("device", ["cpu", on_gpu("cuda")])


def state_names(op):
    return [name.removeprefix("next_") for name in list(op.outputs())[1:]]


def changed(case, **tensors):
    return ordered(case[0], named(*case) | tensors)


def pooled(case, slots, pool):
    """The case with each row's states at its place in `slots`. Other slots are full of NaN."""
    op, tensors = dataclasses.replace(case[0], has_slots=1), named(*case)
    for name in state_names(op):
        rows = tensors[name]
        tensors[name] = rows.new_full((pool, *rows.shape[1:]), torch.nan)
        tensors[name][list(slots)] = rows
    return ordered(op, tensors | {"slots": torch.tensor(slots, device=case[1][0].device)})


def run(case):
    """The kernels on a GPU; otherwise the definition."""
    return (native if case[1][0].is_cuda else definitions).run(*case)


def in_place_launch(op, inputs, tactic=None):
    """A launch with one buffer for each state and its next."""
    launch = harness.GuardedLaunch(op, inputs, tactic or native.tactic(op))
    launch.outputs[1:] = [named(op, launch.inputs)[name] for name in state_names(op)]
    return launch


def run_in_place(case, tactic=None):
    launch = in_place_launch(*case, tactic)
    launch()
    launch.assert_guards_intact()
    return launch.outputs


def run_in_pieces(case, sizes):
    """Feeds the tokens of a case with no padding in calls of these sizes."""
    op, tensors = case[0], named(*case)
    streams = {name: tensors[name].split(sizes, 1) for name in ("x", "gates") if name in tensors}
    pieces = []
    for i, size in enumerate(sizes):
        tensors |= {name: parts[i].clone() for name, parts in streams.items()}
        tensors["lengths"] = torch.full_like(tensors["lengths"], size)
        y, *states = run(ordered(op, tensors))
        tensors |= dict(zip(state_names(op), states, strict=True))
        tensors["positions"] = tensors["positions"] + size
        pieces.append(y)
    return [torch.cat(pieces, 1), *states]


def relative_error(actual, expected):
    return float((actual.double() - expected.double()).norm() / expected.double().norm())
