"""Writes each value of a table's row beside its column's name, since a small model cannot count commas."""

import csv
import itertools
import re
from collections.abc import Sequence

from read_twice.documents.outline import HEADER, NUMBER, ROW, WRAPPED, Roles, separator_of
from read_twice.text.kinds import TABLE_KIND

YEAR = re.compile(r"(19|20)\d\d")
BAR = re.compile(r"(?<!\\)\|")
LONGEST_NAME = 60  # characters of a column's


def with_labelled_rows(text: str, roles: Roles, kind: str) -> str:
    """Every line keeps its number. A row whose cells do not fit the header stays as it is."""
    lines = text.split("\n")
    names: list[str] = []
    separator = ""
    for number in sorted(number for number, role in roles.items() if role in (HEADER, ROW)):
        end = next(after for after in itertools.count(number + 1) if roles.get(after) != WRAPPED)
        row = "\n".join(lines[number:end])
        if roles[number] == HEADER:
            has_bars = kind != TABLE_KIND and "|" in row
            separator = "" if has_bars else separator_of(lines[number : number + 3])
            names = _names(_cells(row, separator), kind)
            continue
        cells = _cells(row, separator)
        may_be_short = kind == TABLE_KIND or not separator
        fits = not any(cells[len(names) :]) and (may_be_short or len(cells) == len(names))
        if names and fits:
            pairs = (f"{name}: {cell}" if name else cell for name, cell in zip(names, cells, strict=False) if cell)
            written = "; ".join(pairs).split("\n")
            lines[number:end] = written + [""] * (end - number - len(written))
    return "\n".join(lines)


def _cells(row: str, separator: str) -> list[str]:
    """Without a separator, it is a row of Markdown."""
    if not separator:
        inner = row.strip().removeprefix("|").removesuffix("|")
        return [cell.strip().replace("\\|", "|") for cell in BAR.split(inner)]
    try:
        return [cell.strip() for cell in next(csv.reader([row], delimiter=separator, skipinitialspace=True), [])]
    except csv.Error:
        return [row]


def _names(cells: Sequence[str], kind: str) -> list[str]:
    """None if the first row is data. In a document, two columns are often names and values, with no header at all."""
    has_a_number = any(NUMBER.fullmatch(cell) and not YEAR.fullmatch(cell) for cell in cells)
    if len(cells) < (2 if kind == TABLE_KIND else 3) or has_a_number:
        return []
    return [" ".join(cell.split())[:LONGEST_NAME] for cell in cells]
