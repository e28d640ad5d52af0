"""A config's rotary embedding, and what its scaling asks of `GatedAttention`."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass
from typing import Any

from export.checkpoints.config_values import check_fixed, positive
from thor_trt.contracts.gated_attention import GATED_HEAD_WIDTH, ROTARY_WIDTH
from thor_trt.errors import Error

FIXED_ROPE = {"partial_rotary_factor": ROTARY_WIDTH / GATED_HEAD_WIDTH}

_YARN_OPTIONS = ("attention_factor", "mscale", "mscale_all_dim", "beta_fast", "beta_slow")
_ORIGINAL = "original_max_position_embeddings"
_DEFAULT_THETA = 10_000  # transformers'.
_LARGEST = 1e30


@dataclass(frozen=True)
class Linear:
    """It slows every pair, so it is a YaRN whose ramp ends before the first."""

    factor: float
    max_positions: int
    gain = 1.0

    def to_transformers(self) -> dict[str, Any]:
        return {"rope_type": "linear", "factor": self.factor}

    def ramp(self, theta: float) -> tuple[float, float]:
        return -1.0, 0.0


@dataclass(frozen=True)
class Yarn:
    """It slows the pairs that turned only a few times in training. The names are transformers'."""

    factor: float
    original_max_position_embeddings: int
    attention_factor: float | None = None
    mscale: float | None = None
    mscale_all_dim: float | None = None
    beta_fast: float = 32
    beta_slow: float = 1
    truncate: bool = True

    def to_transformers(self) -> dict[str, Any]:
        return {"rope_type": "yarn"} | {k: x for k, x in asdict(self).items() if x is not None}

    @property
    def max_positions(self) -> int:
        return int(self.factor * self.original_max_position_embeddings)

    @property
    def gain(self) -> float:
        """Of the rotary features of queries and keys, and not of the others."""
        if self.attention_factor:
            return self.attention_factor
        growth = 0.1 * math.log(self.factor)
        if self.mscale and self.mscale_all_dim:
            return (1 + self.mscale * growth) / (1 + self.mscale_all_dim * growth)
        return 1 + growth

    def ramp(self, theta: float) -> tuple[float, float]:
        """The last pair that keeps its frequency, and the first that is slowed in full."""

        def pair_that_turns(times: float) -> float:
            period = self.original_max_position_embeddings / times
            return ROTARY_WIDTH / 2 * math.log(period / (2 * math.pi), theta)

        start, end = pair_that_turns(self.beta_fast), pair_that_turns(self.beta_slow)
        if self.truncate:
            start, end = math.floor(start), math.ceil(end)
        return float(max(start, 0)), float(min(end, ROTARY_WIDTH - 1))


Scaling = Linear | Yarn


def parse_rope(
    stored: Mapping[str, Any], positions: int, where: str, fix: str
) -> tuple[float, Scaling | None]:
    """Theta and the scaling of a `config.json` whose max_position_embeddings is `positions`."""
    text = _text_config(stored)
    for key in ("rope_parameters", "rope_scaling"):
        if not isinstance(text.get(key) or {}, dict):
            raise Error(f"{where}: {key} is {text[key]!r}; it must be an object or null.")
    meant = (text.get("rope_parameters") or {}).get("rope_theta", _DEFAULT_THETA)
    if meant != _DEFAULT_THETA and "rope_theta" not in _settings(text):
        raise Error(
            f"{where} has both rope_scaling and rope_parameters. transformers then ignores the "
            f"latter, so rope_theta falls from {meant!r} to {_DEFAULT_THETA}, which spoils the "
            "model. Move rope_scaling's settings into rope_parameters, and remove rope_scaling."
        )
    rope = {"rope_theta": _DEFAULT_THETA, _ORIGINAL: positions} | _settings(text)
    check_fixed(rope, FIXED_ROPE, where, fix)
    theta, kind = positive(rope, "rope_theta", where, _LARGEST), rope["rope_type"]
    if kind in ("default", "dynamic"):  # They are the same up to max_position_embeddings.
        return theta, None
    if kind not in ("linear", "yarn"):
        raise Error(
            f"{where}: rope_type is {kind!r}, whose frequencies the kernels cannot make. Use "
            "'yarn', 'linear' or no scaling, unless the model was trained with this one."
        )
    original = math.ceil(positive(rope, _ORIGINAL, where, _LARGEST))
    if kind == "yarn" and rope.get("factor", 1) is None:
        rope["factor"] = positions / original
    if (factor := positive(rope, "factor", where, _LARGEST)) < 1:
        raise Error(f"{where}: RoPE's factor is {factor:g}; the kernels need 1 or more.")
    if kind == "linear":
        return theta, Linear(factor, int(factor * original))
    yarn = Yarn(
        factor,
        original,
        truncate=bool(rope.get("truncate", True)),
        **{key: positive(rope, key, where, _LARGEST) for key in _YARN_OPTIONS if rope.get(key)},
    )
    if theta <= 1 or yarn.ramp(theta)[0] >= yarn.ramp(theta)[1]:
        raise Error(
            f"{where}: YaRN needs a beta_fast above its beta_slow, and the length that the model "
            f"was trained for as {_ORIGINAL}. Copy its settings from the model's card."
        )
    return theta, yarn


def notes_on_rope(stored: Mapping[str, Any]) -> Iterator[str]:
    """Where transformers' reading of a valid config may not be what its editor meant."""
    text = _text_config(stored)
    rope, scaling = _settings(text), text.get("rope_scaling")
    if stored.get("rope_scaling") not in (None, scaling):
        yield (
            "Note: as in transformers, rope_scaling outside text_config has no effect. Put its "
            "settings in text_config's rope_parameters."
        )
    if scaling and text.get("rope_parameters") not in (None, scaling):
        yield "Note: as in transformers, rope_scaling replaces all of rope_parameters."
    if "rope_theta" not in rope:
        yield (
            f"Warning: rope_theta falls to transformers' default of {_DEFAULT_THETA}, which spoils "
            "a model that was trained with another, as Qwen's are. Copy it from the base model's "
            "config."
        )
    if rope["rope_type"] == "dynamic":
        yield (
            "Note: dynamic RoPE scaling starts past max_position_embeddings, where this bundle's "
            "context ends. Use YaRN for a longer one."
        )


def _text_config(stored: Mapping[str, Any]) -> Mapping[str, Any]:
    return nested if isinstance(nested := stored.get("text_config"), dict) else stored


def _settings(text: Mapping[str, Any]) -> dict[str, Any]:
    """With transformers' order of priority among the spellings of its versions 4 and 5."""
    inner = text.get("rope_scaling") or text.get("rope_parameters") or {}
    rope = {key: text[key] for key in ("rope_theta", *FIXED_ROPE) if key in text}
    rope |= {"rope_type": inner.get("type", "default"), **inner}
    return rope | ({_ORIGINAL: text[_ORIGINAL]} if _ORIGINAL in text else {})
