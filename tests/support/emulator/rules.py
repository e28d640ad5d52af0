"""The Hopper code for each instruction that Hopper lacks, or that could wait for ever."""

import re
from collections.abc import Callable

from tests.support.emulator.front_end import EmulatorError
from tests.support.emulator.ptx import Instruction, members

# In the order of the enums in device/layouts.h.
KINDS = ("f16", "f8f6f4", "mxf4nvf4", "i8")
REGISTERS_PER_REPEAT = {"32x32b": 1, "16x64b": 1, "16x128b": 2, "16x256b": 4}

GROUP = r"\.cta_group::(?P<blocks>[12])"


class Code:
    """The replacement of one instruction."""

    def __init__(self, instruction: Instruction, site: str):
        self.opcode, self.operands = instruction.opcode, instruction.operands
        self.site = site
        self.lines: list[str] = []

    def emit(self, opcode: str, *operands: object) -> None:
        self.lines.append(f"{opcode} {', '.join(map(str, operands))};")

    def register(self, kind: str = "b32") -> str:
        name = f"%emulator{len(self.lines)}"
        self.emit(f".reg .{kind}", name)
        return name

    def compute(self, opcode: str, *operands: object, kind: str = "b32") -> str:
        result = self.register(kind)
        self.emit(opcode, result, *operands)
        return result

    def call(self, name: str, *arguments: object, returns: bool = False, guard: str = "") -> str:
        site = self.compute("cvta.global.u64", self.site, kind="b64")
        result = self.register() if returns else ""
        listed = ", ".join(map(str, (site, *arguments)))
        self.emit(f"{guard} call", *[f"({result})"] * returns, f"emulator_{name}", f"({listed})")
        return result

    def address(self, operand: str, generic: bool = False) -> str:
        """A 32-bit address in shared or tensor memory."""
        base, _, offset = members(operand)[0].partition("+")
        if generic:
            base = self.compute("cvta.to.shared.u64", base, kind="b64")
        value = self.compute("cvt.u32.u32" if base.startswith("%") else "mov.u32", base)
        return self.compute("add.s32", value, offset) if offset else value

    def barrier(self, operand: str) -> str:
        return self.address(operand, generic=".shared" not in self.opcode)

    def widen(self, ranks: str) -> str:
        return self.compute("cvt.u32.u16", ranks)

    def refuse(self, what: str) -> None:
        raise EmulatorError(f"{what} is not emulated")


Rule = Callable[[Code, re.Match], None]
RULES: list[tuple[re.Pattern, Rule]] = []


def rule(pattern: str) -> Callable[[Rule], Rule]:
    def register(function: Rule) -> Rule:
        RULES.append((re.compile(pattern), function))
        return function

    return register


@rule(rf"tcgen05\.alloc{GROUP}\.sync\.aligned(\.shared::cta)?\.b32")
def _alloc(code, found):
    code.call("alloc", found["blocks"], code.barrier(code.operands[0]), code.operands[1])


@rule(rf"tcgen05\.dealloc{GROUP}\.sync\.aligned\.b32")
def _dealloc(code, found):
    code.call("dealloc", found["blocks"], *code.operands)


@rule(rf"tcgen05\.relinquish_alloc_permit{GROUP}\.sync\.aligned")
def _relinquish(code, _):
    code.call("relinquish")


@rule(r"tcgen05\.fence::(before|after)_thread_sync")
def _fence(code, _):
    code.emit("fence.acq_rel.cta")


@rule(r"tcgen05\.wait::(ld|st)\.sync\.aligned")
def _wait(code, found):
    code.call("wait", int(found[1] == "st"))


@rule(rf"tcgen05\.(ld|st)\.sync\.aligned\.({'|'.join(REGISTERS_PER_REPEAT)})\.x(\d+)\.b32")
def _access(code, found):
    storing = found[1] == "st"
    address, vector = code.operands if storing else reversed(code.operands)
    values = members(vector)
    if len(values) != REGISTERS_PER_REPEAT[found[2]] * int(found[3]):
        raise EmulatorError(f"the shape does not take {len(values)} registers")
    places = [f"[emulator_registers+{4 * i}]" for i in range(len(values))]
    if storing:
        for place, value in zip(places, values, strict=True):
            code.emit("st.local.b32", place, value)
    shape = list(REGISTERS_PER_REPEAT).index(found[2])
    buffer = code.compute("cvta.local.u64", "emulator_registers", kind="b64")
    code.call("access", int(storing), shape, code.address(address), buffer, len(values))
    if not storing:
        for place, value in zip(places, values, strict=True):
            code.emit("ld.local.b32", value, place)


@rule(rf"tcgen05\.mma{GROUP}\.kind::(?P<kind>f16|f8f6f4|i8)")
@rule(rf"tcgen05\.mma{GROUP}\.kind::(?P<kind>mxf4nvf4)\.block_scale\.(block16|scale_vec::4X)")
def _mma(code, found):
    d, a, b, descriptor, *rest = code.operands
    scales, disabled = [0, 0], 0
    if found["kind"] == "mxf4nvf4":
        scales = [code.address(rest.pop(0)) for _ in "ab"]
    elif rest[0].startswith("{"):
        for lanes in members(rest.pop(0)):
            disabled = code.compute("or.b32", disabled, lanes)
    if len(rest) > 1:
        code.refuse("scale-input-d")
    if in_tensor_memory := a.startswith("["):
        a = code.compute("cvt.u64.u32", code.address(a), kind="b64")
    form = found["blocks"], KINDS.index(found["kind"]), int(in_tensor_memory)
    accumulate = code.compute("selp.b32", 1, 0, rest[0])
    code.call("mma", *form, code.address(d), a, b, descriptor, *scales, disabled, accumulate)


