import functools
import inspect
import os
from enum import Enum, IntEnum
from types import SimpleNamespace

from thor_trt import contracts

DataType = Enum("DataType", "FLOAT BF16 INT8 INT32 INT64")
ExecutionContextAllocationStrategy = Enum(
    "ExecutionContextAllocationStrategy", "STATIC USER_MANAGED"
)
LayerInformationFormat = Enum("LayerInformationFormat", "JSON")
LayerType = Enum("LayerType", "PLUGIN_V3 ELEMENTWISE")
MemoryPoolType = Enum("MemoryPoolType", "WORKSPACE")
NetworkDefinitionCreationFlag = IntEnum("NetworkDefinitionCreationFlag", "STRONGLY_TYPED")
PreviewFeature = Enum("PreviewFeature", "RUNTIME_ACTIVATION_RESIZE_10_10")
ProfilingVerbosity = Enum("ProfilingVerbosity", "DETAILED")
SeekPosition = Enum("SeekPosition", "SET CUR END")
TensorIOMode = Enum("TensorIOMode", "INPUT OUTPUT")
TensorLocation = Enum("TensorLocation", "DEVICE HOST")
IProgressMonitor = IStreamWriter = object


class IStreamReaderV2:
    pass


class Misuse(AssertionError):
    pass


def rule(kept, text):
    if not kept:
        raise Misuse(text)


def fault():
    return os.environ.get("STAND_IN", "")


def typed(cls):
    """Methods refuse arguments that are not of their annotated types, as pybind11's do."""

    def checked(method):
        types = [x.annotation for x in inspect.signature(method).parameters.values()]

        @functools.wraps(method)
        def call(*arguments):
            for value, kind in zip(arguments, types, strict=True):
                rule(kind is inspect.Parameter.empty or isinstance(value, kind), method.__name__)
            return method(*arguments)

        return call

    for name, method in list(vars(cls).items()):
        if inspect.isfunction(method) and not name.startswith("_"):
            setattr(cls, name, checked(method))
    return cls


class Logger:
    WARNING = 2

    def __init__(self, severity):
        pass


@typed
class IPluginRegistry:
    def __init__(self):
        self.all_creators, self._libraries = [], []

    def load_library(self, plugin_path: str):
        if self._libraries:
            return None
        self._libraries.append(plugin_path)
        self.all_creators = [
            SimpleNamespace(name=name, plugin_namespace=contracts.DOMAIN) for name in contracts.OPS
        ]
        return object()


get_plugin_registry = functools.cache(IPluginRegistry)
