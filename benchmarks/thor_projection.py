"""Projects times on Thor from the published rows of `thor_sms_wan` and `thor_sms_qwen`.

It measures nothing itself, and needs no GPU. `--write` puts its tables into docs/performance.md.
"""

from __future__ import annotations

import argparse
import collections
import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from benchmarks.page.regions import filled, table
from benchmarks.page.tables import Entry
from benchmarks.thor.items import GIGABYTES, Item
from benchmarks.thor.trace import STANDARD

PAGE = Path(__file__).parents[1] / "docs/performance.md"
_RESULTS = PAGE.with_suffix("") / "results.json"
_PREFIX, _LISTED = "thor_sms_", 10


@dataclass(frozen=True)
class Rates:
    teraflops: Mapping[str, float]  # By arithmetic.
    gigabytes: float
    overlaps: bool  # Whether a tensor-core kernel's traffic hides behind its products.

    def limits(self, item: Item) -> dict[str, float]:
        """Milliseconds for one launch."""
        products = item.flops and item.flops / self.teraflops[item.arithmetic] / 1e9
        memory = item.bytes / self.gigabytes / 1e6
        return {"memory": memory, "tensor cores": products, "SMs": item.ms}

    def ms(self, items: Iterable[Item]) -> float:
        return sum(
            x.times * (sum if x.flops and not self.overlaps else max)(self.limits(x).values())
            for x in items
        )


_GEMMS = {"nvfp4": 450, "fp8": 270}
FAST = Rates(_GEMMS | {"bf16": 160, "fp8 attention": 208, "bf16 attention": 104}, GIGABYTES, True)
SLOW = Rates(_GEMMS | {"bf16": 110, "fp8 attention": 104, "bf16 attention": 104}, 216, False)

# Calls of each graph. The VAE's first latent frame is one frame where the others are four.
_STEPS, _LATENTS = 4, 20.25
_VIDEO = {"text_encoder": 1, "transformer_480p": _STEPS, "decoder_480p": _LATENTS}
_VIDEOS: dict[str, dict[str, float]] = {
    "832x480": _VIDEO,
    "with `--decoder fast`": _VIDEO | {"decoder_480p": 0, "fast_decoder": 21},
    "from an image": _VIDEO | {"encoder": _LATENTS},
    "with dense attention": _VIDEO | {"transformer_480p": 0, "transformer_dense": _STEPS},
    "with FP8 weights": _VIDEO | {"transformer_480p": 0, "transformer_fp8": _STEPS},
    "1280x720": {"text_encoder": 1, "transformer_720p": _STEPS, "decoder_720p": _LATENTS},
}
_MORE_PIXELS = 1280 * 720 / (832 * 480)
_MP4_SECONDS = 2.6  # At 832x480, in the rehearsal of the README. The VAE decodes meanwhile.
_MODELS = {"80b": "Qwen3-Next-80B", "35b": "Qwen3.6-35B-A3B", "27b": "Qwen3.8-27B"}
_TOKENS = {"decode": 1, "speculate": 2.9, "streams": 8, "prefill": 2048}
_PUBLISHED = {
    "35b": [
        ("*Measured: TensorRT Edge-LLM 0.10*", "86.6", "109", "294", "10,950"),
        ("*Measured: FlashRT*", "102.6", "107", "", "5,400"),
    ],
    "27b": [("*Measured: TensorRT Edge-LLM 0.10, Qwen3.5-27B*", "14.8", "35", "146", "4,560")],
}

Items = Mapping[str, Sequence[Item]]


def tables(entries: Sequence[Entry]) -> dict[str, str]:
    items = {
        entry["name"].removeprefix(_PREFIX): [Item(*x) for x in entry["items"]]
        for entry in entries
        if "items" in entry
    }
    items["decoder_720p"] = list(map(_at_720p, items["decoder_480p"]))
    stages = ("Text encoder", "Denoising", "VAE", "To the last frame", "To the MP4")
    speeds = ("Plain", "Speculating", "8 streams", "Prefill")
    return {
        "rates": _rates(),
        "wan": table(("Projected seconds", *stages), _video_rows(items)),
        "qwen": table(("Tokens a second", *speeds), _qwen_rows(items)),
        "largest_video": _largest(_of_video(items, _VIDEO)),
        "largest_decode": _largest(items["80b_decode"]),
        "largest_prefill": _largest(items["80b_prefill"]),
    }


