"""One token of `GatedDeltaNet`, against a copy of its state; and with drafts, against without."""

from __future__ import annotations

from collections.abc import Iterator

from benchmarks.common.floors import moving, plugin_demand, with_floor
from benchmarks.common.row import Row
from benchmarks.common.timing import Work, copy_moving, relative_error, require_gpu
from benchmarks.qwen.stateful_layers import DELTA_HEADS, DELTA_LAYERS, compare_layers
from benchmarks.runner.gpu import reserve_memory
from benchmarks.runner.link import reported
from tests.plugins.ops import stateful
from tests.plugins.ops.cases import named
from tests.plugins.ops.gated_delta_net_cases import delta_case, drafts_case
from thor_trt import definitions

DRAFTS, ACCEPTED = 3, 2


def measure(name: str, batch: int) -> Row:
    reserve_memory(8)
    case = delta_case([1] * batch, heads=DELTA_HEADS, device="cuda")
    (y, _, state), expected = stateful.run_in_place(case), definitions.run(*case)
    error = max(relative_error(y, expected[0], 1e-3), relative_error(state, expected[2], 1e-5))
    ours = [stateful.in_place_launch(*case) for _ in range(DELTA_LAYERS)]
    copies = [copy_moving(2 * state.nbytes) for _ in range(DELTA_LAYERS)]
    row = compare_layers(name, ours, "a copy of the state", copies, error)
    return with_floor(row, plugin_demand(*case) + moving(*case[1][:2], y))


def steps(batch: int, drafts: int, accepted: int) -> tuple[list[Work], float]:
    """One for each layer, and their error. Each call accepts so many of the last one's drafts."""
    rows = [1 + drafts] * batch, [accepted] * batch
    op, inputs = case = drafts_case(*rows, heads=DELTA_HEADS, device="cuda")
    (y, _, state, _), expected = stateful.run_in_place(case), definitions.run(*case)
    error = max(relative_error(y, expected[0], 1e-3), relative_error(state, expected[2], 1e-5))
    launches = [stateful.in_place_launch(*case) for _ in range(DELTA_LAYERS)]
    positions = named(op, inputs)["positions"]
    for launch in launches:
        launch.inputs[list(op.inputs()).index("positions")] = positions
    return [*launches[:-1], lambda: (launches[-1](), positions.add_(1 + accepted))], error


def measure_drafts(name: str, batch: int) -> Row:
    reserve_memory(8)
    (ours, error), (plain, _) = steps(batch, DRAFTS, ACCEPTED), steps(batch, 0, 0)
    return compare_layers(name, ours, "one token without drafts", plain, error)


@reported
def run() -> Iterator[Row]:
    require_gpu()
    yield measure("deltanet_decode", 32)
    yield measure("deltanet_decode_batch_1", 1)
    yield measure_drafts("deltanet_verify", 8)
    yield measure_drafts("deltanet_verify_batch_1", 1)
