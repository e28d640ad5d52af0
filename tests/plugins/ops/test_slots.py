"""Both stateful ops on a pool of states. The yardstick is the same op with a state for each row."""

import pytest
import torch

from tests.plugins.ops import harness, stateful
from tests.plugins.ops.cases import named
from tests.plugins.ops.gated_attention_cases import gated_attention_case
from tests.plugins.ops.gated_delta_net_cases import delta_case
from tests.plugins.ops.stateful import changed, on_both_devices, pooled
from tests.support.gpu import needs_gpu
from thor_trt import Error, definitions
from thor_trt.kernels import native

each_op = pytest.mark.parametrize("make", [delta_case, gated_attention_case])
each_path = pytest.mark.parametrize("tokens", [1, 5, 9])
ROWS = ("x", "gates", "lengths", "positions", "slots")


def results(case):
    """On a GPU, in place too."""
    outputs = stateful.run(case)
    if outputs[0].is_cuda:
        assert all(map(harness.same_bits, stateful.run_in_place(case), outputs))
    return outputs


def states(case):
    return [named(*case)[name] for name in stateful.state_names(case[0])]


def only(case, rows):
    tensors = named(*case)
    return changed(case, **{name: tensors[name][rows] for name in ROWS if name in tensors})


@on_both_devices
@each_op
@each_path
@pytest.mark.parametrize(("slots", "pool"), [((2, 0, 1), 3), ((5, 1, 3), 7)])
def test_a_row_updates_its_slot_and_no_other(device, make, tokens, slots, pool):
    plain = make((tokens, 1, tokens), (7, 40, 0), device=device)
    case = pooled(plain, slots, pool)
    y, *after = results(case)
    expected, *wanted = stateful.run_in_place(plain) if y.is_cuda else stateful.run(plain)
    assert torch.equal(y, expected)
    others = [slot for slot in range(pool) if slot not in slots]
    for state, rows in zip(after, wanted, strict=True):
        assert torch.equal(state[list(slots)], rows) and state[others].isnan().all()


@on_both_devices
@each_op
@each_path
@pytest.mark.parametrize(("length", "slot"), [(0, 0), (0, 1), (0, 2), (0, -1), (1, -1), (1, 3)])
def test_a_padding_row_changes_nothing(device, make, tokens, length, slot):
    case = pooled(make((length, tokens), (0, 9), tokens, device=device), (2, 1), 3)
    named(*case)["slots"][0] = slot
    named(*case)["x"][0] = torch.nan
    (y, *after), (alone, *wanted) = results(case), results(only(case, [1]))
    assert torch.equal(y[1:], alone) and not y[0].any()
    assert all(map(harness.same_bits, after, wanted))
    assert all(torch.equal(a[2], b[2]) for a, b in zip(after, states(case), strict=True))


@needs_gpu
@pytest.mark.parametrize("batch", [2, 9, 32])
@pytest.mark.parametrize(
    ("make", "sizes"),
    [
        (delta_case, {"heads": (16, 32)}),
        (gated_attention_case, {"heads": (16, 2), "capacity": 9000}),
    ],
)
def test_a_decode_row_has_the_same_bits_in_any_company(make, sizes, batch):
    positions = [(1000 + 2777 * row) % 9000 for row in range(batch)]
    slots = [7 * row % 33 for row in range(batch)]
    case = pooled(make([1] * batch, positions, device="cuda", **sizes), slots, 33)
    y, *after = stateful.run(case)
    harness.assert_close(y, definitions.run(*case)[0], "bf16")
    for row in 0, batch // 2, batch - 1:
        alone, *wanted = stateful.run(only(case, [row]))
        assert torch.equal(y[row], alone[0])
        assert all(
            torch.equal(a[slots[row]], b[slots[row]]) for a, b in zip(after, wanted, strict=True)
        )


@needs_gpu
@each_op
@each_path
def test_graph_replay_with_other_slots(make, tokens):
    first = pooled(make((tokens, 0), (0, 4), device="cuda"), (0, 1), 2)
    second = pooled(make((1, tokens), (4, 9), seed=1, device="cuda"), (1, 0), 2)
    harness.check_replay(first, second, "portable")


@each_op
def test_slots_and_states_must_agree_in_size(host_node, make):
    case = pooled(make(), (1,), 3)
    last = stateful.state_names(case[0])[-1]
    for changes, message in (
        ({"slots": torch.zeros(2)}, r"slots is \[2\]"),
        ({last: named(*case)[last][:2]}, r"it must be \[3, "),
    ):
        op, inputs = changed(case, **changes)
        with pytest.raises(Error, match=message):
            host_node(op).outputs([native.view(x) for x in inputs])
