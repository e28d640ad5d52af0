"""What a bundle needs of transformers' tokenizer."""

from __future__ import annotations

import json
from typing import Any

import jinja2

from thor_trt.bundle.manifest import TOKENIZER_NAME
from thor_trt.chat.template import Template
from thor_trt.chat.text import SPECIAL_TOKENS_NAME, TEMPLATE_NAMES
from thor_trt.errors import Error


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


def _check_template(source: str, subject: str) -> None:
    if not source.strip():
        raise Error(f"{subject} is empty. Copy it from the base model.")
    try:
        Template(source)
    except jinja2.TemplateError as error:
        raise Error(
            f"{subject} is damaged ({error}). Correct it, or copy it from the base model."
        ) from None