@rule(rf"tcgen05\.cp{GROUP}\.32x128b\.warpx4")
def _cp(code, found):
    destination, source = code.operands
    code.call("cp", found["blocks"], code.address(destination), source)


@rule(
    rf"tcgen05\.commit{GROUP}\.mbarrier::arrive::one(\.shared::cluster|\.multicast::cluster)*\.b64"
)
def _commit(code, _):
    barrier, *ranks = code.operands
    code.call("commit", code.barrier(barrier), len(ranks), code.widen(*ranks) if ranks else 0)


@rule(r"mbarrier\.(try|test)_wait\..*")
def _test_barrier(code, _):
    done, barrier, phase = code.operands[:3]
    code.emit(code.opcode.replace("try_wait", "test_wait"), done, barrier, phase)
    code.call("blocked", code.barrier(barrier), guard=f"@!{done}")


@rule(r"bar(?:rier)?(?:\.cta)?\.(sync|arrive)(\.aligned)?")
def _named_barrier(code, found):
    if len(code.operands) == 2:
        code.call("named_barrier", int(found[1] == "sync"), *code.operands)


@rule(r"setmaxnreg\.(inc|dec)\.sync\.aligned\.u32")
def _setmaxnreg(code, found):
    code.call("setmaxnreg", int(found[1] == "inc"), *code.operands)


@rule(r"cp(\.reduce)?\.async\.bulk(\.prefetch)?\.tensor\..*")
def _tensor_copy(code, _):
    operands = list(code.operands)
    place = next(i for i, operand in enumerate(operands) if "{" in operand)
    tensor_map, coordinates = members(operands[place])
    first, *others = members(coordinates)
    first = code.call("first_coordinate", tensor_map, first, returns=True)
    operands[place] = f"[{tensor_map}, {{{', '.join([first, *others])}}}]"
    opcode = re.sub(GROUP, "", code.opcode)
    if ".cta_group::2" not in code.opcode:
        return code.emit(opcode, *operands)
    if "im2col" in opcode:
        code.refuse("im2col with cta_group::2")
    if ".multicast::cluster" in opcode:
        ranks = code.widen(operands.pop(3))
    else:
        ranks = code.compute("shl.b32", 1, code.compute("mov.u32", "%cluster_ctarank"))
    copy = tensor_map, code.address(operands[0]), code.address(operands[2]), ranks
    operands[2] = f"[{code.call('begin_relay', *copy, returns=True)}]"
    code.emit(opcode.replace(".multicast::cluster", ""), *operands)
    code.call("end_relay", *copy)


@rule(r"clusterlaunchcontrol\.try_cancel\.async\..*")
def _try_cancel(code, _):
    code.call("try_cancel", *map(code.barrier, code.operands), int("multicast" in code.opcode))


@rule(r"clusterlaunchcontrol\.query_cancel\.is_canceled\.pred\.b128")
def _is_cancelled(code, _):
    code.emit("mov.pred", code.operands[0], 0)


@rule(r"clusterlaunchcontrol\.query_cancel\.get_first_ctaid\b.*")
def _cancelled_block(code, _):
    code.call("cancelled_block")


@rule(r"cvt\.rn\.satfinite\.e2m1x2\.f32")
def _to_fp4(code, _):
    result, *values = code.operands
    bits = [code.compute("mov.b32", value) for value in values]
    code.emit("cvt.u8.u32", result, code.call("to_e2m1x2", *bits, returns=True))


@rule(r"cvt\.rn\.f16x2\.e2m1x2")
def _from_fp4(code, _):
    result, pair = code.operands
    halves = code.call("from_e2m1x2", code.compute("cvt.u32.u8", pair), returns=True)
    code.emit("mov.b32", result, halves)


@rule(r"(add|sub|mul|fma)(\.\w+)*\.f32x2")
def _paired_arithmetic(code, _):
    result, *inputs = code.operands
    pairs = [(code.register(), code.register()) for _ in inputs]
    for (low, high), value in zip(pairs, inputs, strict=True):
        code.emit("mov.b64", f"{{{low}, {high}}}", code.compute("mov.b64", value, kind="b64"))
    low, high = (code.compute(code.opcode[:-2], *half) for half in zip(*pairs, strict=True))
    code.emit("mov.b64", result, f"{{{low}, {high}}}")


@rule(r"(min|max)(\.ftz)?(\.NaN)?\.f32")
def _extreme_of_three(code, _):
    result, *inputs = code.operands
    if len(inputs) == 3:
        code.emit(code.opcode, result, code.compute(code.opcode, *inputs[:2]), inputs[2])


def translate(instruction: Instruction, site: str) -> list[str]:
    """The lines that replace an instruction, or none if Hopper runs it as it is."""
    code = Code(instruction, site)
    for pattern, function in RULES:
        if found := pattern.fullmatch(instruction.opcode):
            function(code, found)
            return code.lines
    if instruction.opcode.startswith(("tcgen05.", "clusterlaunchcontrol.")):
        code.refuse("this instruction")
    return []
