"""Loads the server on loopback, with a stand-in decoder whose step takes 5 ms. It needs no GPU.

    python -m benchmarks.qwen.http_load

First it compares eight streams over HTTP with eight from the scheduler. Then many clients send
requests, and some leave at random. It fails on a wrong answer, a lost slot or growing memory.
"""

from __future__ import annotations

import argparse
import contextlib
import http.client
import itertools
import json
import multiprocessing
import random
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.connection import Connection
from typing import cast

from prometheus_client.parser import text_string_to_metric_families

from benchmarks.qwen.served import WordModel, as_words, http_step_ms
from benchmarks.qwen.sleeping_decoder import VOCABULARY, SleepingDecoder, greedy_answer
from thor_trt.chat.steps import Steps
from thor_trt.server.app import create_app
from thor_trt.server.running import in_thread

_SEQUENCES, _CONTEXT, _PROMPT, _STEPS = 8, 4096, 1024, 600
_SAMPLING = {"temperature": 0.7, "top_k": 20, "top_p": 0.8}
_LEAVING = 0.3
_ROUNDS = 4  # Memory is read after each. The first two fill the pools of threads and buffers.
_MOST_GROWTH_MIB = 4


def _decoder() -> Steps:
    return cast(Steps, SleepingDecoder(_CONTEXT, 2 * _SEQUENCES, 4 * _SEQUENCES))


def _direct_step_ms() -> float:
    with WordModel(_decoder(), _SEQUENCES, _SAMPLING) as model:

        def read(seed: int) -> float:
            answer = model.complete([seed] * _PROMPT, seed=seed)
            times = [time.perf_counter() for _ in itertools.islice(answer, _STEPS + 100)]
            return 1000 * (times[_STEPS + 50] - times[50]) / _STEPS

        with ThreadPoolExecutor(_SEQUENCES) as readers:
            return sum(readers.map(read, range(_SEQUENCES))) / _SEQUENCES


def _serve(parent: Connection, waiting: int) -> None:
    with (
        WordModel(_decoder(), _SEQUENCES, {}, waiting) as model,
        in_thread(create_app(model, "words"), model) as (url, _),
    ):
        parent.send(url.removeprefix("http://"))
        with contextlib.suppress(EOFError):
            parent.recv()


def _ask(host: str, seed: int) -> str:
    """Gives what became of the request."""
    draws = random.Random(seed)
    opening = random.Random(draws.randrange(12)).choices(range(VOCABULARY), k=40)
    question = draws.choices(range(VOCABULARY), k=draws.randint(1, 60))
    streams, leaves = draws.random() < 0.7, draws.random() < _LEAVING
    count = (
        _CONTEXT // 2 if leaves else draws.randint(1, 24)
    )  # A slot that stayed taken would show.
    turns = ("system", opening), ("user", question)
    messages = [{"role": role, "content": as_words(tokens)} for role, tokens in turns]
    body = json.dumps({"messages": messages, "stream": streams, "max_tokens": count})
    with contextlib.closing(http.client.HTTPConnection(host, timeout=60)) as connection:
        connection.request(
            "POST", "/v1/chat/completions", body, {"Content-Type": "application/json"}
        )
        if leaves and (not streams or draws.random() < 0.3):
            time.sleep(draws.random())  # It may still be waiting, or have its slot.
            return "left"
        if (response := connection.getresponse()).status != 200:
            return f"status {response.status}"
        if streams:
            lines = (x.removeprefix(b"data: ") for x in response if x.startswith(b"data: {"))
            chunks = itertools.islice(lines, draws.randint(2, 12) if leaves else None)
            text = "".join(json.loads(x)["choices"][0]["delta"].get("content", "") for x in chunks)
        else:
            text = json.load(response)["choices"][0]["message"]["content"]
    if text != as_words(greedy_answer(opening + question, text.count(" ") if leaves else count)):
        return "wrong"
    return "left" if leaves else "right"


def _metrics(host: str) -> dict[str, float]:
    with contextlib.closing(http.client.HTTPConnection(host, timeout=60)) as connection:
        connection.request("GET", "/metrics")
        families = text_string_to_metric_families(connection.getresponse().read().decode())
        return {x.name.removeprefix("thor_trt_"): x.samples[0].value for x in families if x.samples}


def _load(clients: int, requests: int) -> bool:
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    # The server may hear of a client's next request before it hears that the last has left.
    server = context.Process(target=_serve, args=(theirs, 2 * clients))
    server.start()
    theirs.close()
    outcomes, mib, lost = Counter[str](), [], 0.0
    with ours, ThreadPoolExecutor(clients) as threads:
        host = ours.recv()
        for first in range(_ROUNDS):
            outcomes.update(
                threads.map(_ask, itertools.repeat(host), range(first, requests, _ROUNDS))
            )
            time.sleep(0.5)
            now = _metrics(host)
            lost = max(lost, _SEQUENCES - now["free_slots"] + now["waiting"])
            mib.append(now["process_resident_memory_bytes"] / 2**20)
    server.join()
    print(f"{clients} clients: {', '.join(f'{n} {x}' for x, n in outcomes.most_common())}")
    print(f"Slots lost: {lost:.0f}. Prompt tokens reused: {now['reused_tokens']:.0f}.")
    print(f"Memory after each quarter: {', '.join(f'{x:.1f}' for x in mib)} MiB")
    is_flat = mib[-1] - mib[1] <= _MOST_GROWTH_MIB
    return outcomes.keys() <= {"right", "left"} and not lost and is_flat


def main() -> int:
    parser = argparse.ArgumentParser(description="Load the server on loopback, without a GPU.")
    parser.add_argument("--clients", type=int, default=64, metavar="N")
    parser.add_argument("--requests", type=int, default=2000, metavar="N")
    args = parser.parse_args()
    direct = _direct_step_ms()
    ms, host_ms = http_step_ms(_decoder(), _SAMPLING, _SEQUENCES, _PROMPT, _STEPS)
    print(
        f"A step: {direct:.2f} ms directly, {ms:.2f} ms over HTTP ({direct / ms:.1%} of the rate)"
    )
    print(f"The server's thread: {1000 * host_ms:.0f} µs of CPU time a token", flush=True)
    return 0 if _load(args.clients, args.requests) else 1


if __name__ == "__main__":
    sys.exit(main())
