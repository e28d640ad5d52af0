"""Compare a Qwen bundle's prompts, logits and greedy tokens with transformers.

An error is a token's relative L2 distance from transformers in FP32, averaged, so that one near tie
in a router does not decide it. A bundle may have a set multiple of the error that transformers
itself has when it plainly rounds what the bundle rounds.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from export.qwen.config import Config
from export.qwen.drafter import choose_drafter_layers
from export.qwen.options import Options, is_expert, is_routed
from export.qwen.precision import calibrate, choose_layers
from export.qwen.source import reopen_source
from export.qwen.verify.drafter import run_drafter, run_upstream_drafter
from export.qwen.verify.slots import compare_batch, compare_drafts
from export.qwen.verify.upstream import Outputs, run_model
from export.rounding.precision import Layer
from export.verify.finding import BF16_MULTIPLE, Finding, conclude, report
from export.verify.qwen_prompts import compare_prompts
from thor_trt.chat.decoder import Decoder
from thor_trt.contracts import FusedMoe
from thor_trt.errors import Error
from thor_trt.kernels.node import CheckedNode
from thor_trt.models.qwen import DRAFTER, MODEL, PART
from thor_trt.runtime.backend import Graph
from thor_trt.runtime.loading import open_backend

PROMPT_TOKENS, NEW_TOKENS = 70, 16  # The prompt is longer than a chunk of DeltaNet's prefill.
QUANTISED_MULTIPLE = 1.5
NEAR_TIE = 4  # In standard deviations of the noise that rounding gives a logit.


def verify(bundle: Path, model: str | None, backend: str) -> bool:
    """Prints a line for each comparison, and returns whether all were within their limits."""
    manifest, opened = open_backend(bundle, backend, MODEL)
    backend = opened.name
    source = reopen_source(manifest["source"], model)
    options = Options.of_manifest(manifest["options"])
    if options.drafter and not source.drafter:
        raise Error(
            "the bundle has a drafter, and the checkpoint has no multi-token prediction head. "
            "Give --model the checkpoint that the bundle was exported from."
        )
    source.fetch(options.nvfp4_convention)
    tokens, ours = _generate(opened.open(PART), source.config)
    verdicts = [
        x(opened.open(PART), source.config.vocabulary) for x in (compare_batch, compare_drafts)
    ]
    if options.drafter:
        draft_rows, drafts = run_drafter(
            opened.open(PART), opened.open(DRAFTER), tokens, PROMPT_TOKENS
        )
    opened.close_all()  # On Thor, transformers needs the same memory.
    layers = calibrate(choose_layers(source.weights, options), source.weights)
    # transformers reads our tokens, so that one near tie does not spoil the steps after it.
    inputs = source.config, source.weights, torch.tensor(tokens[:-1])
    exact, exact_hidden = run_model(*inputs)
    rounded_inputs = _layers_with_rounded_inputs(layers, backend)
    rounded, rounded_hidden = run_model(*inputs, layers, rounded_inputs)

    yardstick = _mean_token_error(rounded, exact)
    rounds_weights = any(x.rounded and x.weight_format != "bf16" for x in layers.values())
    multiple = QUANTISED_MULTIPLE if rounded_inputs or rounds_weights else BF16_MULTIPLE
    verdicts.append(compare_prompts(bundle, source))
    for phase, rows in {
        "prefill": slice(PROMPT_TOKENS),
        "decode": slice(PROMPT_TOKENS, None),
    }.items():
        rule = f"{multiple} times transformers' {yardstick:.3g} when rounded alike"
        finding = Finding(_mean_token_error(ours[rows], exact[rows]), multiple * yardstick, rule)
        verdicts.append(finding.report(f"{phase} logits on {backend}"))

    steps = slice(-NEW_TOKENS, None)
    chosen = exact[steps].gather(1, torch.tensor(tokens[steps])[:, None])[:, 0]
    gaps = exact[steps].amax(1) - chosen
    margin = NEAR_TIE * multiple * (rounded - exact).square().mean().sqrt()
    equal, wrong = int((gaps == 0).sum()), int((gaps > margin).sum())
    line = (
        f"greedy tokens on {backend}: {equal} of {NEW_TOKENS} are transformers', "
        f"{NEW_TOKENS - equal - wrong} are near ties and {wrong} are wrong"
    )
    verdicts.append(report(not wrong, line))

    if options.drafter:
        layers |= choose_drafter_layers(source, options, layers)
        theirs = run_upstream_drafter(source, tokens[1:], exact_hidden)
        alike = run_upstream_drafter(source, tokens[1:], rounded_hidden, layers)
        verdicts += _compare_drafter(drafts, draft_rows, theirs, alike, backend)
    return conclude(verdicts, "transformers")


def _compare_drafter(
    ours: Outputs, rows: list[int], exact: Outputs, rounded: Outputs, backend: str
) -> Iterator[bool]:
    for name, mine, *theirs in zip(("logits", "hidden state"), ours, rounded, exact, strict=True):
        # It may draft only the first of the tokens.
        alike, wanted = (x[:, : mine.shape[1]] for x in theirs)
        yardstick = _mean_token_error(alike, wanted)
        rule = f"{BF16_MULTIPLE} times transformers' {yardstick:.3g} when rounded alike"
        finding = Finding(_mean_token_error(mine, wanted[rows]), BF16_MULTIPLE * yardstick, rule)
        yield finding.report(f"the drafter's {name} on {backend}")


def _layers_with_rounded_inputs(layers: Mapping[str, Layer], backend: str) -> set[str]:
    quantised = {n for n, x in layers.items() if x.weight_format != "bf16" and x.rounds_inputs}
    routed = set(filter(is_routed, quantised))
    others = {name for name in quantised if not is_expert(name)}
    return others | routed if routed and _quantises_experts_inputs(backend) else others


def _quantises_experts_inputs(backend: str) -> bool:
    """Thor's tactic does so in a prefill. The portable one and the definition never do."""
    return backend != "reference" and any(
        standing.state in ("offered", "unchecked") and standing.tactic.arithmetic != "bf16"
        for standing in CheckedNode(FusedMoe()).standings()
    )


def _generate(graph: Graph, config: Config) -> tuple[list[int], Tensor]:
    """A random prompt with its greedy continuation, and the logits after each but the last."""
    decoder = Decoder(graph, PROMPT_TOKENS + NEW_TOKENS)
    if decoder.vocabulary != config.vocabulary:
        raise Error(
            f"the bundle has {decoder.vocabulary} tokens and the checkpoint {config.vocabulary}. "
            "Give --model the checkpoint that the bundle was exported from."
        )
    generator = torch.Generator().manual_seed(0)
    tokens = torch.randint(config.vocabulary, (PROMPT_TOKENS,), generator=generator).tolist()
    logits = list(decoder.all_logits(tokens))
    tokens.append(int(logits[-1].argmax()))
    for _ in range(NEW_TOKENS):
        prediction = decoder.predict(tokens[-1:], len(tokens) - 1)
        logits.append(prediction.logits())
        ids, _ = prediction.candidates()  # So that this output is verified too.
        tokens.append(int(ids[0, 0]))
    return tokens, torch.from_numpy(np.stack(logits))


def _mean_token_error(actual: Tensor, exact: Tensor) -> float:
    return float(((actual - exact).norm(dim=1) / exact.norm(dim=1)).mean())
