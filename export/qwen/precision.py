"""The number format of each of Qwen's linear layers."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from export.checkpoints.activations import weight_only_nvfp4
from export.checkpoints.decoded.matrix import DecodedMatrix
from export.checkpoints.weights import Weights
from export.qwen.adapter import AdaptedWeights
from export.qwen.checkpoint import QwenCheckpoint
from export.qwen.config import HEAD, HEAD_LAYER
from export.qwen.options import MTP, Options, is_expert, is_routed, may_be_quantised
from export.rounding.precision import Layer, Naming, commonest_quantised
from thor_trt.contracts import WeightFormat

_NAMING = Naming(
    joined=(
        r"[qkv]_proj$",
        r"in_proj_(qkv|z)$",
        r"experts\.\d+\.\w+$",
        r"shared_expert\.\w+$",
        r"(gate|up)_proj$",
    ),
    alias=lambda layer: layer.removeprefix("model."),
    examples="layers.0.linear_attn.out_proj, layers.0.mlp.experts or lm_head",
)


def _stored_formats(weights: Weights) -> dict[str, WeightFormat]:
    matrices = [key for key, shape in weights.shapes.items() if len(shape) == 2]
    names = (key.removesuffix(".weight") for key in (*matrices, HEAD))  # Even if it is tied.
    return {
        name: weights.storage(f"{name}.weight").weight_format
        for name in filter(may_be_quantised, names)
    }


def own_precision(weights: Weights) -> WeightFormat | None:
    """The format that most of the quantised layers have."""
    return commonest_quantised(_stored_formats(weights).values())


def choose_layers(weights: Weights, options: Options) -> dict[str, Layer]:
    """It reads no weights, so it can precede the download."""
    stored = _stored_formats(weights)
    formats = {name: options.format_of(name) for name in stored}
    if options.precision == commonest_quantised(stored.values()):
        formats |= {n: x for n, x in stored.items() if _keeps_its_format(n, weights, options)}
    formats |= dict.fromkeys(adapted_layers(weights) & formats.keys(), "bf16")
    keep = [x for x in options.keep if not (options.drafter and x.lower().startswith(MTP[:-1]))]
    spared = {name for name in weight_only_layers(weights, options) if formats[name] == "nvfp4"}
    formats |= {name: "fp8" for name in spared - {HEAD_LAYER} if not is_routed(name)}
    layers = _NAMING.settle(formats, keep, weights)
    # The head seldom has many rows, so it keeps NVFP4 and takes them in BF16.
    if HEAD_LAYER in spared and layers[HEAD_LAYER].weight_format == "nvfp4":
        layers[HEAD_LAYER] = replace(layers[HEAD_LAYER], rounds_inputs=False)
    if any(map(is_routed, spared)):  # A node has all of a layer's experts.
        blocks = {name.partition(".experts.")[0] for name in spared}
        routed = [name for name in layers if name.partition(".experts.")[0] in blocks]
        layers |= {x: replace(layers[x], rounds_inputs=False) for x in filter(is_routed, routed)}
    return layers


def adapted_layers(weights: Weights) -> set[str]:
    """Those that were NVFP4 or FP8 before an adapter changed them, and would round back."""
    keys = weights.decoded if isinstance(weights, AdaptedWeights) else ()
    return {key.removesuffix(".weight") for key in keys}


def weight_only_layers(weights: Weights, options: Options) -> set[str]:
    """Those whose inputs a prompt would round to NVFP4, though their makers did not.

    A shared expert's are never rounded.
    """
    base = weights.base if isinstance(weights, AdaptedWeights) else weights
    if options.quantise_activations or not isinstance(base, QwenCheckpoint):
        return set()
    keys = weight_only_nvfp4(base.stored)
    names = filter(may_be_quantised, (key.removesuffix(".weight") for key in keys))
    return {x for x in names if is_routed(x) or not is_expert(x)} - adapted_layers(weights)


def _keeps_its_format(layer: str, weights: Weights, options: Options) -> bool:
    storage = weights.storage(f"{layer}.weight")
    if is_routed(layer):
        return not isinstance(weights.tensors[f"{layer}.weight"], DecodedMatrix)
    # To keep a layer that the kernels cannot take as it is, is not to round it again.
    return storage.usable or (storage.weight_format != "bf16" and options.dense != "bf16")


def calibrate(layers: Mapping[str, Layer], weights: Weights) -> dict[str, Layer]:
    """Adds static activation scales to the layers that round their inputs, except `FusedMoe`."""
    if isinstance(weights, AdaptedWeights):  # An adapter moves the activations of later layers.
        return dict(layers)
    able = {name: x for name, x in layers.items() if x.rounds_inputs and not is_expert(name)}
    return {**layers, **_NAMING.calibrate(able, weights)}
