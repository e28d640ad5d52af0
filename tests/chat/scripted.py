"""The hashing model with a real template, made to say a given text through its real path."""

import tempfile
from importlib import metadata
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer

from export.qwen import miniature
from tests.chat.hashing_model import VOCABULARY, open_model

TEMPLATES = ["instruct_2507", "thinking_2507", "coder_next", "5_think", "5_nothink", "6", "8"]
MARKERS = [f"<{end}{x}>" for x in ("think", "tool_call", "tool_response") for end in ("", "/")]
END = 258
HELLO = [{"role": "user", "content": "Hello"}]
WEATHER = {
    "type": "function",
    "function": {
        "name": "weather",
        "parameters": {
            "type": "object",
            "properties": {"city": {"type": "string"}, "days": {"type": "integer"}},
            "required": ["city"],
        },
    },
}


def template(name):
    return metadata.distribution("trl").locate_file(f"trl/chat_templates/qwen3_{name}.jinja")


def open_scripted(name, markers=MARKERS, **options):
    """While `model.script` is a text, every answer is that text, if its grammar allows it."""
    tokenizer = Tokenizer.from_buffer(miniature.text_files()["tokenizer.json"])
    tokenizer.add_tokens(markers)
    with tempfile.TemporaryDirectory() as folder:
        tokenizer.save(f"{folder}/tokenizer.json")
        model, graph = open_model(
            Path(folder), max_context=4096, chat_template=template(name), **options
        )
    model._config |= {"stop_tokens": [END], "max_new_tokens": 1000}
    model.script, submit = None, model.submit

    def scripted(prompt, **settings):
        if model.script is not None:
            tokens = [*model.text.encode(model.script), END]
            settings["mask"] = _only(iter(tokens), settings.get("mask"))
        return submit(prompt, **settings)

    model.submit = scripted
    return model, graph


def _only(tokens, grammar):
    def mask(last):
        words = np.packbits(np.arange(VOCABULARY) == next(tokens), bitorder="little").view(np.int32)
        return words & grammar(last)[: len(words)] if grammar else words

    return mask
