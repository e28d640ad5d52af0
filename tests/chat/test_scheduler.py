"""Answers join, leave and fail without disturbing one another."""

import asyncio
import itertools
import threading
import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import thor_trt
from benchmarks.qwen import qwen_serve
from tests.chat.hashing_model import (
    SNAPSHOT_BYTES,
    VOCABULARY,
    drafting,
    fresh_answer,
    fresh_logits,
    ids,
    open_model,
)
from tests.support import qwen_models
from thor_trt.chat.generation import Token, scored
from thor_trt.chat.text import Prompt
from thor_trt.errors import BadRequest, Closed, Error, MachineFault, OutOfMemory, QueueFull
from thor_trt.runtime.backend import Backend

ENDLESS = {"max_new_tokens": 30_000}


def until(condition):
    deadline = time.monotonic() + 20
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.001)


def pieces_of(size):
    return mock.patch("thor_trt.chat.sequence.PREFILL_TOKENS", size)


SOME_TOKENS = st.lists(st.integers(0, 2), min_size=1, max_size=9)
ACTIONS = st.tuples(
    st.sampled_from(["ask", "ask", "continue", "edit", "finish", "cancel", "drop", "logits"]),
    st.integers(0, 99),
    SOME_TOKENS,
    st.lists(st.integers(1, 20), max_size=3),
)


@settings(max_examples=60, derandomize=True, deadline=None)
@given(
    st.integers(1, 3),
    st.sampled_from([0, SNAPSHOT_BYTES, 3 * SNAPSHOT_BYTES, 8000]),
    st.sampled_from([{}, {"drafts": 3}, *[{"drafts": 7, "drafter": True}] * 2]),
    st.lists(ACTIONS, min_size=8, max_size=30),
)
def test_every_answer_is_a_fresh_models(sequences, cache_bytes, speculation, actions):
    sizes = {"max_sequences": sequences, "prefix_cache_gib": cache_bytes / 2**30}
    model, _ = open_model(max_context=64, **sizes, **speculation)
    histories, unread = [[0]], []
    with model, pieces_of(5), drafting(3, 7, 0, 1):
        for action, pick, tokens, branches in actions:
            history = histories[-1 - pick % min(4, len(histories))][:40]
            if action == "logits":
                assert (model.logits(history)[-1] == fresh_logits(history)).all()
            elif action in ("ask", "continue", "edit"):
                kept = {"ask": 0, "continue": 99, "edit": pick % len(history)}[action]
                prompt, count = history[:kept] + tokens, 1 + pick % 12
                answer = fresh_answer(prompt, count)
                stops = answer[-2:-1] * (pick % 5 == 0)
                answer = answer[: answer.index(*stops)] if stops else answer
                histories.append(prompt + answer)
                asked = {"max_new_tokens": count, "stop_tokens": stops}
                unread.append((model.submit(Prompt(prompt, branches), **asked), answer))
            elif unread:
                generation, answer = unread.pop(pick % len(unread))
                if action == "finish":
                    assert ids(generation) == answer
                elif action == "cancel":
                    assert ids(itertools.islice(generation, 3)) == answer[:3]
                    generation.cancel()
                del generation
        for generation, answer in unread:
            assert ids(generation) == answer
        until(lambda: model.counters().running + model.counters().waiting == 0)
        assert model.counters().free_slots == sequences


def counting(last):
    """Allows one token, so that a near tie cannot send two answers different ways."""
    return np.array([1 << (last or 0) + 1], np.int32)


@qwen_models.on_each_backend
def test_a_real_answer_ignores_its_company_and_its_slots_last_owner(backend):
    folder = qwen_models.bundle("next", *qwen_models.NVFP4)
    prompts = [qwen_models.tokens(count, count) for count in (1, 5, 40, 9)]
    asked = {"max_new_tokens": 5, "logprobs": 0, "mask": counting}
    sizes = {"max_context": 64, "prefix_cache_gib": 0}
    with thor_trt.LanguageModel(folder, backend, max_sequences=1, **sizes) as model:
        alone = [list(model.submit(prompt, **asked)) for prompt in prompts]
    with thor_trt.LanguageModel(folder, backend, max_sequences=3, **sizes) as model:
        for state in model._scheduler._decoder.state.values():
            state.tensor.fill_(torch.nan)
        together = list(map(list, [model.submit(prompt, **asked) for prompt in prompts]))
        assert model.counters().steps < 4 * len(prompts)
    for ours, expected in zip(together, alone, strict=True):
        assert ids(ours) == [1, 2, 3, 4, 5]
        assert [x.logprob for x in ours] == pytest.approx([x.logprob for x in expected], abs=0.05)


