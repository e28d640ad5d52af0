"""Writes the lists in docs/reference/compatibility.md: python -m tests.release.page"""

from tests.release import surface
from tests.release.archive import ROOT

PATH = ROOT / "docs/reference/compatibility.md"
MARK = "<!-- `python -m tests.release.page` writes all that follows. -->\n"
HEADINGS = {
    "Python": "Name | Arguments or members",
    "Commands": "Command | Arguments",
    "Environment variables": "Read by | Variables",
    "C": "Name | Declaration",
    "Plugins and their attributes": "Plugin | Attributes",
    "Tactics": "Plugin | Numbers and names",
    "Stored formats": "Format | Version",
}


def _row(name, items):
    if items[:1] == ["*"]:  # They are not arguments, and have no order.
        items = items[1:]
    cells = ", ".join(f"`{item}`" for item in items).replace("|", r"\|")
    return f"| {name if '`' in name else f'`{name}`'} | {cells} |"


def text(sections):
    lines = []
    for title, entries in sections.items():
        lines += ["", f"### {title}", "", f"| {HEADINGS[title]} |", "|---|---|"]
        lines += [_row(name, items) for name, items in entries.items()]
    return PATH.read_text().partition(MARK)[0] + MARK + "\n".join(lines) + "\n"


def write():
    PATH.write_text(text(surface.describe()))


if __name__ == "__main__":
    write()
