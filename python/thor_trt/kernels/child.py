"""The process that runs one check, because a bad kernel hangs or ruins the process that it is in.

It gets ready, waits for a line of input, and answers with lines of JSON that add to one result.
"""

from __future__ import annotations

import json
import os
import signal
import sys
from collections.abc import Callable, Iterator
from typing import Any

from thor_trt import contracts
from thor_trt.errors import Error
from thor_trt.kernels.node import CheckedNode


def _judge(node: CheckedNode, action: str, subject: str) -> Iterator[dict[str, Any]]:
    tactic = next(tactic for tactic in node.tactics if tactic.name == subject)
    passed, detail = node.judge(tactic)
    yield {"passed": passed, "detail": detail}
    if passed and action == "time":
        try:
            yield {"milliseconds": node.milliseconds(tactic)}
        except Error as error:
            if "out of memory" in str(error):
                raise
            yield {"passed": False, "detail": f"at a model's size, {error}"}


def serve(check: Callable[[CheckedNode, str, str], Iterator[dict[str, Any]]]) -> None:
    """Answers with `check(node, action, subject)`, and ends the process."""
    action, op_name, subject = sys.argv[1:]
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent reports it, and ends this process.
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # Kernels and TensorRT may print.
    try:
        node = CheckedNode(CheckedNode(contracts.OPS[op_name]()).cases()[0])
        node.open_device()
        if sys.stdin.readline():
            for answer in check(node, action, subject):
                print(json.dumps(answer), file=answers, flush=True)
    except Error as error:
        print(json.dumps({"passed": None, "detail": str(error)}), file=answers, flush=True)
    sys.stdout.flush()
    os._exit(0)  # An orderly exit would wait for a GPU that may never answer.


if __name__ == "__main__":
    serve(_judge)
