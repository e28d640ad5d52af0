"""Holds any tactic of any op to its definition."""

import math

import pytest
import torch

from tests.plugins.ops.cases import named, run_as_separate_ops
from thor_trt import definitions, library
from thor_trt.contracts import (
    GEMV_ROWS,
    Nvfp4SplitNFfn,
    ProjectedAttention,
    SparseAttention,
    VsaAttention,
)
from thor_trt.contracts.video import VideoOp
from thor_trt.definitions import sparse_attention, vsa
from thor_trt.kernels import abi, native

# The error of each arithmetic's number format on Gaussian data: one NVFP4 operand, or two in E4M3
# (attention has four). BF16's is on top of the unit in the last place that is always allowed.
OWN_ERROR = {"w4a4": 0.095, "w4a8": 0.04, "w8a8": 0.04, "fp8": 0.055, "bf16": 0.008}
TIMES_CLOSER = 4
# A value on a rounding boundary may go either way, and all that follows in its row is then rounded
# differently. So one row in a hundred may be off by the arithmetic's own error on both sides.
BOUNDARY_ROWS = 100
BOUNDARY_ROWS_PER_TILE, TILE_ROWS = 4, 128  # A bad tile must not pass as such rows.
TACTICS = ("portable", "sm90")
ATTENTION_TACTICS = (*TACTICS, "sm110")
THOR_GEMM_TACTICS = ("sm110", "sm110_256x128", "sm110_128x128")
GEMM_TACTICS = (*TACTICS, *THOR_GEMM_TACTICS)
MOST_EMULATED_BYTES = 1 << 27  # Of a case's inputs.
TOKEN_COUNTS = (1, 9, 17, 33, 63, 65, 129, 14040)
GUARD_BYTES = 4096
POISON = 0xFF  # NaN in FP32, BF16 and E4M3; -1 in INT32.
# Of an op that chooses blocks: its scores, and its definition with the choice given.
SELECTING = {
    SparseAttention: (sparse_attention.selection_scores, sparse_attention.sparse_attention),
    VsaAttention: (vsa.selection_scores, vsa.vsa_attention),
}


def assert_close(actual, expected, arithmetic, residual=0):
    """Per row and per column, so that no local fault hides in an overall norm."""
    assert actual.shape == expected.shape and actual.dtype == expected.dtype
    assert actual.isfinite().all(), "the output is not finite"
    expected = expected.float()
    error = ((actual - expected).abs() - expected.abs() / 128).clamp(min=0).flatten(0, -2)
    signal = (expected - residual).flatten(0, -2)

    def rms(x, axis):
        return x.double().square().mean(axis).sqrt()

    def limit(samples):
        return OWN_ERROR[arithmetic] / TIMES_CLOSER * (1 + 3 / math.sqrt(samples))

    rows, columns = error.shape
    row_sizes = rms(signal, 1).clamp(min=1e-30)
    by_row = rms(error, 1) / row_sizes
    worst = f"row {int(by_row.argmax())} of {rows} is off by {by_row.max():.4f}"
    off = torch.nn.functional.pad(by_row > limit(columns), (0, -rows % TILE_ROWS))
    assert off.sum() <= round(rows / BOUNDARY_ROWS), worst
    assert off.view(-1, TILE_ROWS).sum(1).max() <= BOUNDARY_ROWS_PER_TILE, worst
    assert by_row.max() <= 2 * OWN_ERROR[arithmetic], worst

    scale = row_sizes.float().unsqueeze(1)
    by_column = rms(error / scale, 0) / rms(signal / scale, 0).clamp(min=1)
    worst = f"column {int(by_column.argmax())} of {columns} is off by {by_column.max():.4f}"
    assert by_column.max() <= limit(rows), worst


