"""Rows of cells as a table in Markdown."""

from collections.abc import Sequence

LINES_ABOVE_A_HEADER = 20


def header_among(filled: Sequence[int]) -> int:
    """The first row that has most of the columns, given the number of filled cells in each. Titles stand above it."""
    most = max(filled[:LINES_ABOVE_A_HEADER])
    return next(number for number, count in enumerate(filled) if 2 * count > most or not most)


def markdown_table(rows: Sequence[Sequence[str]]) -> str:
    """The first row is its header."""
    width = max(map(len, rows))
    header = [*rows[0], *[""] * (width - len(rows[0]))]
    lines = (" | ".join(" ".join(cell.split()).replace("|", "\\|") for cell in row) for row in (header, *rows[1:]))
    first, *others = (f"| {line} |" for line in lines)
    return "\n".join([first, "| --- " * width + "|", *others])
