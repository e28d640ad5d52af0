"""Many answers at once from Qwen3-Next-80B, through the scheduler, with sampling and readers.

`python -m benchmarks.qwen.qwen_serve` tries it on the CPU, with the miniature model.
"""

from __future__ import annotations

import contextlib
import itertools
import math
import statistics
import time
import timeit
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
import torch
from tokenizers import Tokenizer

from benchmarks.common.row import Row
from benchmarks.common.timing import Work, median_ms, relative_error, require_gpu
from benchmarks.qwen.qwen_check import LIMIT
from benchmarks.qwen.qwen_config import NEXT_80B
from benchmarks.qwen.qwen_decode import OPTIONS, random_weights
from benchmarks.runner.gpu import alone, reserve_memory
from benchmarks.runner.link import reported
from export.qwen import miniature
from export.qwen.config import Config
from export.qwen.graph import build_plan
from thor_trt.bundle.manifest import TOKENIZER_NAME
from thor_trt.chat.decoder import Decoder
from thor_trt.chat.generation import Generation, Request
from thor_trt.chat.sampling import Sampler, Sampling
from thor_trt.chat.scheduler import Scheduler
from thor_trt.chat.text import Detokeniser
from thor_trt.models.qwen import PART
from thor_trt.runtime.backend import Graph
from thor_trt.runtime.eager.backend import TorchBackend

_SAMPLING = Sampling().updated(miniature.GENERATION)
_SNAPSHOTS = 8
_STEPS_UNTIL_REPLAYED = 3
_OPENING_TOKENS = 3  # Of "<|im_start|>assistant\n", before which chat takes a snapshot.


@dataclass(frozen=True)
class Sizes:
    batches: Sequence[int] = (1, 4, 8, 16)
    context: int = 1024
    steps: int = 200
    long_prompt: int = 32768
    cached: int = 8192
    new: int = 100
    questions: int = 5
    http_clients: int = 8


MINIATURE = Sizes(
    (2,), context=6, steps=2, long_prompt=64, cached=24, new=8, questions=1, http_clients=2
)


def run() -> list[Row]:
    require_gpu()
    build_plan(NEXT_80B, OPTIONS)  # Its trace is kept, and needs no GPU.
    reserve_memory(66)
    return measure(NEXT_80B, "cuda", torch.cuda.get_device_name(), median_ms, Sizes())


@reported
def measure(
    config: Config, backend: str, card: str, time_ms: Callable[[Work], float], sizes: Sizes
) -> Iterator[Row]:
    plan, _ = build_plan(config, OPTIONS)
    device = TorchBackend(backend)
    graph = device.add(PART, plan.model, random_weights(plan, device.device))
    decoder = Decoder(graph, sizes.long_prompt, max(sizes.batches), _SNAPSHOTS)
    for slot in range(decoder.slots):
        decoder.predict(_random_tokens(decoder, sizes.context), 0, slot)
    errors = {x: _error_from_company(decoder, x, sizes.context) for x in sizes.batches}
    graph_ms = {x: time_ms(_graph_alone(graph, decoder, x, sizes.context)) for x in sizes.batches}
    error, direct_ms = max(errors.values()), {}

    with alone(), contextlib.closing(Scheduler(decoder, decoder.slots)) as scheduler:
        load = _Load(scheduler, decoder, sizes)
        for batch in sizes.batches:
            ms, host_ms = load.step_ms(batch)
            direct_ms[batch] = ms
            peer = "the graph alone", graph_ms[batch], errors[batch]
            row = Row(f"qwen_serve_{batch}", card, ms, *peer)
            yield row.with_details(tokens_per_second=1000 * batch / ms)
            yield Row(f"qwen_serve_{batch}_host", card, host_ms, *peer)
        load.pause_ms()  # Kernels are chosen, and graphs captured, as each shape is first seen.
        pause, whole = load.pause_ms()
        yield Row(f"qwen_pause_{sizes.long_prompt}", card, pause, "the whole prompt", whole, error)
        cached, fresh = load.first_token_ms()
        yield Row(f"qwen_first_token_{sizes.cached}", card, cached, "nothing cached", fresh, error)
    with alone():
        yield from _over_http(decoder, sizes, card, direct_ms[sizes.http_clients], error)
    if error > LIMIT:  # Last, so that the times are not lost.
        raise AssertionError(f"a row's logits in a batch are {error} from those that it has alone")


def _over_http(
    decoder: Decoder, sizes: Sizes, card: str, direct_ms: float, error: float
) -> Iterator[Row]:
    from benchmarks.qwen.served import http_step_ms  # Without FastAPI, the other rows still come.

    batch = sizes.http_clients
    ms, host_ms = http_step_ms(decoder, vars(_SAMPLING), batch, sizes.context, sizes.steps)
    row = Row(f"qwen_http_{batch}", card, ms, f"qwen_serve_{batch}", direct_ms, error)
    yield row.with_details(tokens_per_second=1000 * batch / ms)
    yield Row(f"qwen_http_{batch}_host", card, host_ms, "a token's time", ms / batch, error)


def _random_tokens(decoder: Decoder, count: int) -> list[int]:
    return torch.randint(decoder.vocabulary, (count,)).tolist()


