"""An XLSX workbook as Markdown, by openpyxl."""

import datetime
import io
import re
import warnings
from collections.abc import Iterator
from contextlib import closing
from decimal import Decimal
from typing import Any

from read_twice.support.checks import require
from read_twice.support.dependencies import needs
from read_twice.text.formats.archives import opened_archive
from read_twice.text.formats.grids import header_among, markdown_table

MAX_CELLS = 2**22  # of a sheet, with the empty ones between
MAX_CHARACTERS = 2**26  # of a sheet, whose cells may all show one long text
LITERAL = re.compile(r'"[^"]*"|\\.|\[[^\]]*\]')  # in a cell's number format
CURRENCY = re.compile(r"\[\$([^\]-]*)[^\]]*\]|([$£€¥₹])")


def xlsx_text(content: bytes, name: str) -> str:
    """Each sheet under its name, hidden ones too. A formula gives its saved result, or else itself."""
    load = needs("openpyxl", "documents").load_workbook
    with opened_archive(content, name), warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="openpyxl")  # of styles and extensions that it would not save again
        results, formulas = (load(io.BytesIO(content), read_only=True, data_only=only) for only in (True, False))
        with closing(results), closing(formulas):
            sheets = zip(results.worksheets, formulas.worksheets, strict=True)
            return "\n\n".join(block for pair in sheets for block in _blocks(*pair))


def _blocks(results: Any, formulas: Any) -> Iterator[str]:
    rows = list(_rows(results, formulas))
    if rows:
        header = header_among([sum(map(bool, row)) for row in rows])
        yield f"# {results.title}"
        yield from (" ".join(filter(None, row)) for row in rows[:header])
        yield markdown_table(rows[header:])


def _rows(results: Any, formulas: Any) -> Iterator[list[str]]:
    """Those that are not empty."""
    results.reset_dimensions()  # some programs record wrong ones
    formulas.reset_dimensions()
    cells = characters = 0
    for computed, written in zip(results.rows, formulas.rows, strict=True):
        row = [_shown(formula if cell.value is None else cell) for cell, formula in zip(computed, written, strict=True)]
        cells += len(row) or 1
        characters += sum(map(len, row))
        require(cells <= MAX_CELLS, f"a sheet has over {MAX_CELLS:,} cells")
        require(characters <= MAX_CHARACTERS, f"a sheet has over {MAX_CHARACTERS:,} characters")
        if any(row):
            yield row


def _shown(cell: Any) -> str:
    value = cell.value
    if isinstance(value, datetime.datetime):
        return value.isoformat(" ").removesuffix(" 00:00:00")
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, int | float):
        return _number(value, cell.number_format.partition(";")[0])
    return "" if value is None else str(getattr(value, "text", value)).strip()  # an array's formula has a `text`


def _number(value: float, form: str) -> str:
    """With its per cent sign, currency or leading zeros, and with all 15 digits, though its format may round them."""
    number = Decimal(value if isinstance(value, int) else f"{value:.15g}")
    if "%" in LITERAL.sub("", form):
        return f"{(100 * number).normalize():f}%"
    if re.fullmatch("0+", form) and isinstance(value, int):
        return str(value).zfill(len(form))
    currency = CURRENCY.search(form)
    return f"{currency[1] or currency[2] or '' if currency else ''}{number:f}"
