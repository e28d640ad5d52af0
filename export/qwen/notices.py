"""What an export says about the checkpoint, and about each choice made for the user."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping

from export.checkpoints.decoded.choice import notes_on_decoding
from export.checkpoints.gguf_files import notes_on_gguf
from export.qwen.costs import THOR_BYTES_PER_SECOND, Costs
from export.qwen.generation import GENERATION_FILE
from export.qwen.options import DRAFT_HEAD, Options, is_routed
from export.qwen.precision import adapted_layers, own_precision, weight_only_layers
from export.qwen.source import Source
from export.rounding.precision import Layer, count_routes
from thor_trt.bundle.manifest import TEMPLATE_NAME, TOKENIZER_NAME


def about_source(source: Source, options: Options, layers: Mapping[str, Layer]) -> Iterator[str]:
    """From the files' headers."""
    yield f"Layers: {len(source.config.layers)}."
    if source.config.rope_scaling:
        yield (
            f"RoPE is scaled, for a context of up to {source.config.max_positions} tokens. That "
            "changes the answers to short prompts too."
        )
    yield from source.notes
    if source.stored:
        yield from notes_on_gguf(source.stored.files, layers.values())
        yield from notes_on_decoding(source.stored.decoded, source.stored.files.where)
    for title, routed in {"Routed experts": True, "Dense layers and head": False}.items():
        chosen = {name: layer for name, layer in layers.items() if is_routed(name) == routed}
        if routes := count_routes(chosen, source.weights):
            yield f"{title}: {'; '.join(f'{n} in {route}' for route, n in routes.items())}."
    if adapted := adapted_layers(source.weights):
        yield (
            f"Note: the adapter changes {len(adapted)} layers that the base has quantised. "
            "Rounding would undo that, so they are stored in BF16, which is larger and slower. To "
            "have them quantised, name the BF16 checkpoint in base_model_name_or_path."
        )
    if any(_is_rounded_again(name, layer, source) for name, layer in layers.items()):
        yield (
            "Note: the kernels have no FP8 in 128x128 blocks, and the second rounding adds nearly "
            "as much error as the first. To avoid it, export the BF16 checkpoint, or decode to "
            "BF16: --dense keep does that to all but the routed experts, --precision bf16 to all."
        )
    if "nvfp4" in (options.precision, options.dense) and weight_only_layers(
        source.weights, options
    ):
        yield (
            "Note: its makers quantised some layers without their activations. So those run in "
            "FP8, or if they are experts or the head, on BF16 activations. --quantise-activations "
            "is faster and less accurate."
        )
    only_dense = not source.config.experts and not own_precision(source.weights)
    if only_dense and options.precision != options.dense:
        yield "Note: this model has no experts, so --dense alone sets its precision."
    for purpose, count in Counter(source.skipped).items():
        yield f"Note: leaving out {count} tensors for {purpose}."
    if ignored := source.generation.ignored:
        yield f"Note: chat does not apply {', '.join(ignored)} of {GENERATION_FILE}."
    if missing := [x for x in (TOKENIZER_NAME, TEMPLATE_NAME) if x not in source.text_files]:
        yield f"Note: without {' and '.join(missing)}, the bundle gives logits but cannot chat."


def about_costs(cost: Costs) -> Iterator[str]:
    yield (
        f"Bytes read per token: {_size(cost.per_token())} (routed experts {_size(cost.experts)}, "
        f"other weights {_size(cost.dense)}, state {_size(cost.state)}), and "
        f"{_size(1000 * cost.cache_per_position)} for each 1000 tokens of context."
    )
    yield (
        f"Ceiling on Thor, at {THOR_BYTES_PER_SECOND / 1e9:.0f} GB/s: "
        f"{THOR_BYTES_PER_SECOND / cost.per_token():.0f} tokens a second."
    )


def about_drafter(cost: Costs, layers: Mapping[str, Layer]) -> str:
    head = "an NVFP4 copy of the head" if DRAFT_HEAD in layers else "the decoder's head"
    return (
        f"Drafter: {_size(cost.stored)}, from the multi-token prediction head. A draft reads "
        f"{_size(cost.per_token())}, with {head}."
    )


def about_weights(source: Source, layers: Mapping[str, Layer]) -> Iterator[str]:
    """From the files' content."""
    if source.stored and source.stored.convention:
        yield f"NVFP4 is read as {source.stored.convention}: {source.stored.why_convention}."
    if own_precision(source.weights):
        static = sum(layer.input_bound is not None for layer in layers.values())
        yield f"Activations: {static} layers use the checkpoint's static scales."


def _is_rounded_again(name: str, layer: Layer, source: Source) -> bool:
    return layer.weight_format == "fp8" and source.weights.storage(f"{name}.weight").in_blocks


def _size(count: int) -> str:
    """Decimal, as bandwidths are."""
    return f"{count / 1e9:.2f} GB" if count >= 1e8 else f"{count / 1e6:.1f} MB"
