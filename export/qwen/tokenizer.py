"""Lets transformers load a checkpoint's tokenizer, and gives the bundle what it really uses."""

from __future__ import annotations

import json
import re
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jinja2

from export.checkpoints.repository import Repository
from export.checkpoints.text_files import read_json, read_text
from thor_trt.bundle.manifest import TOKENIZER_NAME
from thor_trt.chat.template import Template
from thor_trt.chat.text import SPECIAL_TOKENS_NAME, TEMPLATE_NAMES
from thor_trt.errors import Error

_VOCABULARY = re.compile(r"tokenizer(\.[\d.]+)?\.json|vocab\.json|(tokenizer|tiktoken)\.model")
_COMPANIONS = (
    "tokenizer_config.json",
    "merges.txt",
    "added_tokens.json",
    "special_tokens_map.json",
    "chat_template.jinja",
)
_MORE_TEMPLATES = "additional_chat_templates"
_CONFIG_KEYS = ("model_type", "tokenizer_class", "transformers_version")  # They choose the class.


def load_tokenizer(repository: Repository, config: Mapping[str, Any]) -> Any:
    """transformers' tokenizer, or None if there is no vocabulary. `config` is the model's.

    It reads a copy of these few files, which leaves out the checkpoint's code and the byte order
    marks that it would fail on.
    """
    names = list(filter(_VOCABULARY.fullmatch, repository.names()))
    if not names:
        return None
    names += filter(repository.has, _COMPANIONS)
    more = repository.names(_MORE_TEMPLATES)
    names += [f"{_MORE_TEMPLATES}/{name}" for name in more if name.endswith(".jinja")]
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        (folder / _MORE_TEMPLATES).mkdir()
        for name in names:
            _copy(repository, name, folder / name)
        chosen = {key: config[key] for key in _CONFIG_KEYS if key in config}
        (folder / "config.json").write_text(json.dumps(chosen))
        from transformers import AutoTokenizer

        try:
            tokenizer = AutoTokenizer.from_pretrained(
                folder, trust_remote_code=False, local_files_only=True
            )
        except Exception as error:  # The tokenizers library raises nothing narrower.
            reason = str(error).replace(scratch, repository.describe("")).strip().rstrip(".")
            raise Error(
                f"transformers cannot load the tokenizer in {repository.describe('')} "
                f"({type(error).__name__}: {reason}). Check {', '.join(names)}, or copy them from "
                "the base model."
            ) from None
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise Error(
            f"the tokenizer in {repository.describe('')} is a {type(tokenizer).__name__}, which "
            f"the tokenizers library cannot run. Give the checkpoint Qwen's {TOKENIZER_NAME}."
        )
    return tokenizer


def bundle_files(tokenizer: Any, where: str) -> dict[str, bytes]:
    """The tokenizer, the templates that `apply_chat_template` may choose, and their variables."""
    texts = {
        TOKENIZER_NAME: tokenizer.backend_tokenizer.to_str(),
        SPECIAL_TOKENS_NAME: json.dumps(tokenizer.special_tokens_map),
    }
    stored = tokenizer.chat_template
    templates = stored if isinstance(stored, dict) else {"default": stored}
    for purpose, name in TEMPLATE_NAMES.items():
        if isinstance(template := templates.get(purpose), str):
            _check_template(template, f"the {purpose} chat template in {where}")
            texts[name] = template
    return {name: text.encode(errors="replace") for name, text in texts.items()}


def _copy(repository: Repository, name: str, to: Path) -> None:
    if to.suffix == ".model":  # SentencePiece's is binary.
        to.symlink_to(repository.fetch(name).resolve())
    elif to.suffix == ".json":  # transformers would not say which file is not valid.
        to.write_text(json.dumps(read_json(repository, name)))
    else:
        to.write_bytes(read_text(repository, name).encode(errors="replace"))


def _check_template(source: str, subject: str) -> None:
    if not source.strip():
        raise Error(f"{subject} is empty. Copy it from the base model.")
    try:
        Template(source)
    except jinja2.TemplateError as error:
        raise Error(
            f"{subject} is damaged ({error}). Correct it, or copy it from the base model."
        ) from None
