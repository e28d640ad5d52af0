"""A config's rotary embedding, and what its scaling asks of `GatedAttention`."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any

from export.checkpoints.config_values import check_fixed, positive
from thor_trt.contracts.gated_attention import GATED_HEAD_WIDTH, ROTARY_WIDTH
from thor_trt.errors import Error

FIXED_ROPE = {"partial_rotary_factor": ROTARY_WIDTH / GATED_HEAD_WIDTH}

_YARN_OPTIONS = ("attention_factor", "mscale", "mscale_all_dim", "beta_fast", "beta_slow")
_LARGEST = 1e30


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


def parse_rope(text: Mapping[str, Any], where: str, fix: str) -> tuple[float, Yarn | None]:
    """Theta and the scaling, in the spelling of transformers 4 or 5."""
    rope = {key: text[key] for key in ("rope_theta", "partial_rotary_factor") if key in text}
    for key in ("rope_parameters", "rope_scaling"):
        if not isinstance(inner := text.get(key) or {}, dict):
            raise Error(f"{where}: {key} is {inner!r}; it must be an object or null.")
        rope |= ({"rope_type": inner["type"]} if "type" in inner else {}) | inner
    check_fixed(rope, FIXED_ROPE, where, fix)
    theta = positive(rope, "rope_theta", where, _LARGEST)
    if (kind := rope.get("rope_type", "default")) == "default":
        return theta, None
    if kind != "yarn":
        raise Error(f"{where}: rope_type is {kind!r}; the kernels have only 'default' and 'yarn'.")
    original = "original_max_position_embeddings"
    rope.setdefault(original, text.get("max_position_embeddings"))
    yarn = Yarn(
        positive(rope, "factor", where, _LARGEST),
        math.ceil(positive(rope, original, where, _LARGEST)),
        truncate=bool(rope.get("truncate", True)),
        **{key: positive(rope, key, where, _LARGEST) for key in _YARN_OPTIONS if rope.get(key)},
    )
    if yarn.factor < 1 or theta <= 1 or yarn.ramp(theta)[0] >= yarn.ramp(theta)[1]:
        raise Error(
            f"{where}: YaRN needs a factor of 1 or more, and a beta_fast above its beta_slow. "
            "Copy its settings from the model's card."
        )
    return theta, yarn
