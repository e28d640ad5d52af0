"""Which preset a checkpoint's or a LoRA's name asks for. Only a publisher's names count."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from thor_trt.models.wan_names import full_name

# All patterns are for names in lower case, with "_" between their words. The first match wins.
_FOUR_STEPS = (
    r"(?=.*(lightx2v|lightning|distill|a14b)).*(?<!\d)4steps?(?![a-z])",
    r"(?=.*lightx2v).*(?<![a-z])distill",
    r"step_?distill|lightning_[ti]2v|seko_v\d|ti2v_5b_turbo|causvid|self_?forcing",
)
_PRESET_OF_NAME = {
    r"t2v_a14b_nvfp4_sparse": "4step-sparse-t2v",
    r"i2v_a14b_nvfp4_sparse": "4step-sparse-i2v",
    r"fastwan2_1_t2v_1_3b": "fastwan-1.3b",
    r"fastwan2_1_t2v_14b": "fastwan-14b",
    r"fastwan(2_2_ti2v_5b|fullattn|_t2v_.*lora)": "fastwan",
    r"wan2_1_vsa_t2v_14b": "vsa-14b",
    "|".join(_FOUR_STEPS): "4step",
}
_DISTILLED_WITHOUT_PRESET = re.compile(r"fusioni?x|accvid|(?<![a-z])rcm(?![a-z])")

# A local folder counts only if the whole of its name is a release's.
_RELEASED_FOLDERS = (
    r"fastwan2_1_t2v_(1_3b|14b)(_480p)?",
    r"fastwan2_2_ti2v_5b(_fullattn)?",
    r"wan2_1_vsa_t2v_14b(_720p)?",
    r"wan2_2_ti2v_5b_turbo",
    r"wan2_2_[ti]2v_a14b_4steps(_lora)?(_rank\d+)?(_seko_v\d+(_\d+)?|_\d{6}(_dyno)?)?",
    r"wan2_2_[ti]2v_a14b_moe_distill_lightx2v",
    r"wan2_2_[ti]2v_a14b_(high|low)_noise\w*_lightx2v_4step(_\d+)?(_split)?",
    r"wan2_1_t2v_14b_(stepdistill_cfgdistill(_lightx2v)?|causvid)",
)
_RELEASED_FOLDER = re.compile(
    rf"((fastvideo|lightx2v)_)?({'|'.join(_RELEASED_FOLDERS)})(_diffusers)?"
)
_INSIDE_A_RELEASE = re.compile(r"transformer(_2)?|(high|low)_noise_model|loras|distill_models")
_IN_HUB_CACHE = re.compile(r".*/models--([^/]+?)--([^/]+)/snapshots/[^/]+")


def preset_named_by(models: Iterable[str]) -> str | None:
    """`models` are paths, or places on the Hub."""
    for model in models:
        for name in _published_names(model):
            for pattern, preset in _PRESET_OF_NAME.items():
                if re.search(pattern, name):
                    return preset
    return None


def notes_on_missing_presets(models: Iterable[str]) -> Iterator[str]:
    for model in models:
        if any(map(_DISTILLED_WITHOUT_PRESET.search, _published_names(model))):
            yield (
                f"Note: {model} is named as a distilled model that has no preset. Generate with "
                "--guidance 1, and with the --steps and --shift that its makers advise."
            )


def _published_names(model: str) -> list[str]:
    """The file's name first, then its folders' and its repository's."""
    place = _IN_HUB_CACHE.sub(r"\1/\2", full_name(model))
    path = Path(place)
    names = [re.sub(r"[\W_]+", "_", name.lower()) for name in reversed(path.parts)]
    if not path.is_absolute():
        return names[:-1]  # On the Hub, where all but the owner describe the weights.
    file, folders = ([], names) if path.is_dir() else (names[:1], names[1:])
    nearest = next(name for name in folders if not _INSIDE_A_RELEASE.fullmatch(name))
    return [*file, nearest] if _RELEASED_FOLDER.fullmatch(nearest) else file
