"""Wan2.2: its parts, its manifest, its defaults and presets, and the shapes that it runs at."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Any, Literal, NotRequired, cast

from thor_trt.command_line import Size, video_size
from thor_trt.errors import Error
from thor_trt.models.description import (
    Bounds,
    Fields,
    Inputs,
    Kind,
    Model,
    Option,
    Profile,
    Shapes,
    Step,
    TypedDict,
    dynamic_inputs,
    resolve,
)
from thor_trt.models.geometry import Geometry

MODEL = "wan22"
EXPERTS = ("transformer", "transformer_2")  # For high noise, then for low.
TEXT_ENCODER = "text_encoder"
# Each pair is the graph for a video's first frame, then the graph for every later latent frame.
VAE_DECODER = ("vae_decoder_first", "vae_decoder_next")
VAE_ENCODER = ("vae_encoder_first", "vae_encoder_next")  # Only in models that take an image.
FAST_DECODER = "fast_decoder"  # Only if export was given one.
DECODERS = {"full": VAE_DECODER, "fast": (FAST_DECODER,)}
# Beside `frames`, a decoder gives them as bytes, and their mean, which shows a NaN that bytes hide.
PACKED_FRAMES, FRAMES_MEAN = "packed_frames", "frames_mean"

_Count = Annotated[int, Bounds(ge=1, le=2**16)]
_Steps = Annotated[int, Bounds(ge=0, le=1000)]
_Setting = Annotated[float, Bounds(ge=0, le=1000)]
_Share = Annotated[float, Bounds(ge=0, le=1)]
_Pair = Annotated[list[_Count], Bounds(min_length=2, max_length=2)]
_Triple = Annotated[list[_Count], Bounds(min_length=3, max_length=3)]


class _Options(TypedDict):
    precision: str
    attention: str
    sparsity: _Share
    plugins: bool


class _StoredPreset(TypedDict, total=False):
    sampler: str | None
    steps: _Steps | None
    shift: _Setting | None
    guidance: _Setting | None
    high_noise_steps: _Steps | None
    timesteps: list[_Setting] | None
    sparsity: _Share | None


class _TransformerConfig(TypedDict):
    vae_stride: _Triple  # Frames, height and width.
    patch: _Triple
    per_frame_timestep: bool
    text_tokens: _Count
    preset: NotRequired[_StoredPreset | None]


class _BareConfig(_TransformerConfig, total=False):
    default_size: _Pair
    default_frames: _Count


class WanPipelineConfig(_TransformerConfig):
    """The `config` of a bundle that also has the text encoder, the tokenizer and the VAE."""

    variant: Literal["t2v", "i2v", "ti2v"]
    boundary_ratio: _Share | None  # Below this share of the timesteps, `transformer_2` takes over.
    scheduler: dict[str, Any]  # The checkpoint's scheduler_config.json, as it is.
    latents_mean: list[Annotated[float, Bounds(ge=-1e30, le=1e30)]]  # For each latent channel.
    latents_std: list[Annotated[float, Bounds(ge=1e-30, le=1e30)]]
    default_size: _Pair  # Width and height.
    default_frames: _Count
    fps: _Count


_Files = TypedDict("_Files", {"tokenizer.json": int})


class _BareManifest(TypedDict):
    options: _Options
    config: _BareConfig


class _PipelineManifest(TypedDict):
    options: _Options
    config: WanPipelineConfig
    files: _Files


def _check(manifest: Fields) -> None:
    config, parts = manifest["config"], manifest["parts"].keys()
    if TEXT_ENCODER not in parts:
        return
    if not len(config["latents_mean"]) == len(config["latents_std"]) > 0:
        raise ValueError("latents_mean and latents_std must have a number for each channel")
    if not parts & set(EXPERTS):
        raise ValueError("it lists no transformer")
    if not parts >= set(VAE_DECODER):
        raise ValueError("it lists no VAE decoder")


def wan_pipeline_config(manifest: Fields) -> WanPipelineConfig:
    """Refuses a bundle of transformers alone."""
    if TEXT_ENCODER not in manifest["parts"]:
        raise Error(
            f"this bundle holds only {' and '.join(manifest['parts'])}, with no text encoder or "
            "VAE. Export it again with --base, such as --base t2v-a14b, to say where they are."
        )
    return cast(WanPipelineConfig, manifest["config"])


@dataclass(frozen=True)
class Preset:
    """None leaves the checkpoint's own setting."""

    sampler: str | None = None  # "euler", or "dmd": predict the clean video, then add new noise.
    steps: int | None = None
    shift: float | None = None
    guidance: float | None = None
    high_noise_steps: int | None = None  # The expert goes by the step's index.
    timesteps: tuple[int, ...] | None = None
    sparsity: float = 0.0
    vsa: bool = False  # The sparsity is of VSA's tiles, not of blocks of consecutive tokens.


