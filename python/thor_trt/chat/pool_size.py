"""How many sequences, slots and snapshots a language model gets."""

from __future__ import annotations

import math
from typing import NamedTuple

from thor_trt.chat.decoder import StateLayout
from thor_trt.errors import Error
from thor_trt.machine import gpu_driver, host_memory
from thor_trt.models.qwen import MAX_BATCH, MAX_SLOTS
from thor_trt.runtime.backend import Graph

_DEFAULT_SEQUENCES = 8
_REFERENCE_SEQUENCES = 2  # A CPU gains little from a batch, and copies the whole pool each step.
_DEFAULT_CACHE_BYTES = 4 << 30
_SNAPSHOTS_PER_SLOT = 4  # More than that would seldom be matched.


class PoolSize(NamedTuple):
    sequences: int
    slots: int
    snapshots: int


def check_pool_options(max_sequences: int | None, prefix_cache_gib: float | None) -> None:
    if max_sequences is not None and max_sequences not in range(1, MAX_BATCH + 1):
        raise Error(f"max_sequences is {max_sequences!r}; give 1 to {MAX_BATCH}.")
    if prefix_cache_gib is not None and not 0 <= prefix_cache_gib < math.inf:
        raise Error(f"prefix_cache_gib is {prefix_cache_gib!r}; give 0 or more.")


def choose_pool_size(
    graph: Graph,
    drafter: Graph | None,
    context: int,
    max_sequences: int | None,
    prefix_cache_gib: float | None,
) -> PoolSize:
    """By default, the sequences take up to a quarter of the free memory and the cache an eighth."""
    layout, free = StateLayout.of(graph, context), graph.backend.free_bytes()
    slot_bytes = layout.slot_bytes + (StateLayout.of(drafter, context).slot_bytes if drafter else 0)
    on_cpu, most = graph.backend.name == "reference", graph.largest("batch") or MAX_BATCH
    if max_sequences is None:
        usual = _REFERENCE_SEQUENCES if on_cpu else _DEFAULT_SEQUENCES
        max_sequences = max(1, min(usual, most, free // 4 // slot_bytes))
    elif max_sequences > most:
        raise Error(
            f"the engine takes up to {most} sequences, not {max_sequences}. Ask for fewer, or run "
            "`python -m engines build` on the bundle with a smaller --max-context."
        )
    if prefix_cache_gib is None:
        budget = max(layout.recurrent_bytes, min(_DEFAULT_CACHE_BYTES, free // 8))
    else:
        budget = int(prefix_cache_gib * 2**30)
    sequences = int(max_sequences)
    room = (graph.largest("slots") or MAX_SLOTS) - sequences
    spare = min(sequences, room, budget // 2 // slot_bytes)
    slots, left = sequences + spare, budget - spare * slot_bytes
    snapshots = min(_SNAPSHOTS_PER_SLOT * slots, left // max(1, layout.recurrent_bytes))
    if on_cpu or gpu_driver.shares_host_memory():  # There, taking too much can end the process.
        host_memory.require(
            slots * slot_bytes + snapshots * layout.recurrent_bytes,
            f"a context of {context} tokens",
            "Give a smaller maximum context, fewer sequences or a smaller prefix cache.",
        )
    return PoolSize(sequences, slots, snapshots)
