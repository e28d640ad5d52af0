"""Stands in for TensorRT where TensorRT-RTX cannot: plugins, timing caches, crashes and hangs.

Its engine is a JSON record of what it was told. STAND_IN picks a fault.
"""

import json
import os
import resource
import signal
import time
from types import SimpleNamespace

__version__ = os.environ.get("STAND_IN_VERSION", "10.16.2.10")
_FAULT = os.environ.get("STAND_IN", "")
_record = {"libraries": [], "profiles": []}

NetworkDefinitionCreationFlag = SimpleNamespace(STRONGLY_TYPED=1)
MemoryPoolType = SimpleNamespace(WORKSPACE="workspace")
ProfilingVerbosity = SimpleNamespace(DETAILED="detailed")
LayerInformationFormat = SimpleNamespace(JSON="json")
IProgressMonitor = IStreamWriter = object


class Logger:
    WARNING = 2

    def __init__(self, severity):
        pass


def get_plugin_registry():
    return SimpleNamespace(load_library=lambda path: _record["libraries"].append(path) or 1)


class OnnxParser:
    def __init__(self, network, logger):
        pass

    def parse_from_file(self, path):
        import onnx

        nodes = onnx.load(path).graph.node
        _record["plugins"] = [node.name for node in nodes if node.domain == "thor_trt"]
        return True


class _Config:
    def set_memory_pool_limit(self, pool, size):
        _record[pool] = size

    def add_optimization_profile(self, profile):
        _record["profiles"].append(profile.shapes)

    def create_timing_cache(self, data):
        return SimpleNamespace(data=data, serialize=lambda: data + b"+")

    def set_timing_cache(self, cache, ignore_mismatch):
        return not cache.data.strip(b"+")


class Builder:
    def __init__(self, logger):
        if _FAULT == "no-gpu":
            raise TypeError("pybind11::init(): factory function returned nullptr")

    def create_network(self, flags):
        _record["flags"] = flags

    def create_builder_config(self):
        return _Config()

    def create_optimization_profile(self):
        shapes = {}
        return SimpleNamespace(shapes=shapes, set_shape=lambda n, *ends: shapes.update({n: ends}))

    def build_serialized_network_to_stream(self, network, config, writer):
        _record["switches"] = os.environ.get("__LUNOWUD")
        _record["verbosity"] = config.profiling_verbosity
        if _FAULT == "file-too-large":
            resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
        data = json.dumps(_record).encode().ljust(100_000)
        if writer.write(data) != len(data):
            return False
        if _FAULT.startswith("SIG"):
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
            signal.raise_signal(getattr(signal, _FAULT))
        if _FAULT == "hang":
            print(f"hanging {os.getpid()}", flush=True)
            time.sleep(60)
        return _FAULT != "refuse"


class Runtime:
    def __init__(self, logger):
        pass

    def deserialize_cuda_engine(self, data):
        kind = "kgen" if _FAULT == "no-plugin-layer" else "PluginV3"
        layers = [{"Name": name, "LayerType": kind} for name in json.loads(bytes(data))["plugins"]]
        report = json.dumps({"Layers": layers})
        inspector = SimpleNamespace(get_engine_information=lambda _: report)
        return SimpleNamespace(create_engine_inspector=lambda: inspector)
