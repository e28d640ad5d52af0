"""Wan's relatives, which share most of its tensors and which the kernels do not run."""

from __future__ import annotations

import re
from collections.abc import Iterable

from thor_trt.errors import Error

SUPPORTED = "Use a checkpoint of Wan2.2 T2V-A14B, I2V-A14B or TI2V-5B, or of Wan2.1 T2V."

# By the names of their classes, settings and tensors. The first ones may also have the last's.
_SIGNS = {
    "Wan Animate": r"Animate|face_adapter|motion_encoder",
    "Wan S2V": r"S2V|audio_injector|casual_audio_encoder",
    "Wan VACE": r"VACE|Vace|vace_",
    "Wan Fun Control": r"(^|add_|has_)(control_adapter|ref_conv)",
    "Wan2.1 I2V": r"img_emb|image_embedder|\.k_img|add_k_proj|image_dim|has_image_input",
}


def refuse_other_models(names: Iterable[str], where: str) -> None:
    names = list(names)
    for model, signs in _SIGNS.items():
        if any(map(re.compile(signs).search, names)):
            raise Error(f"{where} is {model}, which is not supported. {SUPPORTED}")
