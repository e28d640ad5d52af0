"""Trace a module that lives on the meta device into ONNX."""

from __future__ import annotations

import contextlib
import logging
import warnings
from collections.abc import Iterator, Mapping, Sequence

import onnx
import onnx_ir as ir
import onnxscript.optimizer
import torch
from onnx_ir.passes import common as passes
from torch import Tensor, nn

TRACE_OPSET = 23  # Attention and RMS norm are single nodes.
_MARKER_DOMAIN = "export"


def named(x: Tensor, name: str) -> Tensor:
    """`x`, under a name that the traced graph keeps. It has a value only in a trace."""
    marked = torch.onnx.ops.symbolic(
        f"{_MARKER_DOMAIN}::Named", [x], {"name": name}, dtype=x.dtype, shape=x.shape, version=1
    )
    return marked.to(x.device)


def trace_without_weights(
    module: nn.Module,
    inputs: Mapping[str, Tensor],
    axes: Mapping[str, Mapping[int, str]],
    outputs: Sequence[str],
    buffers: Mapping[str, Tensor],
) -> onnx.ModelProto:
    """Each parameter becomes an initializer with its key as name, and no data.

    `axes` names the dynamic sizes. `buffers` gives the values that no checkpoint holds.
    """
    with _quiet():
        program = torch.onnx.export(
            module,
            kwargs=dict(inputs),
            dynamic_shapes=dict(axes) or None,
            output_names=list(outputs),
            opset_version=TRACE_OPSET,
            optimize=False,  # It would read the weights.
            verbose=False,
        )
        assert program is not None
        _simplify(program.model)
    _apply_names(program.model)
    model = ir.to_proto(program.model)
    _drop_default_attributes(model)

    # `_simplify` left the weights behind the true inputs.
    for value in model.graph.input[len(inputs) :]:
        if value.name in buffers:
            tensor = onnx.numpy_helper.from_array(buffers[value.name].numpy(), value.name)
        else:
            kind = value.type.tensor_type
            sizes = [size.dim_value for size in kind.shape.dim]
            tensor = onnx.TensorProto(name=value.name, data_type=kind.elem_type, dims=sizes)
        model.graph.initializer.append(tensor)
    del model.graph.input[len(inputs) :]
    return model


def _simplify(model: ir.Model) -> None:
    """Fold constants. The weights become inputs first, which hides them from the folding."""
    for name in list(model.graph.initializers):
        value = model.graph.initializers.pop(name)
        value.const_value = None
        model.graph.inputs.append(value)
    onnxscript.optimizer.fold_constants(model)
    onnxscript.optimizer.remove_unused_nodes(model)
    passes.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0)(model)
    passes.DeduplicateInitializersPass()(model)
    passes.CommonSubexpressionEliminationPass()(model)
    passes.ClearMetadataAndDocStringPass()(model)  # Stack traces hold this machine's paths.


def _drop_default_attributes(model: onnx.ModelProto) -> None:
    """torch's releases differ in which defaults they spell out."""
    value = onnx.helper.get_attribute_value
    for node in model.graph.node:
        if node.domain:
            continue
        known = onnx.defs.get_schema(node.op_type, TRACE_OPSET).attributes
        for attribute in list(node.attribute):
            default = known[attribute.name].default_value
            if default.type and value(default) == value(attribute):
                node.attribute.remove(attribute)


def _apply_names(model: ir.Model) -> None:
    for marker in [node for node in model.graph if node.domain == _MARKER_DOMAIN]:
        source = marker.inputs[0]
        assert source is not None
        marker.outputs[0].replace_all_uses_with(source)
        model.graph.remove(marker, safe=True)
        source.name = marker.attributes["name"].as_string()
    model.opset_imports.pop(_MARKER_DOMAIN, None)


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """The exporter warns about packages and deprecations that do not concern the user."""
    logger = logging.getLogger("torch.onnx")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logger.setLevel(level)
