import io
import json
import os
import resource
import signal
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import onnx

from .common import (
    LayerType,
    MemoryPoolType,
    PreviewFeature,
    ProfilingVerbosity,
    fault,
    get_plugin_registry,
    rule,
    typed,
)


@typed
class INetworkDefinition:
    def __init__(self, flags):
        self.told = {"flags": flags}

    @property
    def num_layers(self):
        return len(self.model.graph.node)

    def get_layer(self, index: int):
        plugin = self.model.graph.node[index].domain == "thor_trt" and fault() != "own-op"
        return SimpleNamespace(type=LayerType.PLUGIN_V3 if plugin else LayerType.ELEMENTWISE)


@typed
class OnnxParser:
    def __init__(self, network, logger):
        self._network = network

    def parse(self, model: bytes, path: str) -> bool:
        self._network.model = parsed = onnx.load_from_string(model)
        onnx.load_external_data_for_model(parsed, str(Path(path).parent))
        plugins = [node.name for node in parsed.graph.node if node.domain == "thor_trt"]
        rule(not plugins or get_plugin_registry().all_creators, "load the plugins before parsing")
        self._network.told["plugins"] = plugins
        return True


@typed
class IOptimizationProfile:
    def __init__(self):
        self._shapes = {}

    def set_shape(self, input: str, min: tuple, opt: tuple, max: tuple) -> None:
        rule(all(a <= b <= c for a, b, c in zip(min, opt, max, strict=True)), "min <= opt <= max")
        self._shapes[input] = min, opt, max


@typed
class IBuilderConfig:
    def __init__(self):
        self._told, self.max_aux_streams = {"profiles": []}, -1

    def set_memory_pool_limit(self, pool: MemoryPoolType, pool_size: int) -> None:
        self._told[pool.name.lower()] = pool_size

    def set_preview_feature(self, feature: PreviewFeature, enable: bool) -> None:
        self._told[feature.name.lower()] = enable

    def add_optimization_profile(self, profile: IOptimizationProfile) -> int:
        if fault() == "bad-profile":
            return -1
        self._told["profiles"].append(profile._shapes)
        return len(self._told["profiles"]) - 1

    def create_timing_cache(self, serialized_timing_cache: bytes):
        data = serialized_timing_cache
        return SimpleNamespace(data=data, serialize=lambda: data + b"+")

    def set_timing_cache(self, cache, ignore_mismatch: bool) -> bool:
        return not cache.data.strip(b"+")


@typed
class Builder:
    def __init__(self, logger):
        if fault() == "no-gpu":
            raise TypeError("pybind11::init(): factory function returned nullptr")

    def create_network(self, flags: int):
        return INetworkDefinition(flags)

    def create_builder_config(self) -> IBuilderConfig:
        return IBuilderConfig()

    def create_optimization_profile(self) -> IOptimizationProfile:
        return IOptimizationProfile()

    def build_serialized_network(self, network, config: IBuilderConfig):
        plan = io.BytesIO()
        config.profiling_verbosity = ProfilingVerbosity.DETAILED
        built = self.build_serialized_network_to_stream(network, config, plan)
        return plan.getbuffer() if built else None

    def build_serialized_network_to_stream(self, network, config: IBuilderConfig, writer) -> bool:
        _check_profiles(network.model.graph, config._told["profiles"])
        told = network.told | config._told
        told["libraries"] = get_plugin_registry()._libraries
        told["switches"] = os.environ.get("__LUNOWUD")
        told["verbosity"] = config.profiling_verbosity.name.lower()
        told["aux_streams"] = config.max_aux_streams
        told["timing_iterations"] = config.avg_timing_iterations
        told["version"] = sys.modules[__package__].__version__
        if fault() == "file-too-large":
            resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
        data = json.dumps(told).encode().ljust(20_000) + b"\n" + network.model.SerializeToString()
        if writer.write(data) != len(data):
            return False
        if fault().startswith("SIG"):
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
            signal.raise_signal(getattr(signal, fault()))
        if fault() == "hang":
            print(f"hanging {os.getpid()}", flush=True)
            time.sleep(60)
        return fault() != "refuse"


def _check_profiles(graph, profiles):
    rule(not {x.name for x in graph.input} & {x.name for x in graph.initializer}, "input or weight")
    for profile in profiles or [{}]:
        rule(profile.keys() <= {value.name for value in graph.input}, "a profile names only inputs")
        named = {}
        for value in graph.input:
            dims = value.type.tensor_type.shape.dim
            if any(not dim.dim_value for dim in dims):
                rule(value.name in profile, f"each profile needs the dynamic input {value.name}")
                for dim, *ends in zip(dims, *profile[value.name], strict=True):
                    fixed = [dim.dim_value] * 3 if dim.dim_value else None
                    free = named.setdefault(dim.dim_param, ends) if dim.dim_param else ends
                    wanted = fixed or free
                    rule(ends == wanted, f"the profile of {value.name} contradicts the network")
