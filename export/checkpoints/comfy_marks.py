"""What ComfyUI notes about a quantised layer, in the file's header or in a tensor beside it."""

from __future__ import annotations

import json
from typing import Any

from export.checkpoints.stored_tensor import DAMAGED
from export.checkpoints.tensor_files import TensorFiles
from thor_trt.errors import Error

HEADER_MARKS = "_quantization_metadata"


class ComfyMarks:
    """A mark in a tensor shows only if the files were downloaded when this was made."""

    def __init__(self, files: TensorFiles) -> None:
        self._files, self._downloaded = files, not files.download_bytes()
        self._listed = _parse(files.metadata.get(HEADER_MARKS, "{}"), files.where).get("layers", {})

    def of(self, key: str) -> dict[str, Any]:
        """The settings of the layer whose matrix is `key`."""
        files, words = self._files, key.split(".")[:-1]
        # The header may leave out the keys' prefix.
        marks = [self._listed.get(".".join(words[start:])) for start in range(len(words))]
        if self._downloaded and (part := ".".join((*words, "comfy_quant"))) in files.entries:
            marks.append(_parse(files.read_bytes(part).tobytes(), f"{part} of {files.where}"))
        marks += [mark.get("params") for mark in marks if isinstance(mark, dict)]
        return {k: x for mark in marks if isinstance(mark, dict) for k, x in mark.items() if x}


def _parse(text: str | bytes, where: str) -> dict[str, Any]:
    try:
        return dict(json.loads(text))
    except (ValueError, TypeError):
        raise Error(f"ComfyUI's marks in {where} are not a JSON object. {DAMAGED}") from None
