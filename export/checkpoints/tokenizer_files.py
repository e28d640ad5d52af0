"""Lets transformers load a checkpoint's tokenizer, from whichever files it has."""

from __future__ import annotations

import json
import re
import tempfile
from collections.abc import Mapping
from pathlib import Path, PurePosixPath
from typing import Any

from export.checkpoints.repository import Repository
from export.checkpoints.text_files import LFS_POINTER, read_json, read_text
from thor_trt.bundle.manifest import TOKENIZER_NAME
from thor_trt.errors import Error

_VOCABULARY = re.compile(r"(tokenizer(\.[\d.]+)?|vocab)\.json|(tokenizer|tiktoken|spiece)\.model")
_COMPANIONS = (
    "tokenizer_config.json",
    "merges.txt",
    "added_tokens.json",
    "special_tokens_map.json",
    "chat_template.jinja",
)
_MORE_TEMPLATES = "additional_chat_templates"
_CONFIG_KEYS = ("model_type", "tokenizer_class", "transformers_version")  # They choose the class.


def has_tokenizer(repository: Repository) -> bool:
    return any(map(_VOCABULARY.fullmatch, repository.names()))


def load_tokenizer(repository: Repository, config: Mapping[str, Any], folder: str = "") -> Any:
    """transformers' tokenizer, or None if there is no vocabulary. `config` is the model's.

    It reads a copy of these few files, which leaves out the checkpoint's code and the byte order
    marks that it would fail on.
    """
    present, where = repository.names(folder), repository.describe(folder)
    names = list(filter(_VOCABULARY.fullmatch, present))
    if not names:
        return None
    names += [name for name in _COMPANIONS if name in present]
    more = repository.names(str(PurePosixPath(folder, _MORE_TEMPLATES)))
    names += [f"{_MORE_TEMPLATES}/{name}" for name in more if name.endswith(".jinja")]
    with tempfile.TemporaryDirectory() as scratch:
        Path(scratch, _MORE_TEMPLATES).mkdir()
        for name in names:
            _copy(repository, str(PurePosixPath(folder, name)), Path(scratch, name))
        chosen = {key: config[key] for key in _CONFIG_KEYS if key in config}
        Path(scratch, "config.json").write_text(json.dumps(chosen))
        from transformers import AutoTokenizer

        try:
            tokenizer = AutoTokenizer.from_pretrained(
                scratch, trust_remote_code=False, local_files_only=True
            )
        except Exception as error:  # The tokenizers library raises nothing narrower.
            reason = str(error).replace(scratch, where).strip().rstrip(".")
            raise Error(
                f"transformers cannot load the tokenizer in {where} "
                f"({type(error).__name__}: {reason}). Check {', '.join(names)}, or copy them from "
                "the base model."
            ) from None
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise Error(
            f"the tokenizer in {where} is a {type(tokenizer).__name__}, which "
            f"the tokenizers library cannot run. Give it the base model's {TOKENIZER_NAME}."
        )
    return tokenizer


def _copy(repository: Repository, name: str, to: Path) -> None:
    if to.suffix == ".model":  # SentencePiece's is binary.
        to.symlink_to(repository.fetch(name).resolve())
        with to.open("rb") as content:
            if content.read(len(LFS_POINTER)) == LFS_POINTER:
                where = repository.describe(name)
                raise Error(f"{where} is only a Git LFS pointer. Run `git lfs pull`.")
    elif to.suffix == ".json":  # transformers would not say which file is not valid.
        to.write_text(json.dumps(read_json(repository, name)))
    else:
        to.write_bytes(read_text(repository, name).encode(errors="replace"))
