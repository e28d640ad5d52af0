"""Many answers at once from Qwen3-Next-80B, through the scheduler, with sampling and readers.

`python -m benchmarks.qwen.qwen_serve` tries it on the CPU, with the miniature model.
"""

from __future__ import annotations

import math
import timeit
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from benchmarks.common.row import Row
from benchmarks.common.timing import Work, median_ms, relative_error, require_gpu
from benchmarks.qwen.answers import SAMPLING, Answers
from benchmarks.qwen.qwen_check import LIMIT
from benchmarks.qwen.qwen_config import NEXT_80B
from benchmarks.qwen.random_model import Plans, RandomModel
from benchmarks.runner.gpu import alone, reserve_memory
from benchmarks.runner.link import reported
from export.qwen import miniature
from thor_trt.chat.decoder import Decoder
from thor_trt.chat.steps import Steps
from thor_trt.runtime.backend import DeviceArray

_SNAPSHOTS = 8
_STEPS_UNTIL_REPLAYED = 3


@dataclass(frozen=True)
class Sizes:
    batches: Sequence[int] = (1, 4, 8, 16)
    context: int = 1024
    steps: int = 100
    long_prompt: int = 32768
    cached: int = 8192
    new: int = 100
    questions: int = 3
    http_clients: int = 8


MINIATURE = Sizes(
    (2,), context=6, steps=2, long_prompt=64, cached=24, new=8, questions=1, http_clients=2
)


def run() -> list[Row]:
    require_gpu()
    plans = Plans.of(NEXT_80B)
    reserve_memory(66)
    return measure(RandomModel(plans, "cuda"), lambda work: median_ms(work, 100), Sizes())


@reported
def measure(model: RandomModel, time_ms: Callable[[Work], float], sizes: Sizes) -> Iterator[Row]:
    decoder, card = model.decoder(sizes.long_prompt, max(sizes.batches), _SNAPSHOTS), model.card
    context, direct_ms = sizes.context, {}
    errors = {x: _error_from_company(decoder, model.tokens(x), context) for x in sizes.batches}
    graph_ms = {x: time_ms(_graph_alone(decoder, model.tokens(x), context)) for x in sizes.batches}
    error = max(errors.values())

    with Answers(decoder) as answers:
        for _ in range(2):  # Each batch size's graph is captured at its second step.
            answers.pace(max(sizes.batches), context, 1)
        with alone():
            for batch in sizes.batches:
                ms, host_ms = answers.pace(batch, context, sizes.steps)
                direct_ms[batch] = ms
                peer = "the graph alone", graph_ms[batch], errors[batch]
                row = Row(f"qwen_serve_{batch}", card, ms, *peer)
                yield row.with_details(tokens_per_second=1000 * batch / ms)
                yield Row(f"qwen_serve_{batch}_host", card, host_ms, *peer)
            answers.pause_ms(context, sizes.cached)  # Kernels are chosen as a shape is first seen.
            pause, whole = answers.pause_ms(context, sizes.long_prompt)
            name = f"qwen_pause_{sizes.long_prompt}"
            yield Row(name, card, pause, "the whole prompt", whole, error)
            cached, fresh = answers.first_token_ms(sizes.cached, sizes.new, sizes.questions)
            name = f"qwen_first_token_{sizes.cached}"
            yield Row(name, card, cached, "nothing cached", fresh, error)
    with alone():
        yield from _over_http(decoder, sizes, card, direct_ms[sizes.http_clients], error)
    if error > LIMIT:  # Last, so that the times are not lost.
        raise AssertionError(f"a row's logits in a batch are {error} from those that it has alone")


def _over_http(
    decoder: Decoder, sizes: Sizes, card: str, direct_ms: float, error: float
) -> Iterator[Row]:
    from benchmarks.qwen.served import http_step_ms  # Without FastAPI, the other rows still come.

    batch = sizes.http_clients
    ms, host_ms = http_step_ms(Steps(decoder), vars(SAMPLING), batch, sizes.context, sizes.steps)
    row = Row(f"qwen_http_{batch}", card, ms, f"qwen_serve_{batch}", direct_ms, error)
    yield row.with_details(tokens_per_second=1000 * batch / ms)
    yield Row(f"qwen_http_{batch}_host", card, host_ms, "a token's time", ms / batch, error)


def _error_from_company(decoder: Decoder, tokens: list[int], context: int) -> float:
    """Between the last row's logits in a batch, and those of the same step alone."""
    slot = len(tokens) - 1
    decoder.save(slot, 0)
    together = _step(decoder, tokens, context, range(slot + 1))()["logits"].numpy()[-1]
    decoder.restore(slot, 0)
    single = _step(decoder, tokens[-1:], context, [slot])()["logits"].numpy()[-1]
    actual, expected = (torch.tensor(x.astype(float)) for x in (together, single))
    return relative_error(actual, expected, math.inf)


def _graph_alone(decoder: Decoder, tokens: list[int], context: int) -> Work:
    step = _step(decoder, tokens, context, range(len(tokens)))
    for _ in range(_STEPS_UNTIL_REPLAYED):
        step()
    return step


def _step(
    decoder: Decoder, tokens: list[int], context: int, slots: Sequence[int]
) -> Callable[[], dict[str, DeviceArray]]:
    """Its inputs are on the device already, and its outputs stay there."""
    batch = len(tokens)
    inputs = np.c_[tokens], [1] * batch, [context] * batch, np.arange(batch), list(slots)
    return decoder.bind(inputs, ["logits"])


def on_cpu() -> list[Row]:
    def time_ms(work: Work) -> float:
        return 1000 * timeit.timeit(work, number=1)

    return measure(RandomModel(Plans.of(miniature.CONFIG), "reference"), time_ms, MINIATURE)


if __name__ == "__main__":
    for result in on_cpu():
        print(f"{result.name}: {result.ours_ms:.3g} ms; {result.peer}: {result.peer_ms:.3g} ms")