def assert_best_blocks(blocks, scores, kept):
    """`blocks` lists the top `kept` of `scores` in ascending order, up to FP32 rounding."""
    count = scores.shape[-1]
    kept = count if kept <= 0 else min(kept, count)
    chosen = blocks[..., :kept].long()
    assert (blocks[..., kept:] == -1).all()
    assert (chosen >= 0).all() and (chosen < count).all() and (chosen.diff() > 0).all()
    threshold = scores.topk(kept).values[..., -1:]
    slack = 1e-4 * scores.abs().amax(-1, keepdim=True) + 1e-6
    assert (scores.gather(-1, chosen) >= threshold - slack).all()
    assert (scores.scatter(-1, chosen, -math.inf) <= threshold + slack).all()


def assert_matches(op, inputs, outputs, arithmetic):
    tensors = named(op, inputs)
    if isinstance(op, ProjectedAttention) and arithmetic == "w4a8":
        return assert_equals_separate_ops(op, tensors, outputs[0])
    if getattr(op, "output_blocks", 0):
        scores, define = SELECTING[type(op)]
        assert_best_blocks(outputs[1], scores(op, tensors), int(tensors["kept_blocks"]))
        expected = define(op, tensors, arithmetic, outputs[1])
    else:
        expected = definitions.run(op, inputs, arithmetic)
    if arithmetic == "exact":
        for name, actual, wanted in zip(op.outputs(), outputs, expected, strict=True):
            assert actual.shape == wanted.shape and same_bits(actual, wanted), f"{name} differs"
        return
    if isinstance(op, Nvfp4SplitNFfn):
        # Rounding the hidden values turns the first GEMM's tiny differences into about 0.012, so
        # both arithmetics are held to NVFP4's error.
        assert_close(outputs[0], expected[0], "w4a4", tensors["x"])
    elif isinstance(op, VideoOp):  # Its residual is small, and may be a ring or another size.
        for actual, wanted in zip(outputs, expected, strict=True):
            assert_close(actual, wanted, arithmetic)
    elif isinstance(op, ProjectedAttention):
        assert_close(outputs[0], expected[0], "w4a4", tensors.get("residual", tensors["x"]))
    else:
        assert_close(outputs[0], expected[0], arithmetic, tensors.get("residual", 0))


def assert_equals_separate_ops(op, tensors, y):
    """Each of them is held to its definition. In a chain, Hopper's short sums drift by 0.04."""
    # The op quantises even a few rows. FusedLinear takes the same kernels just past GEMV_ROWS.
    copies = GEMV_ROWS // y.shape[:-1].numel() + 1
    batched = tensors.keys() & {"x", "residual", "context", "modulation"}
    tensors = tensors | {name: torch.cat([tensors[name]] * copies) for name in batched}

    def run(step, inputs):
        return native.run(step, [x.cuda() for x in inputs], find_tactic(step, "sm90"))

    expected = run_as_separate_ops(op, tensors, run)[: len(y)]
    assert same_bits(y.cuda(), expected), "it differs from the separate ops"


def is_emulated():
    return hasattr(abi.load(library.find("kernels")), "thor_trt_internal_is_emulated")


def require_gpu_for(tactic_name):
    capability = (11, 0) if is_emulated() else torch.cuda.get_device_capability()
    if tactic_name.startswith("sm90") and capability != (9, 0):
        pytest.skip("needs a Hopper GPU, and the library that is not emulated")
    if tactic_name.startswith("sm110") and capability != (11, 0):
        pytest.skip("needs a Thor, or the emulated library on Hopper (docs/develop/emulation.md)")


def skip_if_too_slow(tactic, inputs):
    if (
        tactic.name != "portable"
        and is_emulated()
        and sum(x.nbytes for x in inputs) > MOST_EMULATED_BYTES
    ):
        pytest.skip("too large to emulate")


def find_tactic(op, name):
    require_gpu_for(name)
    return next(tactic for tactic in native.node(op).tactics if tactic.name == name)


