import functools
import json
import sys
from types import SimpleNamespace

import onnx
from onnx import TensorProto

from engines import graph as inference

from .common import (
    DataType,
    ExecutionContextAllocationStrategy,
    IStreamReaderV2,
    SeekPosition,
    TensorIOMode,
    TensorLocation,
    fault,
    get_plugin_registry,
    rule,
    typed,
)
from .context import IExecutionContext

_TYPES = {
    TensorProto.FLOAT: DataType.FLOAT,
    TensorProto.BFLOAT16: DataType.BF16,
    TensorProto.INT8: DataType.INT8,
    TensorProto.INT32: DataType.INT32,
    TensorProto.INT64: DataType.INT64,
}


@typed
class Runtime:
    def __init__(self, logger):
        pass

    def deserialize_cuda_engine(self, stream_reader_v2: IStreamReaderV2):
        reader = stream_reader_v2
        rule(reader.seek(-1, SeekPosition.END) is True and len(reader.read(9, 0)) == 1, "seek")
        rule(reader.seek(1, SeekPosition.SET) and reader.seek(-1, SeekPosition.CUR), "seek")
        header, _, model = b"".join(iter(lambda: reader.read(1 << 40, 0), b"")).partition(b"\n")
        told = json.loads(header)
        if told["version"] != sys.modules[__package__].__version__ or fault() == "unloadable":
            return None
        if told["plugins"] and not get_plugin_registry().all_creators:
            return None
        return ICudaEngine(told, onnx.load_from_string(model))


@typed
class ICudaEngine:
    def __init__(self, told, model):
        self._told, self._model = told, model
        self._inputs = {value.name: value.type.tensor_type for value in model.graph.input}
        self._outputs = {value.name: value.type.tensor_type for value in model.graph.output}
        self._tensors = self._inputs | self._outputs
        self._inferred = {}
        self.num_io_tensors = len(self._tensors)
        self.num_optimization_profiles = len(told["profiles"]) or 1
        self.device_memory_size_v2 = 1000 * len(model.graph.node)  # So that parts differ.

    def get_tensor_name(self, index: int) -> str:
        return list(self._tensors)[index]

    def get_tensor_mode(self, name: str) -> TensorIOMode:
        return TensorIOMode.INPUT if name in self._inputs else TensorIOMode.OUTPUT

    def get_tensor_location(self, name: str) -> TensorLocation:
        return TensorLocation.HOST if fault() == "host-tensors" else TensorLocation.DEVICE

    def get_tensor_dtype(self, name: str) -> DataType:
        return DataType.FLOAT if fault() == "all-fp32" else _TYPES[self._tensors[name].elem_type]

    def get_tensor_shape(self, name: str) -> tuple:
        return tuple(dim.dim_value or -1 for dim in self._tensors[name].shape.dim)

    def get_tensor_profile_shape(self, name: str, profile_index: int) -> list:
        return [tuple(end) for end in self._told["profiles"][profile_index][name]]

    def create_execution_context(
        self, strategy: ExecutionContextAllocationStrategy
    ) -> IExecutionContext:
        rule(strategy == strategy.USER_MANAGED, "the stand-in allocates no activations")
        return IExecutionContext(self)

    def create_engine_inspector(self):
        kind = "new" if fault() == "other-report" else "PluginV3"
        layers = [{"Name": name, "LayerType": kind} for name in self._told["plugins"]]
        return SimpleNamespace(get_engine_information=lambda _: json.dumps({"Layers": layers}))

    def _output_shapes(self, shapes):
        key = tuple(sorted(shapes.items()))
        if key not in self._inferred:
            types = dict(inference.tensor_types(self._model, shapes))
            self._inferred[key] = {x: inference.static_shape(x, types[x]) for x in self._outputs}
        return self._inferred[key]

    @functools.cached_property
    def _computation(self):
        from .computing import Computation

        return Computation(self._model)
