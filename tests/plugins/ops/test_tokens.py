"""`SampleTokens` and `DraftTokens`. tests/chat/test_sampling.py holds the first to transformers."""

import pytest
import torch

from tests.plugins.ops import harness
from tests.plugins.ops.cases import named
from tests.plugins.ops.tokens_cases import draft_case, out_of_range, sample_case
from tests.support.gpu import needs_gpu
from thor_trt import definitions
from thor_trt.kernels import native


def outputs_of(case):
    op, inputs = case
    return {x: y.tolist() for x, y in zip(op.outputs(), definitions.run(op, inputs), strict=True)}


def test_a_step_gives_the_tokens_of_single_steps_until_a_draft_is_wrong():
    def no_stops(tensors):
        tensors["stops"][:] = -1

    op, inputs = sample_case(7, 4, edit=no_stops)
    step, single = outputs_of((op, inputs)), named(op, inputs)
    assert step["counts"] == [1, 2, 3, 4, 1, 2, 3]
    for index in range(4):
        rows = {x: single[x][:, index : index + 1] for x in ("logits", "input_ids", "uniforms")}
        tokens, *_, positions, history = definitions.run(op, list((single | rows).values()))
        single |= {"positions": positions, "history": history}
        for row, count in enumerate(step["counts"]):
            assert step["tokens"][row][index] == (tokens[row, 0] if index < count else 0)


@pytest.mark.parametrize(
    ("known", "expected", "match"),
    [
        ([1, 2, 3, 4, 5, 6, 9, 2, 3, 4, 7, 1, 2, 3, 4], [4, 5, 6, 9], 4),  # The longest.
        ([1, 2, 3, 4, 1, 2, 3, 5, 0, 1, 2, 3], [3, 5, 0, 1], 3),  # The latest.
        ([8, 9, 8, 9, 8], [8, 9, 8, 9], 3),
        ([1, 2, 3, 2, 3], [3, 0, 0, 0], 0),
    ],
)
def test_a_lookup_repeats_what_followed(known, expected, match):
    def edit(tensors):
        tensors["history"][1, : len(known)] = torch.tensor(known)
        tensors["positions"][0] = len(known) - 1

    found = outputs_of(draft_case(1, drafts=3, edit=edit))
    assert found == {"input_ids": [expected], "lengths": [4 if match else 1], "matches": [match]}


@needs_gpu
@pytest.mark.parametrize("has_mask", [0, 1])
@pytest.mark.parametrize("sizes", [(35, 1, 9), (14, 4, 5003, 3000), (7, 2, 151936), (7, 1, 2**19)])
def test_sampling(sizes, has_mask):
    harness.check(sample_case(*sizes, has_mask=has_mask, device="cuda"), "portable")


def _ties(tensors):
    tensors["logits"] = tensors["logits"].round().clamp(max=3)


def _negative(tensors):
    tensors["logits"] -= 20
    tensors["settings"][::2, 1] = 50


def _ends_of_the_range(tensors):
    tensors["uniforms"][:, 0], tensors["uniforms"][:, 1] = 0, 1
    tensors["settings"][:, 3] = 0.001


def _failures(tensors):
    tensors["logits"][0, 0, 5], tensors["logits"][1, 1, -1] = torch.inf, torch.nan
    tensors["masks"][2, 1], tensors["masks"][3, :, 1:] = 0, 0
    tensors["logits"][4, 0], tensors["logits"][5, :, 3:] = -torch.inf, -torch.inf
    tensors["lengths"][6:9] = torch.tensor([-1, 99, 1])


@needs_gpu
@pytest.mark.parametrize("has_mask", [0, 1])
@pytest.mark.parametrize("edit", [_ties, _negative, _ends_of_the_range, _failures, out_of_range])
def test_awkward_sampling(edit, has_mask):
    case = sample_case(21, 3, 2500, has_mask=has_mask, edit=edit, device="cuda")
    harness.check(case, "portable")


@needs_gpu
def test_sampling_in_place_and_in_a_graph():
    op, inputs = case = sample_case(7, 3, device="cuda")
    harness.check_replay(case, sample_case(7, 3, seed=1, device="cuda"), "portable")
    expected, tensors = definitions.run(op, inputs), named(op, inputs)
    actual = native.run(op, inputs, into={3: tensors["positions"], 4: tensors["history"]})
    assert all(map(torch.equal, actual, expected))


@needs_gpu
@pytest.mark.parametrize("source", ["lookup", "given"])
@pytest.mark.parametrize("drafts", [0, 3, 31])
def test_drafting(source, drafts):
    options = {"drafts": drafts, "source": source, "device": "cuda"}
    for sizes in (33, 40, 1), (33, 40, 3), (9, 9000, 12):
        harness.check(draft_case(*sizes, **options), "portable")
    harness.check(draft_case(9, edit=out_of_range, **options), "portable")
