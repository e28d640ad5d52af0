"""Chat with a Qwen bundle: one answer to --prompt, or one for each line that is typed."""

from __future__ import annotations

import argparse
import contextlib
import io
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from thor_trt.bundle import read_manifest
from thor_trt.command_line import add_backend, add_bundle, checked_text
from thor_trt.errors import Error
from thor_trt.interrupts import is_kill

if TYPE_CHECKING:
    from thor_trt.chat.language_model import LanguageModel

_SETTINGS = {
    "max_new_tokens": (int, "the most tokens in an answer"),
    "temperature": (float, "0 always takes the likeliest token"),
    "top_k": (int, "sample from this many tokens; 0 is all, and slower"),
    "top_p": (float, "sample from the likeliest tokens that hold this share"),
    "min_p": (float, "leave out tokens below this share of the likeliest one"),
    "repetition_penalty": (float, "divides the logits of the conversation's tokens"),
    "presence_penalty": (float, "is subtracted from the logits of the answer's tokens"),
    "frequency_penalty": (float, "likewise, for each time that they occur"),
}
_NEW = "/new"
# A model's text must not give orders to the terminal.
_CONTROLS = {
    code: "\N{REPLACEMENT CHARACTER}"
    for code in (*range(0x20), *range(0x7F, 0xA0))
    if chr(code) not in "\t\n"
}

Messages = list[dict[str, str]]


def add_options(parser: argparse.ArgumentParser) -> None:
    add_bundle(parser)
    parser.add_argument("--prompt", metavar="TEXT", help="answer this and exit")
    parser.add_argument("--system", metavar="TEXT", help="a system message")
    parser.add_argument(
        "--thinking",
        action=argparse.BooleanOptionalAction,
        help="for a model whose chat template has that switch, as Qwen3.5's does",
    )
    parser.add_argument("--seed", type=int, metavar="N", help="(default: a new one each time)")
    parser.add_argument(
        "--max-context", type=int, metavar="N", help="in tokens (default: the engine's, or 32768)"
    )
    add_backend(parser)
    settings = parser.add_argument_group("generation (default: the checkpoint's settings)")
    for name, (kind, summary) in _SETTINGS.items():
        metavar = "N" if kind is int else "F"
        settings.add_argument(
            f"--{name.replace('_', '-')}", type=kind, metavar=metavar, help=summary
        )


def run(args: argparse.Namespace) -> int:
    from thor_trt.chat.language_model import LanguageModel

    settings = _checked_settings(args)
    system = None if args.system is None else checked_text(args.system, "--system")
    prompt = None if args.prompt is None else checked_text(args.prompt, "--prompt")
    opening = [] if system is None else [{"role": "system", "content": system}]
    _try_template(args.bundle, opening, settings)
    model = LanguageModel(args.bundle, args.backend, max_context=args.max_context)
    if prompt is not None:
        _take_turn(model, opening, prompt, settings)
        return 0
    if isinstance(sys.stdin, io.TextIOWrapper):
        sys.stdin.reconfigure(errors="surrogateescape")
    messages, typed = opening.copy(), sys.stdin.isatty()
    for number, line in enumerate(_typed_lines() if typed else sys.stdin, 1):
        with _carrying_on() if typed else contextlib.nullcontext():
            question = checked_text(line, f"line {number} of the input").rstrip("\r\n")
            if question.strip() == _NEW:
                messages = opening.copy()
            elif question.strip():
                _take_turn(model, messages, question, settings)
    return 0


def _checked_settings(args: argparse.Namespace) -> dict[str, Any]:
    """Before the model is loaded, which can take minutes."""
    from thor_trt.chat.sampling import Sampling, check_seed
    from thor_trt.runtime.context import check_max_new_tokens

    settings = {name: getattr(args, name) for name in (*_SETTINGS, "seed")}
    Sampling().updated(settings)
    check_seed(args.seed)
    if args.max_new_tokens is not None:
        check_max_new_tokens(args.max_new_tokens)
    if args.thinking is not None:
        settings["template_variables"] = {"enable_thinking": args.thinking}
    return settings


def _try_template(folder: Path, opening: Messages, settings: dict[str, Any]) -> None:
    """Also before the load: what the template refuses here would fail every turn."""
    from thor_trt.chat.text import ChatText
    from thor_trt.runtime.context import MODEL

    if read_manifest(folder)["model"] == MODEL:  # LanguageModel refuses any other.
        messages = [*opening, {"role": "user", "content": "Hello"}]
        ChatText(folder).prompt(messages, settings.get("template_variables"))


def _take_turn(
    model: LanguageModel, messages: Messages, question: str, settings: dict[str, Any]
) -> None:
    """Adds the turn to `messages`, even if its answer is stopped, so that its state is reused."""
    asked = {"role": "user", "content": question}
    answer, text = model.chat([*messages, asked], **settings), ""
    hidden = _CONTROLS if sys.stdout.isatty() else {}
    try:
        for piece in answer:
            print(piece.translate(hidden), end="", flush=True)
            text += piece
    finally:
        if answer.tokens or answer.complete:
            messages += [asked, {"role": "assistant", "content": text}]
        print(flush=True)
    cut_off = "" if answer.complete else " It was cut off; raise --max-new-tokens for more."
    print(answer.summary() + cut_off, file=sys.stderr)


def _typed_lines() -> Iterator[str]:
    with contextlib.suppress(ImportError):
        import readline  # noqa: F401  Gives `input` editing, and lines of any length.
    print(f"Ctrl-C stops an answer, {_NEW} starts again and Ctrl-D quits.", file=sys.stderr)
    with contextlib.suppress(EOFError):
        while True:
            try:
                yield input("> ")
            except KeyboardInterrupt as interrupt:  # It may be meant for an answer that just ended.
                if is_kill(interrupt):
                    raise
                print("\nCtrl-D quits.", file=sys.stderr)
    print()


@contextlib.contextmanager
def _carrying_on() -> Iterator[None]:
    """At a terminal, a turn that fails or is stopped does not cost the loaded model."""
    try:
        yield
    except Error as error:
        print(f"error: {error} {_NEW} starts again.", file=sys.stderr)
    except KeyboardInterrupt as interrupt:
        if is_kill(interrupt):
            raise
        print("Stopped.", file=sys.stderr)
