"""Seeded inputs for `SampleTokens` and `DraftTokens`."""

from functools import partial

import torch

from tests.plugins.ops.cases import named, normal, ordered
from thor_trt import definitions
from thor_trt.contracts import DraftTokens, SampleTokens

# Temperature, top-k, top-p, min-p, and the three penalties.
SETTINGS = (
    (0.7, 20, 0.8, 0, 1, 0, 0),
    (0, 50, 1, 0, 1.3, 0, 0),
    (1, 0, 0.9, 0, 1, 0, 0),
    (1.5, 300, 1, 0.1, 0.5, 1.5, 0.25),
    (1, 0, 1, 0, 1, -1, 0),
    (2, 1, 0.5, 0, 1, 0, 0),
    (0.1, 5, 0.99, 0.01, 1, 0, 2),
)


def _sequences(batch, capacity, ids, generator):
    """In the slots from the last to the second."""
    return {
        "history": torch.randint(ids, (batch + 1, capacity), generator=generator),
        "positions": torch.randint(capacity - 8, (batch,), generator=generator),
        "slots": torch.arange(batch, 0, -1),
        "ends": torch.full((batch,), capacity),
    }


def sample_case(
    batch=2, tokens=3, vocabulary=203, capacity=40, *, has_mask=0, edit=None, seed=0, device="cpu"
):
    """Row b has its first b % tokens drafts right. `edit(tensors)` comes before they are found."""
    op, generator = SampleTokens(has_mask), torch.Generator().manual_seed(seed)
    tensors = _sequences(batch, capacity, min(vocabulary, 30), generator)
    words = (batch, tokens, -(-vocabulary // 32))
    tensors |= {
        "logits": 2 * normal(seed, "cpu")(batch, tokens, vocabulary),
        "input_ids": torch.zeros(batch, tokens),
        "lengths": torch.full((batch,), tokens),
        "prompt_lengths": tensors["positions"] // 2,
        "stops": torch.tensor([[-1, 7]] * batch),
        "settings": torch.tensor([SETTINGS[(seed + x) % len(SETTINGS)] for x in range(batch)]),
        "uniforms": torch.rand(batch, tokens, generator=generator),
        "masks": torch.randint(-(2**31), 2**31, words, generator=generator),
    }
    tensors["logits"][..., :30] += 4  # So that the penalties matter.
    if edit:
        edit(tensors)
    inputs = ordered(op, tensors)[1]
    for index in range(1, min(tokens, batch)):
        right = torch.arange(batch) % tokens >= index
        drawn = definitions.run(op, inputs)[0]
        named(op, inputs)["input_ids"][right, index] = drawn[right, index - 1]
    return op, [x.to(device) for x in inputs]


def draft_case(batch=2, capacity=40, ids=2, *, edit=None, seed=0, device="cpu", **attributes):
    op, generator = DraftTokens(**attributes), torch.Generator().manual_seed(seed)
    tensors = _sequences(batch, capacity, ids, generator) | {
        "status": torch.ones(batch),
        "guesses": torch.randint(1000, (op.drafts + 1, batch), generator=generator),
    }
    if edit:
        edit(tensors)
    return op, [x.to(device) for x in ordered(op, tensors)[1]]


def out_of_range(tensors):
    """For a batch of 8 or more, whose capacity is 40."""
    tensors["slots"][:2] = torch.tensor([-1, 1 << 30])
    tensors["positions"][2:6] = torch.tensor([-1, 1 << 30, 39, 38])
    tensors["ends"][6:8] = torch.tensor([-(2**31), tensors["positions"][7] + 3])
    tensors["history"][:, 0] = -5


EXAMPLES = {
    "sample-tokens": sample_case,
    "sample-tokens-masked": partial(sample_case, 7, has_mask=1),
    "draft-lookup": partial(draft_case, drafts=3),
    "draft-given": partial(draft_case, drafts=2, source="given"),
}
