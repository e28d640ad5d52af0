"""Stands in for TensorRT, whose builder cannot be had without its hardware.

An engine is a line of JSON that records what the builder was told, and then the ONNX model with
its weights. It runs through our graph runner. Breaking a rule of NvInferRuntime.h or of the
developer guide raises `Misuse`, where TensorRT would fail or do something undefined. STAND_IN picks
a fault. test_binding_names.py holds the annotated signatures here to those of NVIDIA's bindings.
"""

import os

from .building import Builder, OnnxParser
from .common import (
    DataType,
    ExecutionContextAllocationStrategy,
    IProgressMonitor,
    IStreamReaderV2,
    IStreamWriter,
    LayerInformationFormat,
    LayerType,
    Logger,
    MemoryPoolType,
    Misuse,
    NetworkDefinitionCreationFlag,
    PreviewFeature,
    ProfilingVerbosity,
    SeekPosition,
    TensorIOMode,
    TensorLocation,
    get_plugin_registry,
)
from .context import IExecutionContext
from .engine import ICudaEngine, Runtime

__version__ = os.environ.get("STAND_IN_VERSION", "10.16.2.10")
