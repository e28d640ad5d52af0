"""A checkpoint's chat template. It is code from a stranger, so it runs in Jinja's sandbox."""

from __future__ import annotations

import json
from typing import Any, NoReturn

import jinja2
from jinja2 import meta, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment


def compile_template(source: str) -> tuple[jinja2.Template, set[str]]:
    """The template, and the variables that it reads. Raises jinja2.TemplateError."""
    # These are transformers' settings, which it was written for.
    sandbox = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag]
    )
    sandbox.globals["raise_exception"] = _refuse
    sandbox.filters["tojson"] = _to_json
    return sandbox.from_string(source), meta.find_undeclared_variables(sandbox.parse(source))


class _GenerationTag(Extension):
    """transformers' `{% generation %}` marks the assistant's text for training, and adds none."""

    tags = {"generation"}  # noqa: RUF012  Jinja declares it so.

    def parse(self, parser: Parser) -> nodes.Node:
        next(parser.stream)
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


def _refuse(reason: str) -> NoReturn:
    raise jinja2.TemplateError(reason)


def _to_json(value: Any, ensure_ascii: bool = False, **layout: Any) -> str:
    """Jinja's own filter escapes for HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **layout)
