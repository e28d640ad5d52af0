"""Floors, flags and the sampled checks."""

from collections import Counter
from types import SimpleNamespace

import pytest
import torch

from benchmarks.common import floors
from benchmarks.common.cliffs import flags
from benchmarks.common.floors import Demand
from benchmarks.common.row import Row
from benchmarks.qwen.qwen_check import Checker
from benchmarks.wan.sampled_attention import defined_rows, sampled_attention
from tests.plugins.ops import cases
from tests.plugins.ops.fused_moe_cases import moe_case
from tests.plugins.ops.gated_attention_cases import gated_attention_case
from thor_trt import definitions
from thor_trt.kernels import native

ROW = Row("row", "card", 10, "peer", 20, 0)


@pytest.mark.parametrize(
    ("flops", "size", "floor_ms", "bound"),
    [
        ({"w4a8": 2e12, "fp8": 1e12, "bf16": 1e12}, 8e9, 5, "products"),
        ({"w8a8": 1e12}, 8e9, 4, "bytes"),
        ({"w4a4": 1e12}, 8e9, None, None),
    ],
)
def test_the_floor_is_the_longer_of_products_and_bytes(monkeypatch, flops, size, floor_ms, bound):
    rates = {"fp8_tflops": 1000, "bf16_tflops": 500, "copy_gbps": 2000}
    monkeypatch.setattr(floors, "ceilings", lambda: rates)
    entry = floors.with_floor(ROW, Demand(Counter(flops), size)).to_json()
    assert entry["floor_ms"] == pytest.approx(floor_ms) and entry.get("floor_by") == bound


def test_only_the_filled_cache_and_the_chosen_experts_count(monkeypatch):
    monkeypatch.setattr(native, "tactic", lambda op: SimpleNamespace(arithmetic="bf16"))
    demand = floors.plugin_demand(*gated_attention_case((1,), (9,), capacity=96, heads=(4, 2)))
    assert demand == Demand(Counter(bf16=4 * 4 * 256 * 10), 2 * 2 * 10 * 256 * 2 + 2 * 256 * 4)

    op, (x, *weights) = moe_case((1, 1), 128, 64, 16, top_k=4, expert_format="bf16")
    one, alike = (floors.plugin_demand(op, [x.repeat(1, n, 1), *weights]) for n in (1, 8))
    unread = 12 * 3 * 128 * 64 * 2
    assert one.bytes == alike.bytes == sum(tensor.nbytes for tensor in weights) - unread


@pytest.mark.parametrize(
    ("tokens", "ms", "floor_ms", "mib", "expected"),
    [
        (1001, 1.2, 1, 110, []),
        (1001, 1.4, 1, 100, ["cliff"]),
        (1001, 0.7, 1, 100, ["cliff"]),
        (2000, 4, 4, 200, []),
        (2000, 4, 2, 400, ["cliff", "memory"]),
    ],
)
def test_a_sweep_flags_cliffs_and_memory(tokens, ms, floor_ms, mib, expected):
    def row(tokens, ms, floor_ms, mib):
        return Row("", "", ms, "", 1, 0, floor_ms, {"tokens": tokens, "peak_bytes": mib << 20})

    found = flags(row(1000, 1, 1, 100), row(tokens, ms, floor_ms, mib))
    assert [flag.partition(":")[0] for flag in found] == expected


def test_sampled_attention_is_the_definition_on_its_rows():
    op, inputs = cases.attention_case((1, 5, 21, 22), heads=1, kept=1)
    (whole,) = definitions.run(op, inputs)
    with sampled_attention():
        (some,) = definitions.run(op, inputs)
    actual, expected = defined_rows(whole, some)
    assert torch.equal(actual, expected) and len(actual) == 7 * op.query_block + 6
    with pytest.raises(AssertionError):
        defined_rows(some, some)


@pytest.mark.parametrize(
    "case",
    [
        lambda: gated_attention_case((70,), (9,)),
        lambda: gated_attention_case((1,), (40,)),
        lambda: moe_case((1, 20), 128, 64, 6),
        lambda: cases.linear_case(weight_format="fp8"),
    ],
)
def test_the_checker_passes_the_definition_and_fails_a_lost_last_row(case):
    def faulty(op, inputs):
        outputs = definitions.run(op, inputs)
        outputs[0][:, -1] = 0
        return outputs

    checker = Checker(definitions.run)
    checker(*case())
    assert checker.error < 0.04
    with pytest.raises(AssertionError, match="off by"):
        Checker(faulty)(*case())
