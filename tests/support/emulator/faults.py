"""Mistakes to plant in the PTX of kernels that are known to be right."""

import re

_WAIT = re.compile(r"mbarrier\.try_wait\S* (\w+),[^;]*;")


def _change(ptx: str, pattern: str, replacement: str) -> str:
    changed, count = re.subn(pattern, replacement, ptx)
    assert count, f"the kernel has no {pattern}"
    return changed


def _shorten_stride(ptx: str, opcode: str, by_bytes: int) -> str:
    return _change(
        ptx,
        rf"({opcode}\S* \[[^]]*\]), (%rd\d+)([^;]*;)",
        rf"{{ .reg .b64 wrong; sub.s64 wrong, \2, {by_bytes // 16 << 32}; \1, wrong\3 }}",
    )


def _skip_wait_before(ptx: str, opcode: str) -> str:
    *_, wait = _WAIT.finditer(ptx, 0, ptx.index(opcode))
    return f"{ptx[: wait.start()]}mov.pred {wait[1]}, 1;{ptx[wait.end() :]}"


def wrong_stride(ptx: str) -> str:
    """A's groups of eight rows are taken to lie 512 bytes apart, not 1024."""
    return _shorten_stride(ptx, "tcgen05.mma", 512)


def wrong_scale_layout(ptx: str) -> str:
    """Scales reach tensor memory in the wrong rows."""
    return _shorten_stride(ptx, "tcgen05.cp", 64)


def no_wait_for_result(ptx: str) -> str:
    return _skip_wait_before(ptx, "tcgen05.ld")


def no_wait_for_operands(ptx: str) -> str:
    return _skip_wait_before(ptx, "tcgen05.mma")


def no_wait_for_loads(ptx: str) -> str:
    return _change(ptx, r"tcgen05\.wait::ld[^;]*;", "")


def no_wait_for_stores(ptx: str) -> str:
    return _change(ptx, r"tcgen05\.wait::st[^;]*;", "")