def test_threads_share_steps_and_a_seed_gives_the_same_answer_in_any_batch():
    model, graph = open_model(max_sequences=4)
    kinds = [{}, {"top_k": 0}, {"top_p": 0.5}, {"presence_penalty": 1}, {"temperature": 0}, {}]
    requests = [
        {"temperature": 1, "seed": i, "max_new_tokens": 20} | x for i, x in enumerate(kinds)
    ]
    alone = [ids(model.submit([1], **request)) for request in requests]
    gate = graph.hold()
    answers = [model.submit([1], **request) for request in requests]
    graph.resume(gate)
    with ThreadPoolExecutor(len(answers)) as threads:
        assert list(threads.map(ids, answers)) == alone
    assert max(graph.calls) == (4, 1)


@pieces_of(10)
def test_a_long_prompt_stops_neither_an_answer_nor_a_short_prompt():
    model, graph = open_model(max_sequences=3)
    gate = graph.hold()
    running = model.submit([1], **ENDLESS)
    long, short = (model.submit(Prompt(x), max_new_tokens=1) for x in ([2] * 45, [3] * 7))
    graph.resume(gate)
    assert ids(long) == fresh_answer([2] * 45, 1) and ids(short)
    running.cancel()
    lengths = [tokens for _, tokens in graph.calls[:14]]
    assert lengths == [1, 1, 10, 1, 10, 1, 7, 1, 10, 1, 10, 1, 5, 1]


def test_the_queue_is_bounded_and_a_cancelled_request_leaves_it():
    model, _ = open_model(max_sequences=1, max_waiting=1)
    running, waiting = model.submit([1], **ENDLESS), model.submit([2])
    next(running)
    with pytest.raises(QueueFull):
        model.submit([3])
    counters = model.counters()
    assert (counters.running, counters.waiting, counters.free_slots) == (1, 1, 0)
    waiting.cancel()
    assert (ids(waiting), waiting.finish_reason) == ([], "cancelled")
    until(lambda: model.counters().waiting == 0)
    last = model.submit([3])
    del running
    assert ids(last) == fresh_answer([3], 4)
    assert model.counters().cached_tokens >= 4


def test_an_answer_that_nobody_reads_stalls_nobody():
    model, _ = open_model(max_sequences=1)
    unread, read = model.submit([1]), model.submit([2])
    assert (ids(read), ids(unread)) == (fresh_answer([2], 4), fresh_answer([1], 4))


def test_asyncio_reads_and_cancels_without_blocking():
    model, graph = open_model()

    async def read(generation):
        with generation:
            return [token.id async for token in generation]

    async def main():
        gate = graph.hold()
        left, kept = model.submit([1], **ENDLESS), model.submit([2])
        tasks = [asyncio.create_task(read(x)) for x in (left, kept)]
        await asyncio.sleep(0.01)  # The loop runs, though no token can come.
        tasks[0].cancel()
        graph.resume(gate)
        assert await tasks[1] == fresh_answer([2], 4)
        assert (left.finish_reason, kept.finish_reason) == ("cancelled", "length")

    asyncio.run(main())
    until(lambda: model.counters().running == 0)


@pytest.mark.parametrize("ending", ["fault", "close"])
def test_every_answer_learns_of_a_fault_or_a_close(ending):
    before = set(threading.enumerate())
    model, graph = open_model(max_sequences=2)
    answers = [model.submit([x], **ENDLESS) for x in range(3)]
    next(answers[1])
    (thread,) = set(threading.enumerate()) - before
    if ending == "fault":
        graph.before_call = mock.Mock(side_effect=Error("CUDA failed"))
    else:
        model.close()
    kind, message = (MachineFault, "CUDA failed") if ending == "fault" else (Closed, "is closed")
    for use in (*(lambda x=x: list(x) for x in answers), lambda: model.submit([1])):
        with pytest.raises(kind, match=message):
            use()
    thread.join(20)
    assert model.state == {"fault": "failed", "close": "closed"}[ending]
    assert not thread.is_alive() and not graph.backend._graphs


def test_no_memory_for_a_prompt_fails_only_that_answer():
    model, graph = open_model()
    graph.before_call = mock.Mock(side_effect=[OutOfMemory("no room"), *[None] * 9])
    failed, other = model.submit([1, 2, 3]), model.submit([1, 2, 3])
    with pytest.raises(OutOfMemory):
        next(failed)
    assert ids(other) == fresh_answer([1, 2, 3], 4)


def test_no_memory_for_a_step_fails_only_the_answers_in_it():
    model, graph = open_model(max_sequences=1)
    graph.before_call = mock.Mock(side_effect=[None, None, OutOfMemory("no room"), *[None] * 9])
    failed, waiting = model.submit([1, 2, 3]), model.submit([1, 2, 3, *fresh_answer([1, 2, 3], 2)])
    with pytest.raises(OutOfMemory, match="no room"):
        list(failed)
    assert ids(waiting) == fresh_answer([1, 2, 3], 6)[2:]
    assert model.state == "ready" and waiting.reused_tokens == 0


