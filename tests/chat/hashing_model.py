"""A decoder graph that costs nothing, and whose logits depend on every bit of a slot's state.

Its recurrent state is a hash of the tokens, and its cache holds the hash at each position. So any
wrong snapshot, stale key or mixed-up row changes the answer, and nothing else does.
"""

import threading
import zlib
from pathlib import Path
from unittest import mock

import numpy as np
import torch

import thor_trt
from thor_trt.bundle.ports import Port
from thor_trt.runtime.backend import Graph
from thor_trt.runtime.eager.arrays import TorchArray
from thor_trt.runtime.eager.backend import TorchBackend

INT32, FLOAT32 = np.dtype(np.int32), np.dtype(np.float32)
VOCABULARY, HEADS = 800, 2


def _next_hash(previous, token):
    return zlib.crc32(np.int32(token).tobytes(), previous) >> 1


def _logits(cache):
    return np.random.default_rng(zlib.crc32(cache.tobytes())).standard_normal(VOCABULARY, FLOAT32)


def fresh_logits(tokens):
    """After `tokens`, with no pool or scheduler."""
    hashes = [0]
    for token in tokens:
        hashes.append(_next_hash(hashes[-1], token))
    return _logits(np.array(hashes[1:], INT32) ^ np.arange(HEADS, dtype=INT32)[:, None])


def fresh_answer(prompt, count):
    tokens = list(prompt)
    for _ in range(count):
        tokens.append(int(fresh_logits(tokens).argmax()))
    return tokens[len(prompt) :]


class HashingGraph(Graph):
    """`calls` has each call's shape. `before_call` can hold a call back, or fail it."""

    def __init__(self, backend):
        inputs = dict.fromkeys(("lengths", "positions", "slots"), Port(INT32, ("batch",))) | {
            "input_ids": Port(INT32, ("batch", "tokens")),
            "logit_rows": Port(INT32, ("rows",)),
            "hash": Port(INT32, ("slots", 1)),
            "cache": Port(INT32, ("slots", HEADS, "capacity", 1)),
        }
        outputs = {
            "logits": Port(FLOAT32, ("rows", VOCABULARY)),
            "candidates": Port(FLOAT32, ("rows", 256)),
        }
        super().__init__(backend, inputs, outputs, ["hash", "cache"])
        self.calls, self.before_call = [], lambda: None

    def release(self):
        pass

    def hold(self):
        """From now on, each call needs a `release` of the result."""
        gate = threading.Semaphore(0)
        self.before_call = lambda: gate.acquire(timeout=20)
        return gate

    def resume(self, gate):
        self.before_call = lambda: None
        gate.release()

    def _prepare(self, inputs, outputs, updated):
        return lambda: self._run(**{name: x.tensor.numpy() for name, x in inputs.items()})

    def _run(self, input_ids, lengths, positions, slots, logit_rows, hash, cache):
        self.before_call()
        self.calls.append(input_ids.shape)
        assert len(set(slots)) == len(slots) and (lengths == input_ids.shape[1]).all()
        rows = []
        for ids, start, slot in zip(input_ids, positions, slots, strict=True):
            hashes = [int(hash[slot, 0]) if start else 0]
            for token in ids:
                hashes.append(_next_hash(hashes[-1], token))
                rows.append(cache[slot, :, : start + len(hashes) - 1])
            hash[slot] = hashes[-1]
            cache[slot, :, start : start + len(ids), 0] = hashes[1:] ^ np.arange(HEADS)[:, None]
        logits = torch.from_numpy(np.stack([_logits(rows[x]) for x in logit_rows]))
        best, ids = logits.topk(128)
        return {"logits": TorchArray(logits), "candidates": TorchArray(torch.cat((best, ids), 1))}


def open_model(folder=Path("no tokenizer"), **options):
    """A greedy LanguageModel with no stop token, and its graph."""
    backend = TorchBackend("reference")
    graph = backend._graphs["decoder"] = HashingGraph(backend)
    config = {"sampling": {}, "max_positions": 1 << 16, "max_new_tokens": 4, "stop_tokens": []}
    opened = {"config": config}, backend
    with mock.patch("thor_trt.chat.language_model.open_backend", return_value=opened):
        return thor_trt.LanguageModel(folder, **options), graph


def pieces(text, tokens):
    detokeniser = text.detokeniser()
    return list(filter(None, [*map(detokeniser.add, tokens), detokeniser.finish()]))


def ids(generation):
    return [token.id for token in generation]
