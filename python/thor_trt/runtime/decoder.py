"""A language model's graph with its state, which the plugins update in place."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence

import onnx
import torch
from torch import Tensor

from thor_trt import definitions, native
from thor_trt.contracts import Op
from thor_trt.errors import Error
from thor_trt.runtime.context import LOGIT_ROWS, PREFILL_TOKENS, next_state
from thor_trt.runtime.cuda_graphs import CapturedRunner
from thor_trt.runtime.graph_runner import GraphRunner
from thor_trt.runtime.standard_ops import TORCH_TYPES

_INPUTS = ("input_ids", "lengths", "positions", "logit_rows")


class Decoder:
    """Holds `batch` sequences of up to `capacity` tokens. Callers check the ids and the lengths."""

    def __init__(
        self,
        model: onnx.ModelProto,
        weights: Mapping[str, Tensor],
        backend: str,
        capacity: int,
        batch: int = 1,
    ) -> None:
        self.device = "cuda" if backend == "cuda" else "cpu"
        self.vocabulary: int = model.graph.output[0].type.tensor_type.shape.dim[1].dim_value
        self.state = _allocate_state(model, {"batch": batch, "capacity": capacity}, self.device)
        run_plugin = run_kernel if backend == "cuda" else run_definition
        tensors = {**weights, **self.state}
        self._run = GraphRunner(model, tensors, run_plugin, self.device, _INPUTS, ["logits"])
        self._decode: Callable[[Mapping[str, Tensor]], dict[str, Tensor]] = self._run
        self._batch = batch
        if backend == "cuda":
            self._decode = CapturedRunner(self._run)
            # Capturing runs the graph more than once, so it must come before there is a state.
            self([[0]] * batch, [1] * batch, [0] * batch, range(batch))

    def __call__(
        self,
        input_ids: Sequence[Sequence[int]],
        lengths: Sequence[int],
        positions: Sequence[int],
        logit_rows: Sequence[int],
    ) -> Tensor:
        """BF16 logits on the device. docs/qwen.md describes the inputs."""
        values = (input_ids, lengths, positions, logit_rows)
        inputs = {
            n: torch.tensor(x, dtype=torch.int32) for n, x in zip(_INPUTS, values, strict=True)
        }
        if len(input_ids[0]) == 1 and len(logit_rows) == self._batch:
            return self._decode(inputs)["logits"]
        return self._run({name: x.to(self.device) for name, x in inputs.items()})["logits"]

    def all_logits(self, tokens: Sequence[int], position: int = 0) -> Tensor:
        """Feeds one sequence that has `position` tokens so far. FP32, on the host."""
        logits = torch.empty(len(tokens), self.vocabulary)
        for start in range(0, len(tokens), LOGIT_ROWS):
            piece = tokens[start : start + LOGIT_ROWS]
            rows = self([piece], [len(piece)], [position + start], range(len(piece)))
            logits[start : start + len(piece)] = rows.cpu()
        return logits

    def last_logits(self, tokens: Sequence[int], position: int = 0) -> Tensor:
        """Likewise, but for the last token alone, and on the device."""
        for start in range(0, len(tokens), PREFILL_TOKENS):
            piece = tokens[start : start + PREFILL_TOKENS]
            logits = self([piece], [len(piece)], [position + start], [len(piece) - 1])
        return logits[0]

    def greedy(self, prompt: Sequence[int]) -> Iterator[int]:
        """The likeliest tokens after `prompt`. Each is fed only when the next is asked for."""
        tokens, position = prompt, 0
        while True:
            best, token = self.last_logits(tokens, position).max(0)
            if not best.isfinite():
                raise Error("the logits are not finite. Check the bundle with `export verify`.")
            tokens, position = [int(token)], position + len(tokens)
            yield tokens[0]


def _allocate_state(
    model: onnx.ModelProto, sizes: Mapping[str, int], device: str
) -> dict[str, Tensor]:
    state = {}
    for value in model.graph.input:
        if value.name not in _INPUTS:
            kind = value.type.tensor_type
            shape = [size.dim_value or sizes[size.dim_param] for size in kind.shape.dim]
            try:
                state[value.name] = torch.zeros(
                    shape, dtype=TORCH_TYPES[kind.elem_type], device=device
                )
            except torch.OutOfMemoryError:
                raise Error(
                    f"a context of {sizes['capacity']} tokens does not fit in the GPU's free "
                    "memory. Give a smaller max_context."
                ) from None
    return state


def _state_buffers(op: Op, inputs: Sequence[Tensor]) -> list[Tensor | None]:
    """For each output, the input whose next value it is."""
    by_output = {next_state(port): x for port, x in zip(op.inputs(), inputs, strict=True)}
    return [by_output.get(port) for port in op.outputs()]


def run_definition(op: Op, inputs: Sequence[Tensor]) -> list[Tensor]:
    pairs = zip(_state_buffers(op, inputs), definitions.run(op, inputs), strict=True)
    return [output if buffer is None else buffer.copy_(output) for buffer, output in pairs]


def run_kernel(op: Op, inputs: Sequence[Tensor]) -> list[Tensor]:
    """As `native.run`, but a state's output is its input, so the kernel must run only once."""
    buffers, device = _state_buffers(op, inputs), inputs[0].device
    if all(buffer is None for buffer in buffers):
        return native.run(op, inputs)
    kernel, views = native.node(op), [native.view(x) for x in inputs]
    layouts = zip(buffers, kernel.outputs(views), strict=True)
    outputs = [
        torch.empty(shape, dtype=getattr(torch, dtype), device=device) if buffer is None else buffer
        for buffer, (dtype, shape) in layouts
    ]
    tactic = kernel.best_tactic()
    size = kernel.workspace_bytes(tactic, views)
    workspace = torch.empty(size, dtype=torch.uint8, device=device)
    stream = torch.cuda.current_stream().cuda_stream
    results = [native.view(x) for x in outputs]
    kernel.launch(tactic, views, results, workspace.data_ptr(), size, stream)
    return outputs
