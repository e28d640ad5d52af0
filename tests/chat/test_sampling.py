"""Sampling, through the calls that chat makes, against transformers' logits processors."""

import numpy as np
import pytest
import torch
import transformers

from export.qwen.generation import parse_generation
from tests.chat.hashing_model import VOCABULARY, ids, open_model
from tests.plugins.ops.cases import ordered
from thor_trt import definitions
from thor_trt.chat.sampling import Sampler, Sampling
from thor_trt.contracts import SampleTokens
from thor_trt.errors import MachineFault

LOGITS = (2 * torch.randn(VOCABULARY, generator=torch.Generator().manual_seed(0))).bfloat16()
RANKED = LOGITS.argsort(descending=True).tolist()


def drawn(sampling, prompt, logits, uniforms):
    """A token for each uniform number."""
    count = len(uniforms)
    each = {
        "logits": logits[None],
        "history": torch.tensor(prompt + [0] * (4 - len(prompt) % 4)),
        "settings": torch.tensor(Sampler(sampling, 0).settings),
        "input_ids": torch.tensor(prompt[-1:]),
        "stops": torch.tensor([-1]),
    }
    counts = {"lengths": 1, "positions": len(prompt) - 1, "prompt_lengths": len(prompt), "ends": 0}
    tensors = {name: x.expand(count, *x.shape) for name, x in each.items()}
    tensors |= {name: torch.full([count], x) for name, x in counts.items()}
    tensors |= {"slots": torch.arange(count), "uniforms": uniforms[:, None]}
    return definitions.run(*ordered(SampleTokens(), tensors))[0][:, 0]


def answer_to(monkeypatch, logits, count, **settings):
    """To the prompt [0], from a model that always gives these logits, and then minus infinity."""
    padded = np.pad(np.float32(logits), (0, VOCABULARY - len(logits)), constant_values=-np.inf)
    monkeypatch.setattr("tests.chat.hashing_model._logits", lambda _: padded)
    model, _ = open_model(max_context=64)
    return ids(model.submit([0], max_new_tokens=count, **{"seed": 0} | settings))


def probabilities_of_transformers(sampling, prompt, logits):
    processors = transformers.LogitsProcessorList(
        [
            transformers.RepetitionPenaltyLogitsProcessor(sampling.repetition_penalty),
            transformers.TemperatureLogitsWarper(sampling.temperature),
            transformers.TopKLogitsWarper(sampling.top_k or VOCABULARY),
            transformers.TopPLogitsWarper(sampling.top_p),
            transformers.MinPLogitsWarper(sampling.min_p),
        ]
    )
    return processors(torch.tensor([prompt]), logits[None].double())[0].softmax(0)


@pytest.mark.parametrize(
    ("sampling", "prompt", "logits"),
    [
        (Sampling(0.7, 20, 0.8), [0], LOGITS),
        (Sampling(1.0, 40, 0.95, repetition_penalty=1.3), RANKED[:60:2], LOGITS),
        (Sampling(1.5, min_p=0.2, repetition_penalty=1.1), RANKED[:9], LOGITS - 20),
        (Sampling(1.0, 20), [0], LOGITS.round()),  # Ties with the twentieth.
        (Sampling(1.0, 20), [0], LOGITS.clip(max=1)),
        (Sampling(1.0, 20, repetition_penalty=9.0), RANKED[:120], LOGITS),
        (Sampling(1.0, 20, repetition_penalty=0.3), RANKED[200:210], LOGITS),
        (Sampling(2.0, 0, 0.9), [0], LOGITS),
        (Sampling(1.0, 300), [0], LOGITS),
    ],
)
def test_each_token_has_the_probability_that_transformers_gives_it(sampling, prompt, logits):
    expected = probabilities_of_transformers(sampling, prompt, logits)
    (tokens,) = expected.nonzero().T
    for inside in (0.01, 0.99):
        uniforms = (expected.cumsum(0) - inside * expected)[tokens]
        assert drawn(sampling, prompt, logits, uniforms).tolist() == tokens.tolist()


def test_an_answer_takes_its_seeds_numbers_in_turn(monkeypatch):
    monkeypatch.setattr("thor_trt.chat.sampling._UNIFORMS_AT_ONCE", 8)
    answer = answer_to(monkeypatch, [1] * 16, 50, temperature=1, seed=5)
    assert answer == (16 * np.random.default_rng(5).random(50)).astype(int).tolist()


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, [1] * 5),
        ({"temperature": 1e-320}, [1] * 5),
        ({"temperature": 1e300, "top_k": 1}, [1] * 5),
        ({"top_k": 10**50}, [1] * 5),
        ({"presence_penalty": 1.5}, [1, 0, 1, 1, 1]),
        ({"frequency_penalty": 1.5}, [1, 0, 1, 0, 2]),
        ({"repetition_penalty": 4}, [1, 2, 1, 1, 1]),  # Only this one counts the prompt's 0.
    ],
)
def test_penalties_follow_the_answer(monkeypatch, settings, expected):
    assert answer_to(monkeypatch, [3, 4, 1.25, -9], 5, **settings) == expected


def test_a_tie_goes_to_the_lowest_id(monkeypatch):
    logits = [0, 5, 5, 5, 1, 0]
    assert answer_to(monkeypatch, logits, 1) == [1]
    assert set(answer_to(monkeypatch, logits, 40, temperature=1, top_k=3, top_p=0.5)) == {1, 2}


@pytest.mark.parametrize("logits", [[1, np.nan, 2], [1, np.inf, 2], [-np.inf]])
def test_logits_that_are_not_finite_are_an_error(monkeypatch, logits):
    with pytest.raises(MachineFault, match="not finite"):
        answer_to(monkeypatch, logits, 1)


@pytest.mark.parametrize(
    ("stored", "expected"),
    [
        ({}, Sampling()),
        ({"do_sample": True, "top_k": None}, Sampling(1.0)),
        ({"do_sample": False, "temperature": 0.7, "top_k": 20}, Sampling(0.0, 20)),
        ({"temperature": 0.6, "top_k": -1, "min_p": 0.1}, Sampling(0.6, 0, min_p=0.1)),
    ],
)
def test_a_generation_config(stored, expected):
    generation = parse_generation(stored | {"num_beams": 1, "eos_token_id": [7, 3]}, {5}, "")
    assert (generation.sampling, generation.stop_tokens) == (expected, [3, 5, 7])
    assert not generation.ignored
