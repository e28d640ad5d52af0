"""The first block of a Wan graph, at any size."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence

import onnx
import torch
from torch import Tensor

from benchmarks.common.floors import Demand, Meter, moving
from benchmarks.common.timing import randn, relative_error
from benchmarks.wan.sampled_attention import defined_rows, sampled_attention
from benchmarks.wan.wan_sizes import TEXT_TOKENS, WIDTH
from export.surgery.plan import Plan
from export.wan.options import Attention
from export.wan.source.config import DEFAULTS
from export.wan.transformer.graph import build_plan
from thor_trt import definitions
from thor_trt.bundle.migrations import migrate
from thor_trt.kernels import native
from thor_trt.runtime.eager.graph_runner import GraphRunner, RunPlugin

LIMIT = 0.2  # Against the same weights with unrounded activations; NVFP4 adds 0.095 a layer.
run_exactly = functools.partial(definitions.run, arithmetic="exact")


def nvfp4_plan(blocks: int, attention: Attention = "fp8") -> Plan:
    plan = build_plan(
        {**DEFAULTS, "num_layers": blocks},
        precision="nvfp4",
        attention=attention,
        per_frame_timestep=False,
        plugins=True,
        has_gate=attention == "vsa",
    )
    migrate(plan.model.graph)  # As every backend does, so the nodes are those that take a LoRA.
    return plan


class Block:
    """Calling it runs the kernels on random inputs."""

    def __init__(
        self, model: onnx.ModelProto, weights: Mapping[str, Tensor], grid: Sequence[int], kept: int
    ) -> None:
        self._model, self._weights = model, weights
        self.x, self.text = randn(1, *grid, WIDTH), randn(1, TEXT_TOKENS, WIDTH)
        self.modulation = randn(1, 6, WIDTH) / 10
        self._inputs = {
            "stream.0": self.x,
            "context": self.text,
            "modulation": self.modulation.float().unsqueeze(1),
            "kept_blocks": torch.tensor([kept], dtype=torch.int32, device="cuda"),
        }
        self._ours = self._bound(native.run)

    def __call__(self) -> Tensor:
        return self._ours()

    def error(self) -> float:
        """Of what the block adds to its input."""
        return relative_error(self() - self.x, self._bound(run_exactly)() - self.x, LIMIT)

    def sampled_error(self) -> float:
        """Much quicker. The reference's products are in TF32, which adds about 0.0003."""
        precision = torch.get_float32_matmul_precision()
        torch.set_float32_matmul_precision("high")
        try:
            with sampled_attention():
                expected = self._bound(run_exactly)() - self.x
        finally:
            torch.set_float32_matmul_precision(precision)
        return relative_error(*defined_rows(self() - self.x, expected), LIMIT)

    def demand(self) -> Demand:
        meter = Meter()
        y = self._bound(meter)()
        return meter.demand + moving(self.x, self.text, y)

    def _bound(self, run_plugin: RunPlugin) -> Callable[[], Tensor]:
        inputs = self._inputs
        runner = GraphRunner(
            self._model, self._weights, run_plugin, "cuda", list(inputs), ["stream.1"]
        )
        return lambda: runner(inputs)["stream.1"]
