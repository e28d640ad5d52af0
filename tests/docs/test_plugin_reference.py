"""The generated reference is current, and the shapes that it states are true."""

import dataclasses

import pytest

from docs import plugin_reference
from docs.contract_notes import read_notes
from tests.plugins.ops.cases import named
from tests.plugins.ops.examples import EXAMPLES
from thor_trt import contracts


def fits(stated, shapes, attributes):
    """Whether one size for each letter, and one run of axes for `...`, gives all these shapes."""
    sizes, formulas = dict(attributes), []
    for port, shape in shapes.items():
        axes, shape = stated[port].split(", "), list(shape)
        if "..." in axes:
            start = axes.index("...")
            end = len(shape) - (len(axes) - start - 1)
            shape[start:end] = [tuple(shape[start:end])]
        if len(axes) != len(shape):
            return False
        for axis, size in zip(axes, shape, strict=True):
            if axis != "..." and not axis.isidentifier():
                formulas.append((axis, size))
            elif sizes.setdefault(axis, size) != size:
                return False
    return all(
        size in [eval(option, sizes) for option in axis.split(" or ")] for axis, size in formulas
    )


def test_the_committed_page_is_current():
    current = plugin_reference.PAGE.read_text() == plugin_reference.page()
    assert current, "run `python -m docs.plugin_reference`"


@pytest.mark.parametrize("make", EXAMPLES.values(), ids=EXAMPLES)
def test_stated_shapes_are_the_examples(make):
    op, inputs = make()
    notes, shapes = read_notes(type(op)), {n: (*x.shape,) for n, x in named(op, inputs).items()}
    shapes |= zip(op.outputs(), op.output_shapes(shapes), strict=True)
    stated = {port: entry.shape for port, entry in (notes.inputs | notes.outputs).items()}
    for port, (rows, *columns) in shapes.items():
        if port.removesuffix("weight") + "block_scales" in shapes:  # Two elements to a byte.
            shapes[port] = (rows, 2 * columns[0])
    shapes = {port: shape for port, shape in shapes.items() if port in stated}
    assert fits(stated, shapes, dataclasses.asdict(op)), shapes


@pytest.mark.parametrize("y", [(2, 3, 9), (2, 4, 8), (2, 8)])
def test_a_wrong_shape_does_not_fit(y):
    stated = {"x": "B, ..., C", "y": "B, ..., heads * C"}
    assert fits(stated, {"x": (2, 3, 4), "y": (2, 3, 8)}, {"heads": 2})
    assert not fits(stated, {"x": (2, 3, 4), "y": y}, {"heads": 2})


@pytest.mark.parametrize("op_type", contracts.OPS.values(), ids=contracts.OPS)
def test_notes_name_only_what_exists(op_type):
    notes, ops = read_notes(op_type), plugin_reference.variants(op_type)
    assert notes.attributes.keys() <= {field.name for field in dataclasses.fields(op_type)}
    assert notes.inputs.keys() <= {port for op in ops for port in op.inputs()}
    assert notes.outputs.keys() <= {port for op in ops for port in op.outputs()}
