"""Turns a module of sm_110a PTX into one for sm_90a that calls the emulator."""

import math
import re
from dataclasses import dataclass

from tests.support.emulator import ptx, rules
from tests.support.emulator.front_end import EmulatorError

MOST_REGISTERS_MOVED = 128  # By one tcgen05.ld or st.
STATELESS_CALLS = {"first_coordinate", "to_e2m1x2", "from_e2m1x2"}


@dataclass(frozen=True)
class Options:
    wait_seconds: float = 5  # A block that still waits this long after its start has failed.
    strict_waits: bool = True  # False forgives a missing tcgen05.wait, but for an MMA's operands.


@dataclass(frozen=True)
class _Edit:
    span: tuple[int, int]
    text: str


class _Rewriter:
    def __init__(self, text: str, options: Options):
        self.text, self.options = text, options
        self.files = ptx.source_files(text)
        self.sites: list[str] = []

    def describe(self, instruction: ptx.Instruction) -> str:
        positions = [position.split() for position in instruction.positions]
        lines = " < ".join(f"{self.files[file]}:{line}" for file, line, _ in positions)
        return f"{instruction.opcode} at PTX line {instruction.line} {lines}".rstrip()

    def next_site(self) -> str:
        return f"emulator_site{len(self.sites)}"

    def edit(self, instruction: ptx.Instruction, lines: list[str]) -> _Edit:
        if instruction.guard:
            guard, label = instruction.guard, f"$emulator_skip{len(self.sites)}"
            opposite = guard[1:] if guard.startswith("!") else f"!{guard}"
            lines = [f"@{opposite} bra {label};", *lines, f"{label}:"]
        self.sites.append(self.describe(instruction))
        return _Edit(instruction.span, "\n\t".join(["{", *lines, "}"]))

    def replace_instructions(self, function: ptx.Function) -> list[_Edit]:
        edits = []
        for instruction in ptx.instructions(self.text, function):
            try:
                lines = rules.translate(instruction, self.next_site())
            except EmulatorError as error:
                raise EmulatorError(f"{self.describe(instruction)}: {error}") from None
            if lines:
                edits.append(self.edit(instruction, lines))
        if "access" in _calls(edits):
            buffer = f"\n.local .align 16 .b32 emulator_registers[{MOST_REGISTERS_MOVED}];"
            edits.append(_Edit((function.body[0],) * 2, buffer))
        return edits

    def start_and_end(self, kernel: ptx.Function, calls: set[str]) -> list[_Edit]:
        body = list(ptx.instructions(self.text, kernel))
        start = ptx.Instruction(None, "start", [], body[0].line, [], (kernel.body[0],) * 2)
        code = rules.Code(start, self.next_site())
        code.call(
            "enter",
            int(bool(calls & {"alloc", "commit", "wait"})),
            _registers_at_entry(kernel.header) if "setmaxnreg" in calls else 0,
            round(self.options.wait_seconds * 1000),
            int(self.options.strict_waits),
        )
        edits = [self.edit(start, code.lines)]
        for instruction in body:
            if instruction.opcode in ("ret", "ret.uni", "exit"):
                code = rules.Code(instruction, self.next_site())
                code.call("leave")
                edits.append(self.edit(instruction, [*code.lines, "ret;"]))
        return edits

    def run(self) -> str:
        edits = {each: self.replace_instructions(each) for each in ptx.functions(self.text)}
        shared_calls = _calls([e for each in edits if not each.is_kernel for e in edits[each]])
        for function, own in edits.items():
            makes_calls = re.search(r"\bcall\b", self.text[slice(*function.body)])
            calls = _calls(own) | (shared_calls if makes_calls else set())
            if function.is_kernel and calls - STATELESS_CALLS:
                own += self.start_and_end(function, calls)
        pieces, done = [], 0
        for edit in sorted((e for own in edits.values() for e in own), key=lambda e: e.span):
            pieces += self.text[done : edit.span[0]], edit.text
            done = edit.span[1]
        return "".join(pieces) + self.text[done:]


def _calls(edits: list[_Edit]) -> set[str]:
    return {name for edit in edits for name in re.findall(r" emulator_(\w+), \(", edit.text)}


def _registers_at_entry(header: str) -> int:
    """What ptxas gives each thread of a kernel that uses setmaxnreg: all that its bounds allow."""
    if limit := re.search(r"\.maxnreg\s+(\d+)", header):
        return int(limit[1])
    threads = re.search(r"\.(?:max|req)ntid\s+([\d, ]+)", header)
    blocks = re.search(r"\.minnctapersm\s+(\d+)", header)
    if not threads or not blocks:
        raise EmulatorError("setmaxnreg is ignored unless its kernel has both launch bounds")
    warps = math.ceil(math.prod(map(int, threads[1].split(","))) / 32) * int(blocks[1])
    return min(256, 512 // math.ceil(warps / 4) // 8 * 8)


def rewrite(text: str, runtime: str, options: Options) -> str:
    """`runtime` is the PTX of device/runtime.cu, whose functions the result declares."""
    if not re.search(r"^\.target sm_110a$", text, re.M):
        raise EmulatorError("the PTX must be for sm_110a, and built without -G")
    rewriter = _Rewriter(ptx.without_comments(text), options)
    header, address_size, module = ptx.without_debugging(rewriter.run()).partition(
        ".address_size 64"
    )
    functions = re.findall(r"^\.visible (\.func[^{;]*)\{", ptx.without_comments(runtime), re.M)
    declarations = [f".extern {function};" for function in functions]
    declarations += [
        f".global .b8 emulator_site{i}[] = {{{', '.join(map(str, site.encode()))}, 0}};"
        for i, site in enumerate(rewriter.sites)
        if f"emulator_site{i};" in module
    ]
    return "\n".join([header.replace("sm_110a", "sm_90a"), address_size, *declarations, module])