def _at_720p(item: Item) -> Item:
    """The VAE's standard nodes are mostly its attention, which grows with the pixels' square."""
    return item._replace(times=item.times * _MORE_PIXELS ** (2 if item.name == STANDARD else 1))


def _rates() -> str:
    def cells(rates: Rates) -> list[str]:
        groups = _GEMMS.keys() | {"bf16"}, {"fp8 attention", "bf16 attention"}
        figures = ([f"{x:g}" for kind, x in rates.teraflops.items() if kind in y] for y in groups)
        time = "The longer" if rates.overlaps else "The sum"
        return [*map(", ".join, figures), f"{rates.gigabytes:g}", time]

    titles = ["NVFP4, FP8 and BF16 GEMM, TFLOP/s", "FP8 and BF16 attention, TFLOP/s"]
    titles += ["Memory, GB/s", "Of its products and its bytes, a tensor-core kernel takes"]
    rows = zip(titles, cells(FAST), cells(SLOW), strict=True)
    return table(("Rate", "Fast end", "Slow end"), rows)


def _of_video(items: Items, calls: Mapping[str, float]) -> list[Item]:
    def named(graph: str, name: str) -> str:
        return name if name.startswith("decoder.") else f"{graph.rpartition('_')[0]}: {name}"

    return [
        item._replace(name=named(graph, item.name), times=item.times * count)
        for graph, count in calls.items()
        for item in items[graph]
    ]


def _video_rows(items: Items) -> Iterator[list[str]]:
    for title, calls in _VIDEOS.items():
        ends = (_video_seconds(items, calls, rates) for rates in (FAST, SLOW))
        yield [title, *map(_span, *ends)]


def _video_seconds(items: Items, calls: Mapping[str, float], rates: Rates) -> list[float]:
    def seconds(*starts: str) -> float:
        return sum(n * rates.ms(items[x]) for x, n in calls.items() if x.startswith(starts)) / 1000

    decoding, whole = seconds("decoder", "fast_decoder"), seconds("")
    mp4 = _MP4_SECONDS * (_MORE_PIXELS if "decoder_720p" in calls else 1)
    stages = [seconds("text"), seconds("transformer"), seconds("encoder") + decoding]
    return [*stages, whole, whole + max(0, mp4 - decoding)]


def _qwen_rows(items: Items) -> Iterator[Sequence[str]]:
    for model, title in _MODELS.items():
        speeds = (
            _span(*(1000 * tokens / x.ms(items[f"{model}_{kind}"]) for x in (SLOW, FAST)))
            for kind, tokens in _TOKENS.items()
        )
        yield [f"**Projected: {title}**", *speeds]
        yield from _PUBLISHED.get(model, ())


def _largest(items: Sequence[Item]) -> str:
    """At the fast end."""
    groups = collections.defaultdict(list)
    for item in items:
        groups[item.name, item.kernel].append(item)
    largest, total = sorted(groups.items(), key=lambda x: -FAST.ms(x[1])), FAST.ms(items)
    header = ("Node", "Kernel", "Projected ms", "Share", "Limited by", "Could sustain, GB/s")
    return table(header, ([*key, *_cells(group, total)] for key, group in largest[:_LISTED]))


def _cells(group: Sequence[Item], total_ms: float) -> list[str]:
    limits: dict[str, float] = collections.defaultdict(float)
    for item in group:
        for limit, ms in FAST.limits(item).items():
            limits[limit] += ms * item.times
    has_rate, ms = limits["SMs"] and limits["memory"], FAST.ms(group)
    rate = f"{FAST.gigabytes * limits['memory'] / limits['SMs']:.0f}" if has_rate else ""
    return [_two_digits(ms), f"{ms / total_ms:.0%}", max(limits, key=limits.__getitem__), rate]


def _span(low: float, high: float) -> str:
    return " to ".join(dict.fromkeys(map(_two_digits, (low, high))))


def _two_digits(value: float) -> str:
    return f"{float(f'{value:.2g}'):,g}"


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.thor_projection", description=__doc__
    )
    parser.add_argument("--write", action="store_true", help="also into docs/performance.md")
    write, texts = parser.parse_args().write, tables(json.loads(_RESULTS.read_text()))
    print("A projection, not a measurement.", *texts.values(), sep="\n\n")
    if write:
        PAGE.write_text(filled(PAGE.read_text(), texts))


if __name__ == "__main__":
    main()
