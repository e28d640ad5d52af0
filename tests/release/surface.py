"""The public surface, as the code has it: sections of names, each with a list of items.

An item may have alternatives, as in `norm=none|plain`, where an attribute's first is its default.
"""

import argparse
import ast
import dataclasses
import importlib
import inspect
import re
import typing
from unittest import mock

import thor_trt
from export.output.error_report import REPORT_VERSION
from tests.release.archive import ROOT
from tests.support import host_build
from thor_trt import contracts, library
from thor_trt.bundle import manifest
from thor_trt.kernels import abi
from thor_trt.polygraphy import PartRunner
from thor_trt.runtime.trt import records

PYTHON, FORMATS = "Python", "Stored formats"
COMMANDS = {
    "thor-trt": "thor_trt.cli",
    "python -m export": "export.__main__",
    "python -m engines": "engines.__main__",
}
# These let the tests build with TensorRT-RTX, and the self-test bind a miniature's weights.
PRIVATE_VARIABLES = {"THOR_TRT_BUILDER", "THOR_TRT_INTERNAL_BIND_WEIGHTS"}
# For the server alone.
PRIVATE_MEMBERS = {"chat(...)": {"arrival", "call"}, "thor_trt.LanguageModel": {"text"}}
# Defaults changed on purpose: from a release's item to today's. The changelog has the upgrade step.
CHANGED_DEFAULTS = {
    ("thor_trt.WanPipeline.__call__", "negative_prompt=''"): "negative_prompt=None",
}
# Options that a release listed, but refused whatever their value, since they are another model's.
NEVER_TAKEN = {
    ("python -m export wan22", "--max-context"),
    ("python -m export qwen3-next", "--size"),
    ("python -m export qwen3-next", "--frames"),
}


def _arguments(function):
    words = []
    for name, parameter in inspect.signature(function).parameters.items():
        if parameter.kind is parameter.KEYWORD_ONLY and "*" not in words:
            words.append("*")
        default = "" if parameter.default is parameter.empty else f"={parameter.default!r}"
        words += [name + default] * (name != "self")
    return words


def _attributes(kind):
    tree = ast.parse(inspect.getsource(kind))
    stored = {
        node.attr
        for node in ast.walk(tree)
        if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)
        if getattr(node.value, "id", None) == "self"
    }
    properties = {name for name, member in vars(kind).items() if isinstance(member, property)}
    return sorted(x for x in {*stored, *properties, *inspect.get_annotations(kind)} if x[0] != "_")


def _members(name, kind):
    private = PRIVATE_MEMBERS.get(name, ())
    if attributes := [x for x in _attributes(kind) if x not in private]:
        yield f"`{name}`, attributes", ["*", *attributes]
    for member, function in vars(kind).items():
        is_public = member == "__call__" or not (member[0] == "_" or member in private)
        if inspect.isfunction(function) and is_public:
            yield f"{name}.{member}", _arguments(function)


def _python():
    for name in thor_trt.__all__:
        found = getattr(thor_trt, name)
        yield f"thor_trt.{name}", [] if found is thor_trt.Error else _arguments(found)
        if inspect.isclass(found):
            yield from _members(f"thor_trt.{name}", found)
    for name, function in {"load": thor_trt.load, "chat": thor_trt.LanguageModel.chat}.items():
        yield from _members(f"{name}(...)", typing.get_type_hints(function)["return"])
    yield "thor_trt.ops", ["*", *thor_trt.ops.__all__]
    yield "thor_trt.library.find", _arguments(library.find)
    yield "thor_trt.polygraphy.PartRunner", _arguments(PartRunner)


def _options(name, parser):
    items, below = [], {}
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            below = action.choices
        elif action.dest != "help" and action.help != argparse.SUPPRESS:
            choices = f" {'|'.join(action.choices)}" if action.choices else ""
            items += [word + choices for word in action.option_strings or [action.metavar]]
    if items or not below:
        yield name, items
    for command, inner in below.items():
        yield from _options(f"{name} {command}", inner)


def _commands():
    for name, module in COMMANDS.items():
        stop = mock.patch.object(
            argparse.ArgumentParser, "parse_args", autospec=True, side_effect=InterruptedError
        )
        with stop as parse:
            try:
                importlib.import_module(module).main([])
            except InterruptedError:
                parser = parse.call_args.args[0]
        yield from _options(name, parser)