_FOUR_STEPS = Preset("euler", steps=4, shift=5.0, guidance=1.0, high_noise_steps=2)
_FASTWAN = Preset("dmd", steps=3, shift=8.0, guidance=1.0, timesteps=(1000, 757, 522))
PRESETS = {
    "4step": _FOUR_STEPS,
    "4step-sparse-t2v": replace(_FOUR_STEPS, sparsity=0.9),
    "4step-sparse-i2v": replace(_FOUR_STEPS, shift=7.0, sparsity=0.9),
    "fastwan": _FASTWAN,
    "fastwan-1.3b": replace(_FASTWAN, sparsity=0.8, vsa=True),
    "fastwan-14b": replace(_FASTWAN, sparsity=0.9, vsa=True),
    "vsa-14b": Preset(sparsity=0.9, vsa=True),
}

# `sample_neg_prompt` in Wan2.2's wan/configs/shared_config.py. It lists faults, such as garish
# colours, a still picture, subtitles and extra fingers, with full-width commas between them.
_FAULTS = (
    "色调艳丽 过曝 静态 细节模糊不清 字幕 风格 作品 画作 画面 静止 整体发灰 最差质量 低质量 "
    "JPEG压缩残留 丑陋的 残缺的 多余的手指 画得不好的手部 画得不好的脸部 畸形的 毁容的 "
    "形态畸形的肢体 手指融合 静止不动的画面 杂乱的背景 三条腿 背景人很多 倒着走"
)
NEGATIVE_PROMPT = _FAULTS.replace(" ", "\N{FULLWIDTH COMMA}")

# What diffusers' conversion of Wan writes into a scheduler, so it is nobody's choice for the model.
STOCK_SHIFT = 3.0
USUAL_STEP_CACHE = 0.05  # The threshold that EasyCache's authors use for Wan.


@dataclass(frozen=True)
class Defaults:
    """How Wan's makers run their undistilled models. No diffusers checkpoint records it."""

    steps: int
    guidance: tuple[float, float]  # At high noise, then at low.
    shift: float


_TWO_EXPERTS = {"t2v": Defaults(40, (4.0, 3.0), 12.0), "i2v": Defaults(40, (3.5, 3.5), 5.0)}
_ONE_EXPERT = Defaults(50, (5.0, 5.0), 5.0)


def defaults_for(config: WanPipelineConfig) -> Defaults:
    if config["boundary_ratio"] is None:
        return _ONE_EXPERT
    return _TWO_EXPERTS.get(config["variant"], _ONE_EXPERT)


def kept_blocks(manifest: Fields, grid: Sequence[int], sparsity: float) -> int:
    """The transformer's input of that name, for a grid of tokens."""
    from thor_trt import contracts  # `--help` must not wait for them.

    if manifest["options"]["attention"] == "vsa":
        return contracts.kept_tiles(grid, sparsity)
    return contracts.kept_blocks(math.prod(grid), sparsity)


def _default_size(config: Fields) -> Size:
    trained = (1280, 704) if config["per_frame_timestep"] else (832, 480)
    return Size(*config.get("default_size", trained))


def _trained_frames(config: Fields) -> int:
    return 121 if config["per_frame_timestep"] else 81


def _transformer_shapes(manifest: Fields, inputs: Inputs, size: Size, frames: int) -> Shapes:
    latents = Geometry.of(manifest).latent_size(*size, frames)
    dynamic = {
        "hidden_states": (1, None, *latents),
        "timestep": (1, latents[0]),
        "encoder_hidden_states": (1, manifest["config"]["text_tokens"], None),
    }
    return {
        name: resolve(name, declared, dynamic.get(name, ()))
        for name, declared in dynamic_inputs(inputs).items()
    }


def _vae_shapes(manifest: Fields, inputs: Inputs, size: Size, frames: int) -> Shapes:
    """No call depends on `frames`."""
    return shapes_at_latent_size(inputs, *Geometry.of(manifest).latent_size(*size, 1)[1:])


def shapes_at_latent_size(inputs: Inputs, rows: int, columns: int) -> Shapes:
    """Of a VAE's graph, whose sizes are named after the latents', as in "8*height"."""
    sides = {"height": rows, "width": columns}

    def value(axis: int | str) -> int | None:
        zoom, _, side = str(axis).rpartition("*")
        return int(zoom or 1) * sides[side] if side in sides else None

    return {
        name: resolve(name, declared, list(map(value, declared)))
        for name, declared in dynamic_inputs(inputs).items()
    }


def _profiles(
    shapes: Callable[[Fields, Inputs, Size, int], Shapes],
    manifest: Fields,
    inputs: Inputs,
    sizes: Sequence[Size] | None,
    frames: int,
    suffix: str = "",
) -> list[Profile]:
    """One for each size, from a single frame up to `frames`. Refuses what the pipeline would."""
    config, geometry = manifest["config"], Geometry.of(manifest)
    profiles = []
    # Each profile adds a whole build, so the default is one.
    for tuned in dict.fromkeys(sizes or [_default_size(config)]):
        takes_photos = not sizes and config.get("variant", "t2v") != "t2v"
        widths, heights = zip(
            *geometry.usual_sizes(tuned) if takes_photos else [tuned], strict=True
        )
        low, high = Size(min(widths), min(heights)), Size(max(widths), max(heights))
        geometry.check(*tuned, frames)
        geometry.check(*high, frames)
        ends = shapes(manifest, inputs, low, 1), shapes(manifest, inputs, high, frames)
        if low == high:
            profiles.append(Profile(f"{tuned}{suffix}", *ends))
        else:
            label = f"{tuned} and other proportions with sides of {min(low)} to {max(high)}{suffix}"
            profiles.append(Profile(label, *ends, shapes(manifest, inputs, tuned, frames)))
    return profiles


