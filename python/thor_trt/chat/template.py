"""A checkpoint's chat template. It is code from a stranger, so it runs in Jinja's sandbox."""

from __future__ import annotations

import json
from collections.abc import Callable
from datetime import datetime
from typing import Any, NoReturn

import jinja2
from jinja2 import meta, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment


class Template:
    """`rewrite` is applied to each piece of text in `source`. Raises jinja2.TemplateError."""

    def __init__(self, source: str, rewrite: Callable[[str], str] = str) -> None:
        # These are transformers' settings, which it was written for.
        sandbox = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag]
        )
        sandbox.globals["raise_exception"] = _refuse
        sandbox.globals["strftime_now"] = lambda format: datetime.now().strftime(format)
        sandbox.filters["tojson"] = _to_json
        self.variables = meta.find_undeclared_variables(sandbox.parse(source))
        tree = sandbox.parse(source)
        assigned = {x.name for x in tree.find_all(nodes.Name) if x.ctx == "store"}
        self.token_variables = {x for x in self.variables - assigned if x.endswith("_token")}
        for data in tree.find_all(nodes.TemplateData):
            data.data = rewrite(data.data)
        for constant in tree.find_all(nodes.Const):
            if isinstance(constant.value, str):
                constant.value = rewrite(constant.value)
        self.render = sandbox.from_string(tree).render


class _GenerationTag(Extension):
    """transformers' `{% generation %}` marks the assistant's text for training, and adds none."""

    tags = {"generation"}  # noqa: RUF012  Jinja declares it so.

    def parse(self, parser: Parser) -> nodes.Node:
        next(parser.stream)
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


def _refuse(reason: str) -> NoReturn:
    raise jinja2.TemplateError(reason)


def _to_json(value: Any, ensure_ascii: bool = False, indent: Any = None, **layout: Any) -> str:
    """Jinja's own filter escapes for HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, **layout)