class GuardedLaunch:
    """One op whose every buffer starts as NaN and lies between poisoned guards."""

    def __init__(self, op, inputs, tactic):
        self.node, self.tactic, self._buffers = native.node(op), tactic, []
        self.inputs = [self._guarded_copy(x) for x in inputs]
        views = [native.view(x) for x in self.inputs]
        outputs = self.node.outputs(views)
        self.outputs = [self._allocate(shape, getattr(torch, dtype)) for dtype, shape in outputs]
        self.workspace = self._allocate([self.node.workspace_bytes(tactic, views)], torch.uint8)

    def _allocate(self, shape, dtype):
        size = math.prod(shape) * dtype.itemsize + 2 * GUARD_BYTES
        self._buffers.append(torch.full((size,), POISON, dtype=torch.uint8, device="cuda"))
        return self._buffers[-1][GUARD_BYTES:-GUARD_BYTES].view(dtype).view(*shape)

    def _guarded_copy(self, x):
        """With the same strides and alignment, and poison in the gaps."""
        start = x.data_ptr() % 16 // x.itemsize
        last = sum((size - 1) * stride for size, stride in zip(x.shape, x.stride(), strict=True))
        memory = self._allocate([start + last + 1], x.dtype)[start:]
        return memory.as_strided(x.shape, x.stride()).copy_(x)

    def __call__(self):
        inputs, outputs = ([native.view(x) for x in side] for side in (self.inputs, self.outputs))
        workspace = self.workspace.data_ptr(), len(self.workspace)
        stream = torch.cuda.current_stream().cuda_stream
        self.node.launch(self.tactic, inputs, outputs, *workspace, stream)

    def assert_guards_intact(self):
        for buffer in self._buffers:
            guards = torch.cat((buffer[:GUARD_BYTES], buffer[-GUARD_BYTES:]))
            assert (guards == POISON).all(), "a kernel wrote outside its buffer"


def same_bits(a, b):
    return torch.equal(a.contiguous().view(torch.uint8), b.contiguous().view(torch.uint8))


def run_guarded(op, inputs, tactic):
    skip_if_too_slow(tactic, inputs)
    launch = GuardedLaunch(op, inputs, tactic)
    launch()
    first = [output.clone() for output in launch.outputs]
    launch()
    launch.assert_guards_intact()
    assert all(map(same_bits, first, launch.outputs)), "a second launch gave other bits"
    assert all(map(same_bits, inputs, launch.inputs)), "a kernel changed an input"
    return first


def check(case, tactic_name):
    op, inputs = case
    tactic = find_tactic(op, tactic_name)
    outputs = run_guarded(op, inputs, tactic)
    assert_matches(op, inputs, outputs, tactic.arithmetic)
    return outputs


def check_company(case, tactic_name, per_row=("x", "residual")):
    """Each row of a decode step, [GEMV_ROWS, 1, C], has the same bits in any part of the batch."""
    op, tactic, tensors = case[0], find_tactic(case[0], tactic_name), named(*case)

    def run(rows):
        inputs = [x[rows] if name in per_row else x for name, x in tensors.items()]
        return native.run(op, inputs, tactic)[0]

    whole, generator = run(slice(None)), torch.Generator().manual_seed(0)
    for size in 1, 2, 3, 8, 9, 16, 17, 25, GEMV_ROWS:
        rows = torch.randperm(GEMV_ROWS, generator=generator)[:size].tolist()
        assert same_bits(run(rows), whole[rows]), f"a batch of {size} has other bits"


def check_last_rows(case, tactic_name, rows=300):
    """For an op that treats rows alike, at a size where the whole definition would be slow."""
    op, inputs = case
    tactic = find_tactic(op, tactic_name)
    skip_if_too_slow(tactic, inputs)
    (y,) = native.run(op, inputs, tactic)
    assert_matches(op, [inputs[0][:, -rows:], *inputs[1:]], [y[:, -rows:]], tactic.arithmetic)


def check_replay(case, new_case, tactic_name, compare=assert_matches):
    """Captures `case` in a CUDA graph, and replays it on the data of `new_case`."""
    (op, inputs), (_, new_inputs) = case, new_case
    launch = GuardedLaunch(op, inputs, find_tactic(op, tactic_name))
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        launch()
    graph.replay()
    for target, source in zip(launch.inputs, new_inputs, strict=True):
        target.copy_(source)
    graph.replay()
    launch.assert_guards_intact()
    compare(op, new_inputs, launch.outputs, launch.tactic.arithmetic)
