"""A decoder behind the real server, for `qwen_http_N` and the load test."""

from __future__ import annotations

import gc
import json
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from thor_trt.bundle.manifest import TEMPLATE_NAME, TOKENIZER_NAME
from thor_trt.chat.language_model import LanguageModel
from thor_trt.chat.steps import Steps
from thor_trt.chat.text import ChatText
from thor_trt.server.app import create_app
from thor_trt.server.running import in_thread

_WARM_UP_STEPS = 8


class WordModel(LanguageModel):
    """Token 7 is the word " w7", so that every token costs the server a chunk. None stops it."""

    def __init__(
        self,
        steps: Steps,
        sequences: int,
        sampling: Mapping[str, Any],
        max_waiting: int | None = None,
    ) -> None:
        decoder = steps.decoder
        words = {f"Ġw{id_}": id_ for id_ in range(decoder.vocabulary)}
        tokenizer = Tokenizer(models.WordLevel(words, "Ġw0"))
        spaced = pre_tokenizers.ByteLevel(add_prefix_space=True, use_regex=False)
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
            [pre_tokenizers.WhitespaceSplit(), spaced]
        )
        tokenizer.decoder = decoders.ByteLevel()
        with tempfile.TemporaryDirectory() as folder:
            tokenizer.save(f"{folder}/{TOKENIZER_NAME}")
            template = "{% for message in messages %}{{ message.content }}{% endfor %}"
            Path(folder, TEMPLATE_NAME).write_text(template)
            text = ChatText(Path(folder), decoder.context)
        limits = dict.fromkeys(("max_positions", "max_new_tokens"), decoder.context)
        config = {"sampling": sampling, "stop_tokens": [], **limits}
        self._start(steps, config, text, sequences, max_waiting, lambda: None)


def as_words(tokens: list[int]) -> str:
    return "".join(f" w{token}" for token in tokens)


def http_step_ms(
    device: Steps, sampling: Mapping[str, Any], batch: int, context: int, steps: int
) -> tuple[float, float]:
    """A step's time as `batch` streaming clients see it, and the server's CPU time for a token."""
    draws, vocabulary = random.Random(0), device.decoder.vocabulary
    prompts = (as_words(draws.choices(range(vocabulary), k=context)) for _ in range(batch))
    bodies = [
        {"messages": [{"role": "user", "content": x}], "stream": True, "seed": seed}
        for seed, x in enumerate(prompts)
    ]
    command = [sys.executable, "-I", str(Path(__file__).with_name("http_clients.py"))]
    with (
        WordModel(device, batch, sampling) as model,
        in_thread(create_app(model, "words"), model) as (url, thread),
        subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
        ) as child,
    ):
        assert child.stdin and child.stdout and thread.ident
        job = {"url": url, "bodies": bodies, "warm_up": _WARM_UP_STEPS, "steps": steps}
        gc.collect()  # What the set-up left would otherwise be collected while the clock runs.
        print(json.dumps(job), file=child.stdin, flush=True)
        clock = time.pthread_getcpuclockid(thread.ident)
        child.stdout.readline()
        start, before = time.clock_gettime(clock), model.counters()
        result = child.stdout.readline()
        end, after = time.clock_gettime(clock), model.counters()
    if not (result and before.running == after.running == batch):
        raise AssertionError("the clients failed, or an answer ended while the batch was timed")
    tokens = max(1, after.generated_tokens - before.generated_tokens)
    return float(result), 1000 * (end - start) / tokens