def _find(pattern, *globs):
    paths = (path for glob in globs for path in sorted(ROOT.glob(glob)))
    return [found for path in paths for found in re.findall(pattern, path.read_text())]


def _variables():
    code = ("python/**/*.py", "export/**/*.py", "engines/**/*.py", "plugins/**/*.cpp")
    names = set(_find(r'"(THOR_TRT_[A-Z_]+)"', *code)) - PRIVATE_VARIABLES
    yield "`thor_trt` and its libraries", sorted(names)
    names = _find(r"ENV[{ ]((?:THOR_TRT|TENSORRT)_[A-Z_]+)", "CMakeLists.txt", "cmake/*.cmake")
    yield "`pip install` and CMake", sorted(set(names))


def _c_abi():
    header = (ROOT / "plugins/include/thor_trt.h").read_text()
    header = re.sub(r"/\*.*?\*/", "", header, flags=re.DOTALL)

    def joined(declarations):
        return [" ".join(declarations.split())]

    for result, name, parameters in re.findall(
        r"\n([\w *]+) (thor_trt_\w+)\((.*?)\);", header, re.S
    ):
        types = re.sub(r" \w+(?=,|$)", "", parameters)
        yield name, joined(f"{result} ({types})")
    for name, members in re.findall(r"typedef struct (\w+) \{(.*?)\}", header, re.DOTALL):
        yield name, joined(members)
    constants = re.findall(r"(THOR_TRT_\w+) (?:= )?(\d+)", header)
    yield "Constants of `thor_trt.h`", [f"{name}={value}" for name, value in constants]


def _attribute_items(kind):
    hints = typing.get_type_hints(kind)
    for name, default in dataclasses.asdict(kind()).items():
        values = dict.fromkeys(map(str, (default, *typing.get_args(hints[name]))))
        yield f"{name}={'|'.join(values)}"


def _tactics():
    path = host_build.build() / "libthor_trt_kernels.so"
    for name, kind in contracts.OPS.items():
        tactics = sorted(abi.Node(kind(), path).tactics, key=lambda x: x.number)
        yield name, [f"{x.number} {x.name}" for x in tactics]


def _formats():
    yield "manifest.json", [str(manifest.FORMAT_VERSION)]
    yield "A node's `plugin_version`", [contracts.PLUGIN_VERSION]
    yield "quantisation.json", [str(REPORT_VERSION)]
    yield (
        "A plugin's fields in `<part>.engine`",
        _find(r"kFormatVersion = (\d+)", "plugins/*/fields.cpp"),
    )
    yield "<part>.engine.json", [str(records.FORMAT_VERSION)]
    yield (
        "A verdict in `THOR_TRT_CACHE_DIR`",
        _find(r"verdict, format (\d+)", "plugins/core/check/verdicts.cpp"),
    )


def describe():
    attributes = ((name, list(_attribute_items(kind))) for name, kind in contracts.OPS.items())
    sections = {
        PYTHON: _python(),
        "Commands": _commands(),
        "Environment variables": _variables(),
        "C": _c_abi(),
        "Plugins and their attributes": attributes,
        "Tactics": _tactics(),
        FORMATS: _formats(),
    }
    return {title: dict(entries) for title, entries in sections.items()}


def _covers(new, old):
    new, old = new.split("|"), old.split("|")
    return new[0] == old[0] and set(new) >= set(old)


def lost(old, new):
    """What the surface `old` has, and `new` has not kept."""
    for title in old.keys() - {FORMATS}:  # A version may rise; the fixtures hold the old ones.
        for name, items in old[title].items():
            if (kept := new[title].get(name)) is None:
                yield name
                continue
            items = [
                CHANGED_DEFAULTS.get((name, x), x) for x in items if (name, x) not in NEVER_TAKEN
            ]
            yield from (f"{name}: {x}" for x in items if not any(_covers(y, x) for y in kept))
            by_position = items[: [*items, "*"].index("*")] if title == PYTHON else []
            if kept[: len(by_position)] != by_position:
                yield f"{name}: the order of its arguments"
