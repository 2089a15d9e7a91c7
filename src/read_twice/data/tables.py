"""Reads the rows of a CSV or TSV file, below a header that it finds."""

import csv
import itertools
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

HEADER_SEARCH = 20  # rows of a table that may come before its header
QUOTING = 'Put such a cell in quotation marks and double those inside it, as in "5"" wide", or use JSON lines.'

Lines = Iterator[tuple[int, str]]


class TableHeader(NamedTuple):
    line: int
    names: list[str]
    separator: str
    is_spaced: bool  # only then are cells stripped: a completion may well begin with a space


def read_table(
    lines: Lines, again: Callable[[], Lines] | None, name: str, columns: Sequence[str], separators: str
) -> Iterator[tuple[int, Any]]:
    """Yields each row's line, and its record or its fault. `again` gives the lines anew, except from a pipe."""
    header = _header(lines, name, columns, separators)
    body: Iterator[str] = (text for _, text in lines)
    has_quotes = True
    if header.separator == "\t" and again is not None:

        def below_header() -> Iterator[str]:
            return (text for _, text in itertools.islice(again(), header.line, None))

        has_quotes = _quotes_its_cells(below_header, header, name)
        body = below_header()
    reader = _reader(body, header, has_quotes)
    line, width = header.line + 1, len(header.names)
    try:
        for row in reader:
            if any(cell.strip() for cell in row[width:]):
                yield line, ValueError(f"{name}:{line}: more cells than the header has; quote text with a separator.")
            elif any(cell.strip() for cell in row):
                yield line, dict(zip(header.names, row, strict=False))
            line = header.line + reader.line_num + 1
    except csv.Error as error:
        raise ValueError(f"{name}:{line}: the row's quotation marks do not pair up ({error}). {QUOTING}") from None


def _header(lines: Lines, name: str, columns: Sequence[str], separators: str) -> TableHeader:
    for number, line in itertools.islice(lines, HEADER_SEARCH):
        for separator in separators:
            cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
            names = [cell.strip().lower() for cell in cells]
            if set(names) & set(columns):
                named = [cell for cell in names if cell]
                if len(set(named)) < len(named):
                    raise ValueError(f"{name}:{number}: the header names a column twice; rename one.")
                return TableHeader(number, names, separator, f"{separator} " in line)
    raise ValueError(f"{name}: none of the first {HEADER_SEARCH} rows is a header naming {' or '.join(columns)}.")


def _reader(lines: Iterator[str], header: TableHeader, has_quotes: bool) -> Any:
    quoting: Any = csv.QUOTE_MINIMAL if has_quotes else csv.QUOTE_NONE
    return csv.reader(
        lines, delimiter=header.separator, skipinitialspace=header.is_spaced, strict=True, quoting=quoting
    )


def _quotes_its_cells(body: Callable[[], Iterator[str]], header: TableHeader, name: str) -> bool:
    """Spreadsheets quote a TSV's cells, and most programs do not, so that a quotation mark there is only text."""
    line = _first_stray_quote(body(), header)
    if line is None:
        return True
    if not all(text.count("\t") == len(header.names) - 1 for text in body() if text.strip()):
        raise ValueError(f"{name}:{line}: a quotation mark seems to be left open, which would merge rows. {QUOTING}")
    warnings.warn(
        f"{name}:{line} has a quotation mark that does not enclose a cell, so each line of the file is read as one "
        "row, with its quotation marks as text.",
        stacklevel=2,
    )
    return False


def _first_stray_quote(lines: Iterator[str], header: TableHeader) -> int | None:
    """The first line whose quotation mark does not close, or closes only after lines that are whole rows."""
    lines, copies = itertools.tee(lines)
    reader, done, tabs = _reader(lines, header, has_quotes=True), 0, len(header.names) - 1
    try:
        for _ in reader:
            spanned = [text for text in itertools.islice(copies, reader.line_num - done) if text.strip()]
            # A later line that begins with a tab is indented text, inside a cell that is rightly quoted.
            are_rows = all(text.count("\t") == tabs for text in spanned) and all(t[0] != "\t" for t in spanned[1:])
            if len(spanned) > 1 and tabs and are_rows:
                return header.line + done + 1
            done = reader.line_num
    except csv.Error:
        return header.line + done + 1
    return None
