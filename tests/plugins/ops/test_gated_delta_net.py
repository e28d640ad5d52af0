import pytest
import torch

from tests.plugins.ops import harness, stateful
from tests.plugins.ops.cases import named
from tests.plugins.ops.gated_delta_net_cases import HARD_RULES, delta_case, plain_case, set_rule
from tests.plugins.ops.stateful import changed, on_both_devices, relative_error
from tests.support.gpu import needs_gpu
from thor_trt import Error, definitions
from thor_trt.contracts import GatedDeltaNet
from thor_trt.kernels import native

# The state's error, for each head. Prefill multiplies in FP16, and decode in FP32.
CHUNKED_ERROR, RECURRENT_ERROR = 2e-3, 1e-5


def assert_same_results(actual, expected, limit=CHUNKED_ERROR):
    harness.assert_close(actual[0], expected[0], "bf16")
    assert torch.equal(actual[1], expected[1])
    errors, sizes = (x.norm(dim=(2, 3)) for x in (actual[2] - expected[2], expected[2]))
    assert (errors <= limit * sizes).all(), f"a state is off by {(errors / sizes).max():.2g}"


def check(case):
    outputs = harness.run_guarded(*case, native.tactic(case[0]))
    limit = RECURRENT_ERROR if outputs[0].shape[1] == 1 else CHUNKED_ERROR
    assert_same_results(outputs, definitions.run(*case), limit)
    assert all(map(harness.same_bits, stateful.run_in_place(case), outputs))


@needs_gpu
@pytest.mark.parametrize("tokens", [1, 2, 3, 9, 63, 64, 65, 129, 1000])
def test_token_counts(tokens):
    check(delta_case((tokens, tokens), (0, 9), device="cuda", gates_offset=3))


@needs_gpu
@pytest.mark.parametrize("tokens", [1, 200])
@pytest.mark.parametrize("heads", [(1, 1), (16, 16), (16, 32), (16, 48), (16, 64)], ids=str)
@pytest.mark.parametrize("batch", [1, 2, 7, 9])  # These also choose each shape of block.
def test_heads_and_batches(tokens, heads, batch):
    lengths = [max(1, tokens - 23 * i) for i in range(batch)]
    check(delta_case(lengths, heads=heads, device="cuda"))


@needs_gpu
@pytest.mark.parametrize("tokens", [1, 70])
def test_lengths_and_positions_are_clamped(tokens):
    lengths, positions = (0, -5, 2**31 - 1, 1, 0, 2), (3, 2**31 - 1, -(2**31), 1, 0, 1)
    check(delta_case(lengths, positions, tokens, device="cuda"))


@needs_gpu
@pytest.mark.parametrize("tokens", [1, 70])
def test_the_gates_may_be_columns_of_x(tokens):
    op, inputs = case = delta_case((tokens, tokens), device="cuda")
    both = torch.cat(inputs[:2], 2)
    joined = GatedDeltaNet(op.key_heads, op.value_heads, gates_offset=inputs[0].shape[2])
    outputs = native.run(joined, [both, both, *inputs[2:]])
    assert all(map(harness.same_bits, outputs, stateful.run(case)))


@needs_gpu
@pytest.mark.parametrize("tokens", [64, 130])
@pytest.mark.parametrize("change", HARD_RULES)
def test_hard_rules(change, tokens):
    case = plain_case(tokens, device="cuda")
    change(case)
    check(case)
    steps = stateful.run_in_pieces(case, [1] * tokens)
    assert_same_results(steps, definitions.run(*case), RECURRENT_ERROR)


@needs_gpu
def test_4096_single_steps_keep_a_slow_decay():
    case = plain_case(4096, heads=(1, 2), device="cuda")
    set_rule(case, g=-1e-3, beta=0.02)
    expected = definitions.run(*case)
    # A 16-bit state would be off by 4e-3 or more.
    assert_same_results(stateful.run_in_pieces(case, [1] * 4096), expected, RECURRENT_ERROR)
    assert_same_results(stateful.run(case), expected)


@on_both_devices
@pytest.mark.parametrize("sizes", [(3, 2), (1, 2, 2), (63, 67), (64, 66), (65, 65)], ids=str)
@pytest.mark.parametrize("position", [0, 7])
def test_cuts_do_not_matter(device, sizes, position):
    case = delta_case((sum(sizes),), (position,), device=device)
    assert_same_results(stateful.run_in_pieces(case, sizes), stateful.run(case))


@on_both_devices
def test_a_short_prompt_ignores_its_neighbour_and_its_padding(device):
    both = delta_case((2, 70), (0, 0), device=device)
    tensors = named(*both)
    tensors["x"][0, 2:] = tensors["gates"][0, 2:] = torch.nan
    first = {name: tensors[name][:1] for name in ("conv_state", "state", "lengths", "positions")}
    alone = changed(both, x=tensors["x"][:1, :2], gates=tensors["gates"][:1, :2], **first)
    y, conv_state, state = stateful.run(both)
    assert all(map(torch.equal, (y[:1, :2], conv_state[:1], state[:1]), stateful.run(alone)))
    assert not y[0, 2:].any() and y[1].isfinite().all()


@on_both_devices
@pytest.mark.parametrize("tokens", [1, 5])
def test_a_one_token_prompt_into_a_slot_full_of_nan(device, tokens):
    case = delta_case((1,), (0,), tokens, device=device)

    def run_from(value, position):
        tensors = named(*case)
        states = {name: torch.full_like(tensors[name], value) for name in ("conv_state", "state")}
        return stateful.run(changed(case, positions=tensors["positions"] + position, **states))

    assert all(map(torch.equal, run_from(torch.nan, 0), run_from(0, 1)))


@needs_gpu
@pytest.mark.parametrize("tokens", [1, 130])
def test_graph_replay_with_other_lengths(tokens):
    first = delta_case((tokens, 0), (0, 4), device="cuda")
    harness.check_replay(first, delta_case((1, tokens), (4, 0), seed=1, device="cuda"), "portable")


@needs_gpu
def test_last_state_past_2_to_the_31_elements():
    one, batch = delta_case((1,), heads=(16, 32), device="cuda"), 4100
    rows = ("x", "gates", "conv_state", "state", "lengths", "positions")
    many = {n: torch.cat([x] * batch) if n in rows else x for n, x in named(*one).items()}
    outputs = stateful.run_in_place((one[0], list(many.values())))
    assert relative_error(outputs[2][-1:], definitions.run(*one)[2]) < RECURRENT_ERROR


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"x": (1, 9, 1528)}, "needs 1536 or more"),
        ({"x": (1, 0, 1536)}, "at least 1 token"),
        ({"gates": (1, 9, 7)}, r"\[1, 9, at least 8\]"),
        ({"conv_weight": (1024, 3)}, r"it must be \[1024, 4\]"),
        ({"conv_state": (1, 1024, 3)}, r"it must be \[1, 3, 1024\]"),
        ({"state": (1, 4, 64, 64)}, r"it must be \[1, 4, 128, 128\]"),
        ({"lengths": (2,)}, r"lengths is \[2\]"),
    ],
)
def test_unsupported_shapes_are_refused(host_node, changes, message):
    case = delta_case()
    op, inputs = changed(case, **{name: torch.empty(shape) for name, shape in changes.items()})
    with pytest.raises(Error, match=message):
        host_node(op).outputs([native.view(x) for x in inputs])


def test_uneven_groups_are_refused(host_node):
    with pytest.raises(Error, match="key_heads is 3; it must divide value_heads"):
        host_node(GatedDeltaNet(key_heads=3, value_heads=4))
