"""The clients of `qwen_http_N`, in a process of their own so that they hold no GIL of the server's.

Each of the model's tokens is one word. It prints a line when the timing starts, and another with
the milliseconds a step when it ends.
"""

from __future__ import annotations

import http.client
import json
import sys
import threading
import time
from typing import Any
from urllib.parse import urlsplit

_TIMEOUT_SECONDS = 120


class _Client(threading.Thread):
    def __init__(self, url: str, body: dict[str, Any], warm_up: int) -> None:
        super().__init__(daemon=True)
        self._url, self._body, self._warm_up = url, body, warm_up
        self.tokens, self.warm = 0, threading.Event()
        self.goal, self.reached = sys.maxsize, threading.Event()
        self.arrivals: list[tuple[float, int]] = []

    def run(self) -> None:
        try:
            connection = http.client.HTTPConnection(
                urlsplit(self._url).netloc, timeout=_TIMEOUT_SECONDS
            )
            headers = {"Content-Type": "application/json"}
            connection.request("POST", "/v1/chat/completions", json.dumps(self._body), headers)
            if (response := connection.getresponse()).status != 200:
                raise AssertionError(response.read())
            for line in response:
                if line.startswith(b"data: {"):
                    self._count(json.loads(line[len("data: ") :]))
        finally:
            self.warm.set()
            self.reached.set()

    def _count(self, chunk: dict[str, Any]) -> None:
        self.tokens += chunk["choices"][0]["delta"].get("content", "").count(" ")
        self.arrivals.append((time.perf_counter(), self.tokens))
        if self.tokens >= self._warm_up:
            self.warm.set()
        if self.tokens >= self.goal:
            self.reached.set()

    def step_ms(self, first: int) -> float:
        """From the chunk that brought it to `first` tokens."""
        (start, before), (end, after) = (
            next(x for x in self.arrivals if x[1] >= count) for count in (first, self.goal)
        )
        return 1000 * (end - start) / (after - before)


def main() -> None:
    job = json.loads(sys.stdin.readline())
    clients = [_Client(job["url"], body, job["warm_up"]) for body in job["bodies"]]
    for client in clients:
        client.start()
    for client in clients:
        client.warm.wait()
    firsts = [client.tokens + 1 for client in clients]
    for client, first in zip(clients, firsts, strict=True):
        client.goal = first + job["steps"]
    print("start", flush=True)
    for client in clients:
        client.reached.wait()
    if not all(client.is_alive() for client in clients):
        raise AssertionError("an answer ended while the batch was timed")
    print(sum(map(_Client.step_ms, clients, firsts)) / len(clients), flush=True)
    sys.stdin.read()  # The answers run on until the server has read its counters.


if __name__ == "__main__":
    main()