def _transformer_profiles(
    manifest: Fields, inputs: Inputs, size: Sequence[Size] | None = None, frames: int | None = None
) -> list[Profile]:
    frames = _trained_frames(manifest["config"]) if frames is None else frames
    suffix = f", up to {frames} frames"
    return _profiles(_transformer_shapes, manifest, inputs, size, frames, suffix)


def _vae_profiles(
    manifest: Fields, inputs: Inputs, size: Sequence[Size] | None = None, **_: object
) -> list[Profile]:
    return _profiles(_vae_shapes, manifest, inputs, size, 1)


def _transformer_steps(
    manifest: Fields,
    inputs: Inputs,
    size: tuple[int, int] | None = None,
    frames: int | None = None,
    sparsity: float | None = None,
) -> list[Step]:
    config, geometry = manifest["config"], Geometry.of(manifest)
    size = Size(*size or config.get("default_size", (832, 480)))
    frames = config.get("default_frames", _trained_frames(config)) if frames is None else frames
    if sparsity and manifest["options"]["attention"] == "mxfp8":
        raise Error("MXFP8 attention is always dense. Leave out --sparsity.")
    sparsity = manifest["options"]["sparsity"] if sparsity is None else sparsity
    geometry.check(*size, frames)
    grid = geometry.grid(*size, frames)
    attention = f"sparsity {sparsity:g}" if sparsity else "dense"
    label = f"one call at {size}, {frames} frames ({math.prod(grid)} tokens, {attention})"
    shapes = _transformer_shapes(manifest, inputs, size, frames)
    return [Step(label, shapes, kept_blocks(manifest, grid, sparsity))]


def _vae_steps(
    manifest: Fields, inputs: Inputs, size: tuple[int, int] | None = None, **_: object
) -> list[Step]:
    size = Size(*size or _default_size(manifest["config"]))
    return [Step(f"one call at {size}", _vae_shapes(manifest, inputs, size, 1))]


def _text_shapes(inputs: Inputs, tokens: int) -> Shapes:
    return dict.fromkeys(dynamic_inputs(inputs), (1, tokens))


def _text_profiles(manifest: Fields, inputs: Inputs, **_: object) -> list[Profile]:
    tokens = manifest["config"]["text_tokens"]
    ends = _text_shapes(inputs, 1), _text_shapes(inputs, tokens)
    return [Profile(f"up to {tokens} tokens", *ends)] if dynamic_inputs(inputs) else []


def _text_steps(manifest: Fields, inputs: Inputs, **_: object) -> list[Step]:
    return [Step("the longest prompt", _text_shapes(inputs, manifest["config"]["text_tokens"]))]


def _typical_sparsity(manifest: Fields, shapes: Shapes) -> dict[str, int | range]:
    sides = zip(shapes["hidden_states"][2:], manifest["config"]["patch"], strict=True)
    grid = [side // patch for side, patch in sides]
    return {"kept_blocks": kept_blocks(manifest, grid, manifest["options"]["sparsity"])}


TRANSFORMER_KIND = Kind(_transformer_profiles, _transformer_steps, _typical_sparsity)
TEXT_ENCODER_KIND = Kind(_text_profiles, _text_steps, lambda *_: {"attention_mask": 1})
VAE_KIND = Kind(_vae_profiles, _vae_steps)

DESCRIPTION = Model(
    name=MODEL,
    title="Wan",
    subject="video",
    entries="`thor-trt generate`, thor_trt.WanPipeline or thor_trt.load",
    parts={
        **dict.fromkeys(EXPERTS, TRANSFORMER_KIND),
        TEXT_ENCODER: TEXT_ENCODER_KIND,
        **dict.fromkeys((*VAE_DECODER, *VAE_ENCODER, FAST_DECODER), VAE_KIND),
    },
    schema=lambda x: _PipelineManifest if TEXT_ENCODER in x["parts"] else _BareManifest,
    check=_check,
    build_options=(
        Option(
            "size",
            "a video size in pixels; repeat it for more (default: the model's own size; for "
            "image-to-video, every usual proportion at that area)",
            "WxH",
            video_size,
            repeats=True,
        ),
        Option("frames", "the longest video, in frames (default: 81, or 121 for TI2V)"),
    ),
    count_options=(
        Option("size", "Wan: in pixels (default: the bundle's)", "WxH", video_size),
        Option("frames", "Wan: 4n+1 (default: the bundle's)"),
        Option("sparsity", "Wan: below 1 (default: the bundle's)", "F", float),
    ),
)