def _error_from_company(decoder: Decoder, batch: int, context: int) -> float:
    """Between the last row's logits in a batch, and those of the same step alone."""
    tokens, slot = _random_tokens(decoder, batch), batch - 1
    decoder.save(slot, 0)
    together = decoder.step(tokens, [context] * batch, range(batch)).logits(slot)
    decoder.restore(slot, 0)
    single = decoder.step(tokens[-1:], [context], [slot]).logits()
    return relative_error(torch.from_numpy(together), torch.from_numpy(single), math.inf)


def _graph_alone(graph: Graph, decoder: Decoder, batch: int, context: int) -> Work:
    """A step whose inputs are on the device already, and whose outputs stay there."""
    inputs = {
        "input_ids": np.array(_random_tokens(decoder, batch))[:, None],
        "lengths": [1] * batch,
        "positions": [context] * batch,
        "slots": np.arange(batch),
        "logit_rows": np.arange(batch),
    }
    step = graph.bind(inputs | decoder.state, ("candidates", "logits"), in_place=graph.states)
    for _ in range(_STEPS_UNTIL_REPLAYED):
        step()
    return step


class _Load:
    """Each answer has a thread that reads it and turns it into text."""

    def __init__(self, scheduler: Scheduler, decoder: Decoder, sizes: Sizes) -> None:
        self._scheduler, self._decoder, self._sizes = scheduler, decoder, sizes
        self._tokenizer = Tokenizer.from_buffer(miniature.text_files()[TOKENIZER_NAME])
        self._seeds = itertools.count()

    def step_ms(self, batch: int) -> tuple[float, float]:
        """A step's time as a reader sees it, and the host's part of it."""
        sizes = self._sizes
        with self._running(batch - 1), self._submit(self._tokens(sizes.context)) as last:
            arrivals = self._arrivals(last)
            *_, start = itertools.islice(arrivals, 1 + _STEPS_UNTIL_REPLAYED)
            before = self._scheduler.counters()
            *_, end = itertools.islice(arrivals, sizes.steps)
            after = self._scheduler.counters()
        if not before.running == after.running == batch:
            raise AssertionError("an answer ended while the batch was timed")
        host = (after.host_seconds - before.host_seconds) / max(1, after.steps - before.steps)
        return 1000 * (end - start) / sizes.steps, 1000 * host

    def pause_ms(self) -> tuple[float, float]:
        """The longest gap in a running answer while a long prompt is read, and that reading."""
        prompt, times = self._tokens(self._sizes.long_prompt), list[float]()
        with (
            ThreadPoolExecutor(1) as thread,
            self._submit(self._tokens(self._sizes.context)) as answer,
        ):
            arrivals = self._arrivals(answer)
            times.append(next(arrivals))
            reader = thread.submit(times.extend, arrivals)
            whole = self._first_token_ms(prompt)
            end = time.perf_counter()
            while times[-1] < end and not reader.done():
                time.sleep(0.001)
        reader.result()
        return 1000 * float(np.diff(times).max()), whole

    def first_token_ms(self) -> tuple[float, float]:
        """With the prefix cached, and with nothing cached.

        The questions differ a little in length, as real ones do, so no CUDA graph replays them.
        """
        sizes, cached, fresh = self._sizes, [], []
        for index in range(sizes.questions):
            prefix, new = self._tokens(sizes.cached), sizes.new + 2 * index - sizes.questions
            fresh.append(self._first_token_ms(prefix + self._tokens(new), sizes.cached))
            reused = self._scheduler.counters().reused_tokens
            cached.append(self._first_token_ms(prefix + self._tokens(new + 1), sizes.cached))
            if self._scheduler.counters().reused_tokens - reused != sizes.cached:
                raise AssertionError("the prefix was not reused")
        return statistics.median(cached), statistics.median(fresh)

    def _first_token_ms(self, prompt: list[int], *branches: int) -> float:
        start = time.perf_counter()
        next(self._submit(prompt, 1, (*branches, len(prompt) - _OPENING_TOKENS)))
        return 1000 * (time.perf_counter() - start)

    @contextlib.contextmanager
    def _running(self, count: int) -> Iterator[None]:
        with ThreadPoolExecutor(count + 1) as threads, contextlib.ExitStack() as answers:
            prompts = (self._tokens(self._sizes.context) for _ in range(count))
            begun = [answers.enter_context(self._submit(prompt)) for prompt in prompts]
            readers = [threads.submit(list, self._arrivals(answer)) for answer in begun]
            yield
        for reader in readers:
            reader.result()

    def _arrivals(self, generation: Generation) -> Iterator[float]:
        text, known = Detokeniser(self._tokenizer), self._tokenizer.get_vocab_size()
        for token in generation:
            text.add(token.id % known)
            yield time.perf_counter()

    def _submit(
        self, prompt: list[int], limit: int = 0, branches: Sequence[int] = ()
    ) -> Generation:
        sampler = Sampler(_SAMPLING, prompt, self._decoder.vocabulary, next(self._seeds))
        request = Request(prompt, sampler, limit or self._decoder.context, branches=branches)
        return self._scheduler.submit(request)

    def _tokens(self, count: int) -> list[int]:
        return _random_tokens(self._decoder, count)


def on_cpu() -> list[Row]:
    def time_ms(work: Work) -> float:
        return 1000 * timeit.timeit(work, number=1)

    return measure(miniature.CONFIG, "reference", "CPU", time_ms, MINIATURE)


if __name__ == "__main__":
    for result in on_cpu():
        print(f"{result.name}: {result.ours_ms:.3g} ms; {result.peer}: {result.peer_ms:.3g} ms")
