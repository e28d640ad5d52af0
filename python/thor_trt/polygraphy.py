"""A bundle's parts as Polygraphy runners. It needs the extra `polygraphy`."""

from __future__ import annotations

import os
import time
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from polygraphy.backend.base import BaseRunner
from polygraphy.common import TensorMetadata

from thor_trt.errors import Error
from thor_trt.runtime.host_arrays import BFLOAT16
from thor_trt.runtime.loading import open_backend

__all__ = ["PartRunner"]


class PartRunner(BaseRunner):
    """One part on one backend, with the inputs of its ONNX file. It is loaded while active.

    `sizes` gives dynamic sizes by name, for Polygraphy's data loader. `outputs` are those to
    compare, by default all. BF16 appears as FP32, since Polygraphy's NumPy side has no BF16.
    """

    def __init__(
        self,
        folder: str | os.PathLike[str],
        part: str,
        backend: str,
        *,
        sizes: Mapping[str, int] | None = None,
        outputs: Sequence[str] | None = None,
        name: str | None = None,
    ) -> None:
        super().__init__(name=name, prefix=f"thor-trt-{backend}")
        self._folder, self._part, self._backend_name = folder, part, backend
        self._sizes, self._outputs = dict(sizes or {}), outputs

    def activate_impl(self) -> None:
        _, backend = open_backend(self._folder, self._backend_name)
        graph = backend.open(self._part)
        known = {size for port in graph.inputs.values() for size in port.shape}
        if unknown := self._sizes.keys() - known:
            names = ", ".join(sorted(size for size in known if isinstance(size, str))) or "none"
            raise Error(f"{self._part} has no dynamic size {min(unknown)!r}; it has {names}.")
        backend.close_with(self)
        self._graph = graph

    def get_input_metadata_impl(self) -> TensorMetadata:
        metadata = TensorMetadata()
        for name, port in self._graph.inputs.items():
            shape = [self._sizes.get(x, x) if isinstance(x, str) else x for x in port.shape]
            metadata.add(name, _widened(port.dtype), shape)
        return metadata

    def infer_impl(self, feed_dict: Mapping[str, Any]) -> OrderedDict[str, np.ndarray]:
        start = time.perf_counter()
        results = self._graph.run(feed_dict, self._outputs)
        self._graph.backend.synchronize()
        self.inference_time = time.perf_counter() - start
        return OrderedDict((name, np.asarray(x, _widened(x.dtype))) for name, x in results.items())

    def deactivate_impl(self) -> None:
        self._graph.backend.close(self._part)
        del self._graph


def _widened(dtype: np.dtype) -> np.dtype:
    return np.dtype(np.float32) if dtype == BFLOAT16 else dtype
