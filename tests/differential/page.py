"""Reads the tables of docs/compatibility.md."""

import re
from pathlib import Path

_PAGE = Path(__file__).parents[2] / "docs/compatibility.md"


def rows(heading):
    """The cells of each row under the heading, without the tables' header rows."""
    section = _PAGE.read_text().split(f"\n## {heading}\n")[1].split("\n## ")[0]
    bodies = re.findall(r"^\|[-|]+\n((?:\|.*\n)+)", section + "\n", re.MULTILINE)
    return [line[2:-2].split(" | ") for body in bodies for line in body.splitlines()]


def first_cells(heading):
    return [cells[0] for cells in rows(heading)]


def names(heading, treatment):
    """What is in backticks in the last cell of the rows whose first cell starts so."""
    cells = [cells[-1] for cells in rows(heading) if cells[0].startswith(treatment)]
    return set(re.findall(r"`([^`]+)`", " ".join(cells)))
