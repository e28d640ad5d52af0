"""A decoder graph that costs nothing, and whose logits depend on every bit of a slot's state.

Its recurrent state is a hash of the tokens, and its cache holds the hash at each position. So any
wrong snapshot, stale key or mixed-up row changes the answer, and nothing else does. Its drafter
guesses right, but for one hash in four, if its own inputs and cache are right.
"""

import itertools
import threading
import zlib
from pathlib import Path
from unittest import mock

import numpy as np
import torch
from ml_dtypes import bfloat16

import thor_trt
from thor_trt.bundle.ports import Port
from thor_trt.chat.drafting import DraftPolicy
from thor_trt.models.qwen import MAX_DRAFTS, STEP_ROWS
from thor_trt.runtime.backend import Graph
from thor_trt.runtime.eager.arrays import TorchArray
from thor_trt.runtime.eager.backend import TorchBackend

INT32, FLOAT32 = np.dtype(np.int32), np.dtype(np.float32)
VOCABULARY, HEADS = 800, 2
KEPT_HASHES = 1 + MAX_DRAFTS  # The state has one for each position that a step may go back to.
SNAPSHOT_BYTES = 4 * KEPT_HASHES

_COUNTS = dict.fromkeys(("lengths", "positions", "slots"), Port(INT32, ("batch",))) | {
    "input_ids": Port(INT32, ("batch", "tokens"))
}
_HIDDEN = Port(INT32, ("batch", "tokens", 1))


def _next_hash(previous, token):
    return zlib.crc32(np.int32(token).tobytes(), previous) >> 1


def _keys(hashes):
    return np.array(hashes, INT32) ^ np.arange(HEADS, dtype=INT32)[:, None]


def _logits(cache):
    generator = np.random.default_rng(zlib.crc32(cache.tobytes()))
    return generator.standard_normal(VOCABULARY, FLOAT32).astype(bfloat16).astype(FLOAT32)


def _hashes(tokens, start=0):
    return list(itertools.accumulate(tokens, _next_hash, initial=start))[1:]


def fresh_logits(tokens):
    """After `tokens`, with no pool or scheduler."""
    return _logits(_keys(_hashes(tokens)))


def fresh_answer(prompt, count):
    tokens = list(prompt)
    for _ in range(count):
        tokens.append(int(fresh_logits(tokens).argmax()))
    return tokens[len(prompt) :]


def drafts_right_after(tokens):
    return _hashes(tokens)[-1] % 4 > 0


class _NumpyGraph(Graph):
    def release(self):
        pass

    def _prepare(self, inputs, outputs, updated):
        def call():
            results = self._run(**{name: x.tensor.numpy() for name, x in inputs.items()})
            return {name: TorchArray(torch.as_tensor(x)) for name, x in results.items()}

        return call


class HashingGraph(_NumpyGraph):
    """`calls` has each call's shape. `before_call` can hold a call back, or fail it."""

    def __init__(self, backend):
        inputs = _COUNTS | {
            "logit_rows": Port(INT32, ("rows",)),
            "hash": Port(INT32, ("slots", KEPT_HASHES)),
            "cache": Port(INT32, ("slots", HEADS, "capacity", 1)),
        }
        outputs = {"logits": Port(np.dtype(bfloat16), ("rows", VOCABULARY)), "hidden": _HIDDEN}
        super().__init__(backend, inputs, outputs, ["hash", "cache"])
        self.calls, self.before_call = [], lambda: None

    def hold(self):
        """From now on, each call needs a `release` of the result."""
        gate = threading.Semaphore(0)
        self.before_call = lambda: gate.acquire(timeout=20)
        return gate

    def resume(self, gate):
        self.before_call = lambda: None
        gate.release()

    def _run(self, input_ids, lengths, positions, slots, logit_rows, hash, cache):
        self.before_call()
        self.calls.append(input_ids.shape)
        batch, width = input_ids.shape
        assert len(set(slots)) == batch and (batch == 1 or batch * width <= STEP_ROWS)
        hidden, seen = np.zeros((batch, width, 1), INT32), {}
        for row, (length, start, slot) in enumerate(zip(lengths, positions, slots, strict=True)):
            if length:
                previous = int(hash[slot, start % KEPT_HASHES]) if start else 0
                hidden[row, :length, 0] = hashes = _hashes(input_ids[row, :length], previous)
                cache[slot, :, start : start + length, 0], hash[slot] = _keys(hashes), 0
                for index in range(length):
                    seen[row * width + index] = cache[slot, :, : start + index + 1]
                    if width <= KEPT_HASHES or index == length - 1:
                        hash[slot, (start + index + 1) % KEPT_HASHES] = hashes[index]
        padding = np.full(VOCABULARY, np.nan, FLOAT32)
        logits = np.stack([_logits(seen[x]) if x in seen else padding for x in logit_rows])
        return {"logits": torch.from_numpy(logits).bfloat16(), "hidden": hidden}


class HashingDrafter(_NumpyGraph):
    def __init__(self, backend):
        inputs = _COUNTS | {"hidden": _HIDDEN, "cache": Port(INT32, ("slots", 1, "capacity", 1))}
        outputs = {
            "draft_ids": Port(INT32, ("batch", 1)),
            "draft_hidden": Port(INT32, ("batch", 1, 1)),
            "draft_positions": Port(INT32, ("batch",)),
            "logits": Port(np.dtype(bfloat16), ("batch", VOCABULARY)),
        }
        super().__init__(backend, inputs, outputs, ["cache"])

    def _run(self, input_ids, hidden, lengths, positions, slots, cache):
        ids, hashes = np.zeros((2, len(slots), 1), INT32)
        for row, (length, start, slot) in enumerate(zip(lengths, positions, slots, strict=True)):
            if length > 0 and (end := start + length) <= cache.shape[2]:
                cache[slot, 0, start:end] = hidden[row, :length]
                last = _next_hash(int(hidden[row, length - 1, 0]), input_ids[row, length - 1])
                best = _logits(_keys([*cache[slot, 0, :end, 0], last])).argmax()
                ids[row], hashes[row] = (best + (last % 4 == 0)) % VOCABULARY, last
        following = positions + lengths
        return {"draft_ids": ids, "draft_hidden": hashes[..., None], "draft_positions": following}


def drafting(*counts):
    """Within it, steps take these numbers of drafts in turn, whatever they cost."""
    turns = itertools.cycle(counts)

    def choose(policy, chances):
        return min(next(turns), policy.most_for(len(chances)))

    return mock.patch.object(DraftPolicy, "choose", choose)


def open_model(folder=Path("no tokenizer"), *, drafter=False, **options):
    """A greedy LanguageModel with no stop token, and its graph."""
    backend = TorchBackend("reference")
    graph = backend._graphs["decoder"] = HashingGraph(backend)
    if drafter:
        backend.parts, backend._graphs["drafter"] = ["drafter"], HashingDrafter(backend)
    config = {"sampling": {}, "max_positions": 1 << 16, "max_new_tokens": 4, "stop_tokens": []}
    opened = {"config": config}, backend
    with mock.patch("thor_trt.chat.language_model.open_backend", return_value=opened):
        return thor_trt.LanguageModel(folder, **options), graph


def pieces(text, tokens):
    detokeniser = text.detokeniser()
    return list(filter(None, [*map(detokeniser.add, tokens), detokeniser.finish()]))


def ids(generation):
    return [token.id for token in generation]
