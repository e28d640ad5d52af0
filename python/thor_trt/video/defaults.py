"""How Wan's makers run their undistilled models. No diffusers checkpoint records it."""

from __future__ import annotations

from dataclasses import dataclass

from thor_trt.bundle.manifest import WanPipelineConfig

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


@dataclass(frozen=True)
class Defaults:
    steps: int
    guidance: tuple[float, float]  # At high noise, then at low.
    shift: float


_TWO_EXPERTS = {"t2v": Defaults(40, (4.0, 3.0), 12.0), "i2v": Defaults(40, (3.5, 3.5), 5.0)}
_ONE_EXPERT = Defaults(50, (5.0, 5.0), 5.0)


def defaults_for(config: WanPipelineConfig) -> Defaults:
    if config["boundary_ratio"] is None:
        return _ONE_EXPERT
    return _TWO_EXPERTS.get(config["variant"], _ONE_EXPERT)