def test_a_mask_limits_its_own_answer_and_fails_only_that():
    model, _ = open_model(max_sequences=4)
    seen, words = [], np.zeros(2, np.int32)
    words[0], words[1] = -(2**31), 1 << 3  # The ids 31 and 35.

    def mask(last):
        seen.append(last)
        return words if len(seen) < 4 else None

    masks = mask, None, lambda _: 1 / 0, lambda _: 0 * words
    masked, free, broken, empty = (model.submit([1], mask=x) for x in masks)
    expected = []
    for _ in range(3):
        expected.append(max((31, 35), key=fresh_logits([1, *expected]).__getitem__))
    assert ids(masked) == expected + fresh_answer([1, *expected], 1)
    assert seen == [None, *expected]
    assert ids(free) == fresh_answer([1], 4)
    for failed, message in (broken, "mask failed"), (empty, "allows no token"):
        with pytest.raises(BadRequest, match=message):
            next(failed)


@pytest.mark.parametrize("top", [1, 2, 5])
def test_of_equally_likely_tokens_the_lowest_ids_are_listed(top):
    logits = np.random.default_rng(0).integers(0, 4, 1000).astype(np.float32)
    listed = [x for x, _ in scored(Token(0), logits, top).top]
    assert listed == np.flatnonzero(logits == 3)[:top].tolist()


def test_log_probabilities_are_torchs(monkeypatch):
    monkeypatch.setattr("thor_trt.chat.sequence.LOGIT_ROWS", 4)
    model, _ = open_model()
    prompt = list(range(9))
    list(model.submit(prompt))  # What is cached gives no logits, so it must not be reused.
    generation = model.submit(prompt, logprobs=3, prompt_logprobs=3, temperature=2, seed=0)
    answer = list(generation)
    tokens = prompt + ids(answer)
    listed = generation.prompt_logprobs + answer
    assert ids(listed) == tokens[1:]
    for position, token in enumerate(listed, 1):
        expected = torch.from_numpy(fresh_logits(tokens[:position])).log_softmax(0)
        assert token.logprob == pytest.approx(float(expected[token.id]), abs=1e-5)
        best, best_ids = (x[:3] for x in expected.sort(descending=True, stable=True))
        np.testing.assert_allclose(token.top, np.stack((best_ids, best), 1), atol=1e-5)
    assert model.log_probabilities(tokens).tolist() == pytest.approx([x.logprob for x in listed])


def test_the_kernels_get_aligned_tensors_whatever_the_vocabulary(monkeypatch):
    monkeypatch.setattr("tests.chat.hashing_model.VOCABULARY", 803)
    model, graph = open_model(drafter=True, drafts=3)
    with (
        mock.patch.object(graph.backend, "launch", wraps=graph.backend.launch) as launch,
        drafting(3),
    ):
        assert ids(model.submit([1, 2], prompt_logprobs=0)) == fresh_answer([1, 2], 4)
    assert not any(x.tensor.data_ptr() % 16 for call in launch.call_args_list for x in call.args[1])


def test_a_long_texts_log_probabilities_never_hold_all_its_logits(monkeypatch):
    monkeypatch.setattr("thor_trt.chat.sequence.LOGIT_ROWS", 16)
    model, _ = open_model()
    tracemalloc.start()
    try:
        assert model.log_probabilities([1] * 1000).shape == (999,)
        assert tracemalloc.get_traced_memory()[1] < 1000 * VOCABULARY * 4 / 4
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(("free", "sequences"), [(0, 1), (7 * 8032, 1), (8 * 8032, 2), (2**40, 2)])
def test_the_default_sizes_suit_the_free_memory(monkeypatch, free, sequences):
    monkeypatch.setattr(Backend, "free_bytes", lambda _: free)
    assert open_model(max_context=1000)[0].max_sequences == sequences  # A slot has 8032 bytes.


@pytest.mark.parametrize("budget", [0, 70, 20_000, 10**6])
def test_the_cache_keeps_to_its_budget(budget):
    model, _ = open_model(max_context=1000, max_sequences=3, prefix_cache_gib=budget / 2**30)
    decoder = model._scheduler._decoder
    held = sum(x.tensor.nbytes for x in (*decoder.state.values(), *decoder._saved.values()))
    assert min(budget, 2 * SNAPSHOT_BYTES) <= held - 3 * 8032 <= budget


@pytest.mark.parametrize(
    "option", [{"max_sequences": 0}, {"max_sequences": 33}, {"prefix_cache_gib": -1}]
)
def test_bad_sizes_are_refused(option):
    with pytest.raises(Error, match=next(iter(option))):
        open_model(**option)


def test_the_benchmark_runs_at_a_small_size():
    rows = qwen_serve.on_cpu()
    names = ["qwen_serve_2", "qwen_serve_2_host", "qwen_pause_64", "qwen_first_token_24"]
    assert [row.name for row in rows] == [*names, "qwen_http_2", "qwen_http_2_host"]
    assert all(row.peer_ms > 0 and row.error < 0.03 for row in rows)
