"""Initializers with no data, which know how the checkpoint fills them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import onnx
import onnx_graphsurgeon as gs
from onnx import TensorProto
from onnx_graphsurgeon.ir.tensor import LazyValues

from export.surgery.plan import Copied, Plan, Quantised, Recipe
from thor_trt import formats
from thor_trt.contracts import WeightFormat


class Weight(gs.Constant):
    """Without a `recipe`, it is the checkpoint's tensor of the same name."""

    def __init__(
        self, name: str, data_type: int, shape: Sequence[int], recipe: Recipe | None = None
    ) -> None:
        super().__init__(name, LazyValues(TensorProto(name=name, data_type=data_type, dims=shape)))
        self.data_type = data_type
        self.recipe = recipe or Copied(name, (name,))

    def retype(self, data_type: int) -> None:
        self.data_type = data_type
        self.values = LazyValues(TensorProto(data_type=data_type, dims=self.shape))


def import_graph(model: onnx.ModelProto) -> gs.Graph:
    """Initializers that have no data become `Weight`s."""
    graph = gs.import_onnx(model)
    weights = {
        tensor.name: Weight(tensor.name, tensor.data_type, tensor.dims)
        for tensor in model.graph.initializer
        if not tensor.raw_data
    }
    for node in graph.nodes:
        node.inputs = [weights.get(tensor.name, tensor) for tensor in node.inputs]
    return graph


def export_plan(graph: gs.Graph) -> Plan:
    graph.cleanup()
    graph.nodes = _just_in_time(graph)
    weights = [tensor for tensor in graph.tensors().values() if isinstance(tensor, Weight)]
    recipes = tuple(dict.fromkeys(weight.recipe for weight in weights))
    return Plan(gs.export_onnx(graph), recipes)


def _just_in_time(graph: gs.Graph) -> list[gs.Node]:
    """Depth first. `toposort` would compute, and hold, every block's text K and V at the start."""
    order, seen = [], set()
    pending = [(node, False) for tensor in reversed(graph.outputs) for node in tensor.inputs]
    while pending:
        node, ready = pending.pop()
        if ready:
            order.append(node)
        elif id(node) not in seen:
            seen.add(id(node))
            pending.append((node, True))
            pending += [(source, False) for x in reversed(node.inputs) for source in x.inputs]
    return order


def matrix(
    layer: str,
    keys: Sequence[str],
    weight_format: WeightFormat,
    rows: int,
    columns: int,
    per_row: bool = False,
) -> dict[str, Weight]:
    """The ports of `contracts.weight_ports` for the [rows, columns] matrix that `keys` form."""
    name = f"{layer}.weight"
    if weight_format == "bf16":
        copied = Copied(name, tuple(keys))
        return {"weight": Weight(name, TensorProto.BFLOAT16, (rows, columns), copied)}
    recipe = Quantised(tuple(keys), weight_format, name, f"{layer}.global_scales", per_row=per_row)
    ports: dict[str, tuple[int, tuple[int, ...]]] = {
        "weight": (TensorProto.INT8, (rows, columns)),
        "global_scales": (TensorProto.FLOAT, (rows if per_row else len(keys),)),
    }
    if weight_format == "nvfp4":
        recipe = replace(recipe, block_scales=f"{layer}.block_scales")
        padded_rows = rows + -rows % formats.SCALE_TILE_ROWS
        ports["weight"] = (TensorProto.INT8, (rows, columns // 2))
        ports["block_scales"] = (TensorProto.INT8, (padded_rows, columns // formats.NVFP4_BLOCK))
    return {port: Weight(f"{layer}.{port}", *layout, recipe) for port, layout in ports.items()}
