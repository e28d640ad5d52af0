"""Compare the token ids of a bundle's prompts with those of `apply_chat_template`."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer
from transformers import PreTrainedTokenizerFast

from export.qwen.source import Source
from export.verify.finding import report
from thor_trt.bundle.manifest import TEMPLATE_NAME, TOKENIZER_NAME
from thor_trt.chat.messages import Messages
from thor_trt.chat.text import ChatText
from thor_trt.errors import Error

_QUESTION = {"role": "user", "content": "It's 21.5 °C in 北京 🦊\n\n  Is that warm?"}
_CALL = {"type": "function", "function": {"name": "weather", "arguments": {"city": "Zürich"}}}
_CITY = {"type": "object", "properties": {"city": {"type": "string"}}}
_TOOL = {
    "type": "function",
    "function": {"name": "weather", "description": "Today's weather.", "parameters": _CITY},
}
CONVERSATIONS: dict[str, tuple[Messages, dict[str, Any]]] = {
    "one question": ([_QUESTION], {}),
    "several turns": (
        [
            {"role": "system", "content": "Be brief."},
            _QUESTION,
            {"role": "assistant", "content": "<think>\nIt is mild.\n</think>\n\nYes."},
            {"role": "user", "content": "Why?"},
        ],
        {},
    ),
    "no thinking": ([_QUESTION], {"enable_thinking": False}),
    "a tool call": (
        [
            _QUESTION,
            {"role": "assistant", "content": "", "tool_calls": [_CALL]},
            {"role": "tool", "content": '{"celsius": 9}'},
        ],
        {"tools": [_TOOL]},
    ),
}


def compare_prompts(bundle: Path, source: Source) -> bool:
    if TEMPLATE_NAME not in source.text_files:
        print("Prompts are not compared, since the checkpoint has no tokenizer or chat template.")
        return True
    upstream = source.tokenizer or PreTrainedTokenizerFast(  # The miniature has only these files.
        tokenizer_object=Tokenizer.from_buffer(source.text_files[TOKENIZER_NAME]),
        chat_template=source.text_files[TEMPLATE_NAME].decode(),
    )
    equal = {}
    try:
        text = ChatText(bundle)
        for name, (messages, variables) in CONVERSATIONS.items():
            if theirs := _upstream_ids(upstream, messages, variables):
                used = {key: x for key, x in variables.items() if text.takes(key)}
                ours = text.prompt(messages, used).tokens
                # A template may show the time, which moves on.
                equal[name] = ours == theirs or ours == _upstream_ids(upstream, messages, variables)
    except Error as error:
        return report(False, f"prompts: {error}")
    line = f"prompts: {sum(equal.values())} of {len(equal)} have transformers' ids"
    if wrong := [name for name, same in equal.items() if not same]:
        line += f"; these differ: {', '.join(wrong)}"
    return report(bool(equal) and not wrong, line)


def _upstream_ids(tokenizer: Any, messages: Messages, variables: Mapping[str, Any]) -> list[int]:
    """Empty if the template refuses, as some do with a system message or a tool."""
    try:
        return tokenizer.apply_chat_template(
            messages, add_generation_prompt=True, return_dict=False, **variables
        )
    except Exception:  # It is the checkpoint's code, so it may raise anything.
        return []
