"""`GatedDeltaNet` verifies drafts and takes them back. The yardstick is plain decoding."""

import dataclasses

import pytest
import torch

from tests.plugins.ops import harness, stateful
from tests.plugins.ops.cases import named, ordered
from tests.plugins.ops.gated_delta_net_cases import drafts_case
from tests.plugins.ops.stateful import changed, on_both_devices, relative_error
from tests.support.gpu import needs_gpu
from thor_trt import Error, definitions
from thor_trt.contracts import GatedDeltaNet
from thor_trt.kernels import native

STATES = ("conv_state", "state", "records")


class Text:
    """Feeds parts of one row's tokens, from states full of NaN."""

    def __init__(self, device, heads=(2, 4)):
        self.op, inputs = drafts_case((60,), (0,), heads=heads, device=device)
        self.tensors = named(self.op, inputs)
        for name in STATES:
            self.tensors[name].fill_(torch.nan)

    def feed(self, start, right, wrong=0, padding=0):
        """The outputs of the `right` tokens from `start`, which `wrong` drafts follow."""
        call = {}
        for name in "x", "gates":
            rows = self.tensors[name][:, start : start + right + wrong + padding].clone()
            rows[:, right:] *= -1
            rows[:, right + wrong :] = torch.nan
            call[name] = rows
        for name, value in {"lengths": right + wrong, "positions": start}.items():
            call[name] = torch.full_like(self.tensors[name], value)
        y, *states = stateful.run(ordered(self.op, self.tensors | call))
        self.tensors |= dict(zip(STATES, states, strict=True))
        assert not y[:, right + wrong :].any()
        return y[:, :right]

    def committed(self):
        return self.tensors["conv_state"][1, :3], self.tensors["state"][1]


def check_against_plain_decoding(device, heads):
    # (right, wrong, padding): all, none and some are accepted, before each size of step.
    steps = [(4, 0, 0), (1, 3, 0), (2, 2, 0), (1, 0, 0), (8, 0, 0), (3, 1, 4), (2, 0, 1), (5, 3, 0)]
    drafting, plain, start = Text(device, heads), Text(device, heads), 0
    for right, wrong, padding in [*steps, (1, 0, 0)]:
        expected = torch.cat([plain.feed(start + i, 1) for i in range(right)], 1)
        assert torch.equal(drafting.feed(start, right, wrong, padding), expected)
        start += right
    assert all(map(torch.equal, drafting.committed(), plain.committed()))


@on_both_devices
def test_verified_tokens_have_the_bits_of_plain_decoding(device):
    check_against_plain_decoding(device, (2, 4))


@needs_gpu
@pytest.mark.parametrize("heads", [(16, 48), (64, 128), (2, 10)], ids=str)
def test_so_they_have_in_each_shape_of_block(heads):
    check_against_plain_decoding("cuda", heads)


@on_both_devices
@pytest.mark.parametrize("right", [1, 3, 8])
def test_a_prefill_goes_on_from_the_accepted_drafts(device, right):
    drafting, plain = Text(device), Text(device)
    drafting.feed(0, right, 8 - right)
    for start in range(right):
        plain.feed(start, 1)
    for start, count in (right, 9), (right + 9, 1):  # The second must find no drafts left.
        assert torch.equal(drafting.feed(start, count), plain.feed(start, count))


@on_both_devices
@pytest.mark.parametrize("tokens", [1, 4, 9])
def test_a_new_owner_sees_no_drafts_of_the_last(device, tokens):
    used = Text(device)
    used.feed(0, 1, 7)
    new = Text(device)
    for start, count in (0, tokens), (tokens, 2):
        assert torch.equal(used.feed(start, count), new.feed(start, count))


@on_both_devices
def test_drafts_compute_the_rule_of_the_op_without_them(device):
    text = Text(device)
    y = torch.cat([text.feed(start, 5, 3) for start in (0, 5, 10)], 1)
    op = dataclasses.replace(text.op, max_drafts=0)
    whole = {name: text.tensors[name][:, :15] for name in ("x", "gates")}
    whole |= {"conv_state": text.tensors["conv_state"][:, :3]}
    whole |= {name: text.tensors[name] * 0 + x for name, x in (("lengths", 15), ("positions", 0))}
    harness.assert_close(y, definitions.run(*ordered(op, text.tensors | whole))[0], "bf16")


@on_both_devices
@pytest.mark.parametrize("tokens", [1, 4, 9])
def test_a_padding_row_keeps_its_drafts(device, tokens):
    case = drafts_case((0, tokens), (2, 2), device=device)
    y, *after = stateful.run(case)
    assert not y[0].any()
    for name, state in zip(STATES, after, strict=True):
        assert torch.equal(state[::2], named(*case)[name][::2])


@needs_gpu
@pytest.mark.parametrize(("tokens", "drafts"), [(1, 7), (2, 7), (4, 3), (8, 7), (20, 3)])
@pytest.mark.parametrize("batch", [1, 2, 9])  # On an H100, each has another shape of block.
def test_the_kernels_match_the_definition(drafts, tokens, batch):
    lengths = [1 + (tokens - 1 - row) % tokens for row in range(batch)]
    accepted = [(2 + row) % 10 - 1 for row in range(batch)]  # Also too few and too many.
    case = drafts_case(lengths, accepted, tokens, drafts, heads=(16, 32), device="cuda")
    outputs, expected = harness.run_guarded(*case, native.tactic(case[0])), definitions.run(*case)
    harness.assert_close(outputs[0], expected[0], "bf16")
    assert torch.equal(outputs[1], expected[1])
    assert relative_error(outputs[2], expected[2]) < (1e-5 if tokens <= 1 + drafts else 2e-3)
    assert relative_error(outputs[3], expected[3]) < 1e-5
    assert all(map(harness.same_bits, stateful.run_in_place(case), outputs))


@needs_gpu
def test_graph_replay_with_other_drafts():
    second = drafts_case((1, 4), (0, 3), seed=1, device="cuda")
    harness.check_replay(drafts_case(device="cuda"), second, "portable")


def test_what_the_kernels_cannot_take_is_refused(host_node):
    with pytest.raises(Error, match="max_drafts is 8; it must be 0 to 7"):
        host_node(GatedDeltaNet(has_slots=1, max_drafts=8))
    with pytest.raises(Error, match="max_drafts needs has_slots"):
        host_node(GatedDeltaNet(max_drafts=1))
    op, inputs = changed(drafts_case(), records=torch.empty(3, 4, 7, 128))
    with pytest.raises(Error, match=r"it must be \[3, 4, 15, 128\]"):
        host_node(op).outputs([native.view(x) for x in inputs])
