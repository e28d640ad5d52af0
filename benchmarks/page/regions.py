"""The parts of a Markdown page that a command writes."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence

from thor_trt import Error


def filled(page: str, regions: Mapping[str, str]) -> str:
    """With each text between `<!-- generated: NAME -->` and the next `<!-- end -->`."""
    for name, text in regions.items():
        start, end = f"<!-- generated: {name} -->\n", "<!-- end -->"
        if not (found := re.search(f"{re.escape(start)}(.*?){end}", page, re.DOTALL)):
            raise Error(f"the page has no place for {name}; add `{start.strip()}` and `{end}`.")
        page = f"{page[: found.start(1)]}\n{text}\n\n{page[found.end(1) :]}"
    return page


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    first, *rest = (f"| {' | '.join(cells)} |" for cells in (header, *rows))
    return "\n".join([first, "|---" * len(header) + "|", *rest])
