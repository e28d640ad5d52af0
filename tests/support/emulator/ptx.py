"""Just enough of PTX's syntax to find functions and replace instructions."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import PurePath

_STATEMENT = re.compile(
    r"""\.loc\s+(?P<position>\d+\s+\d+\s+\d+)(?:.*inlined_at\s+(?P<caller>\d+\s+\d+\s+\d+))?.*
    | (?<![\w.$%:])(?:@(?P<guard>!?[\w%$]+)\s+)?
      (?P<opcode>[a-z]\w*(?:(?:\.|::)\w+)*)(?![\w$]|\s*:)\s*(?P<operands>[^;]*);
    | \.(?:reg|local|shared|param|pragma)\b[^;]*;
    | [\w$]+\s*:""",
    re.X,
)


@dataclass(frozen=True)
class Instruction:
    guard: str | None  # Such as "!%p1".
    opcode: str
    operands: list[str]
    line: int
    positions: list[str]  # "file line column", from the innermost inlined function outwards
    span: tuple[int, int]


@dataclass(frozen=True)
class Function:
    header: str
    is_kernel: bool
    body: tuple[int, int]  # Inside the braces.


def without_comments(text: str) -> str:
    """Line numbers stay as they are."""
    pattern = r'("[^"\n]*")|//.*|/\*[\s\S]*?\*/'
    return re.sub(pattern, lambda found: found[1] or "\n" * found[0].count("\n"), text)


def without_debugging(text: str) -> str:
    text = re.sub(r"^\s*\.section\s+\.debug\w+\s*\{[^}]*\}", "", text, flags=re.M)
    return re.sub(r"^[ \t]*\.(loc|file)\s.*\n?", "", text, flags=re.M)


def source_files(text: str) -> dict[str, str]:
    files = re.findall(r'^\s*\.file\s+(\d+)\s+"([^"]*)"', text, re.M)
    return {number: PurePath(path).name for number, path in files}


def split(operands: str) -> list[str]:
    """Splits at the commas that are outside all brackets."""
    parts, depth = [""], 0
    for character in operands:
        depth += (character in "[{(") - (character in ")}]")
        if character == "," and not depth:
            parts.append("")
        else:
            parts[-1] += character
    return [part.strip() for part in parts if part.strip()]


def members(operand: str) -> list[str]:
    """The contents of a vector or an address."""
    return split(operand[1:-1]) if operand[0] in "[{" else [operand]


def functions(text: str) -> Iterator[Function]:
    for header in re.finditer(r"\.(entry|func)\b[^;{]*\{", text):
        depth = 1
        for brace in re.compile("[{}]").finditer(text, header.end()):
            depth += 1 if brace[0] == "{" else -1
            if not depth:
                yield Function(header[0], header[1] == "entry", (header.end(), brace.start()))
                break


def instructions(text: str, function: Function) -> Iterator[Instruction]:
    chains: dict[str | None, list[str]] = {}
    positions: list[str] = []
    line, counted = 1, 0
    for found in _STATEMENT.finditer(text, *function.body):
        if found["position"]:
            positions = [found["position"], *chains.get(found["caller"], [])]
            chains[found["position"]] = positions
        elif found["opcode"]:
            line += text.count("\n", counted, found.start())
            counted = found.start()
            operands = split(found["operands"])
            yield Instruction(
                found["guard"], found["opcode"], operands, line, positions, found.span()
            )
