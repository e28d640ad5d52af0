"""The sampler against transformers' logits processors, and when it needs all the logits."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
import transformers
from ml_dtypes import bfloat16

from export.qwen.generation import parse_generation
from thor_trt.chat.sampling import Draw, Sampler, Sampling
from thor_trt.errors import MachineFault
from thor_trt.models.qwen import CANDIDATES

VOCABULARY = 1000
LOGITS = 2 * np.random.default_rng(0).standard_normal(VOCABULARY, np.float32)
RANKED = np.argsort(-LOGITS).tolist()


@pytest.fixture(autouse=True, params=[0, 8], ids=["numpy", "python"])
def few_rows(request, monkeypatch):
    monkeypatch.setattr("thor_trt.chat.sampling._FEW_ROWS", request.param)


class Given:
    def __init__(self, logits, count=CANDIDATES):
        self._logits, self._count, self.whole_copies = logits, count, 0

    def draw(self, sampler, times=1):
        values, ids = (x.numpy() for x in torch.from_numpy(self._logits[None]).topk(self._count))
        return [Draw([sampler]).choose(ids.copy(), values, self._all)[0] for _ in range(times)]

    def _all(self, row):
        self.whole_copies += 1
        return self._logits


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
    return processors(torch.tensor([prompt]), torch.tensor(logits[None]).double())[0].softmax(0)


@pytest.mark.parametrize(
    ("sampling", "prompt", "logits", "needs_all"),
    [
        (Sampling(0.7, 20, 0.8), [0], LOGITS, False),
        (Sampling(1.0, 40, 0.95, repetition_penalty=1.3), RANKED[:60:2], LOGITS, False),
        (Sampling(1.5, min_p=0.2, repetition_penalty=1.1), RANKED[:9], LOGITS - 20, False),
        (Sampling(1.0, 20), [0], LOGITS.round(), False),  # Ties with the twentieth.
        (Sampling(1.0, 20), [0], LOGITS.clip(max=1), True),  # More ties than candidates.
        (Sampling(1.0, 20, repetition_penalty=9.0), RANKED[:120], LOGITS, True),
        (Sampling(1.0, 20, repetition_penalty=0.3), RANKED[200:210], LOGITS, True),
        (Sampling(2.0, 0, 0.9), [0], LOGITS, True),
        (Sampling(1.0, 300), [0], LOGITS, True),
    ],
)
def test_each_token_has_the_probability_that_transformers_gives_it(
    sampling, prompt, logits, needs_all
):
    expected = probabilities_of_transformers(sampling, prompt, logits)
    prediction, ends = Given(logits), expected.cumsum(0)
    for token in expected.nonzero()[:, 0].tolist():
        for inside in (0.01, 0.99):
            sampler = Sampler(sampling, prompt, VOCABULARY, None)
            draw = float(ends[token] - inside * expected[token])
            sampler.random = SimpleNamespace(random=lambda draw=draw: draw)
            assert prediction.draw(sampler) == [token]
    assert bool(prediction.whole_copies) == needs_all


def test_a_seed_gives_the_same_tokens_from_candidates_as_from_all_logits():
    sampling, logits = Sampling(0.9, 20, 0.9, presence_penalty=1.5), LOGITS.astype(bfloat16)
    few, too_few = (Given(logits.astype(np.float32), count) for count in (CANDIDATES, 1))
    answers = [
        prediction.draw(Sampler(sampling, [0], VOCABULARY, seed), 50)
        for seed, prediction in ((1, few), (1, too_few), (2, few))
    ]
    assert answers[0] == answers[1] != answers[2]
    assert (few.whole_copies, too_few.whole_copies) == (0, 50)


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, [1] * 5),
        ({"temperature": 1e-320}, [1] * 5),
        ({"presence_penalty": 1.5}, [1, 0, 1, 1, 1]),
        ({"frequency_penalty": 1.5}, [1, 0, 1, 0, 2]),
        ({"repetition_penalty": 4}, [1, 2, 1, 1, 1]),  # Only this one counts the prompt's 0.
    ],
)
def test_penalties_follow_the_answer(settings, expected):
    prediction = Given(np.array([3, 4, 1.25, -9], np.float32), 4)
    assert prediction.draw(Sampler(Sampling(**settings), [0], 4, 0), 5) == expected


def test_a_tie_goes_to_the_lowest_id():
    prediction = Given(np.array([0, 5, 5, 5, 1, 0], np.float32), 4)
    assert prediction.draw(Sampler(Sampling(), [0], 6, 0)) == [1]
    assert set(prediction.draw(Sampler(Sampling(1.0, 3, 0.5), [0], 6, 0), 40)) == {1, 2}


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_logits_that_are_not_finite_are_an_error(bad):
    (error,) = Given(np.array([1, bad, 2], np.float32), 2).draw(Sampler(Sampling(), [0], 3, 0))
    assert isinstance(error, MachineFault) and "not finite" in str(error)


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
