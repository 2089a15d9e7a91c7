"""Reads the rows of a CSV or TSV file, and gets back the lists and objects that a table stored in its cells."""

import ast
import csv
import itertools
import json
import re
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from read_twice.support.checks import require

MAX_PRINTED = 2**20  # characters of a value in Python's notation, whose parser needs far more memory than JSON's
MAX_DEPTH = 100  # of lists and objects inside one another
TOKEN = re.compile(r"""u?'(?:[^'\\]|\\.)*'?|u?"(?:[^"\\]|\\.)*"?|[\w.+-]+|\S""", re.DOTALL)
WORDS = {"true": True, "false": False, "null": None, "nan": None}
SURROGATE = re.compile(r"[\ud800-\udfff]")
NUMPY_TYPE = re.compile(r"array|np\.\w+")


def decoded(value: Any, name: str) -> Any:
    """What a text spells in JSON, or as Python and NumPy print it. Blank text is None, and other values stay."""
    if not isinstance(value, str):
        return value
    if not value.strip():
        return None
    try:
        return json.loads(value, strict=False)
    except (ValueError, RecursionError):
        require(len(value) <= MAX_PRINTED, f"{name} is not JSON, as it must be beyond {MAX_PRINTED:,} characters.")
    try:
        return _from_printed(value)
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        raise ValueError(f"{name} is cut short or is not JSON: {value!r:.60}. Write it whole, as JSON.") from None


def _from_printed(text: str) -> Any:
    tokens = [""]
    has_arrays = False
    for token in TOKEN.findall(text):
        # NumPy prints no commas, and Python would join ['a' 'b'] into one text.
        lacks_comma = tokens[-1] not in ("", *"[{(,:=") and token not in [*"]}(),:="]
        has_arrays |= lacks_comma or token == "array"
        tokens += [",", token] if lacks_comma else [token]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # such as that of an unknown escape in a string
        tree = ast.parse("".join(tokens), mode="eval")
    value = json.loads(json.dumps(ast.literal_eval(_Literals().visit(tree))))  # refuses the "..." of a cut array
    return without_nulls(value) if has_arrays else value


class _Literals(ast.NodeTransformer):
    """Replaces JSON's words, and NumPy's wrappers such as `array([1], dtype=int32)`, by the values they stand for."""

    def visit_Name(self, node: ast.Name) -> ast.AST:
        return ast.Constant(WORDS[node.id]) if node.id in WORDS else node

    def visit_Call(self, node: ast.Call) -> ast.AST:
        is_wrapper = len(node.args) == 1 and NUMPY_TYPE.fullmatch(ast.unparse(node.func))
        return self.visit(node.args[0]) if is_wrapper else node


class Unfilled(dict[str, Any]):
    """An object without its nulls. Only a tool's schema can say which of them were meant."""

    keys_before: tuple[str, ...] = ()


def without_nulls(value: Any, depth: int = 0) -> Any:
    """Arrow gives each object the keys of all the others in its column, filled with null. This takes them out again."""
    _require_shallow(depth)
    if isinstance(value, Mapping):
        kept = Unfilled({key: without_nulls(item, depth + 1) for key, item in value.items() if item is not None})
        kept.keys_before = value.keys_before if isinstance(value, Unfilled) else tuple(value)
        return kept
    return [without_nulls(item, depth + 1) for item in value] if isinstance(value, list) else value


def from_arrow(row: Mapping[str, Any]) -> dict[str, Any]:
    """A row without the filling inside its cells. A cell that is null itself stays, so that errors can say so."""
    return {column: without_nulls(cell) for column, cell in row.items()}


def require_writable(value: Any) -> None:
    """Refuses what cannot be written into a prompt and tokenized."""
    level = [value]
    depth = 0
    while level:
        _require_shallow(depth)
        inner: list[Any] = []
        for item in level:
            if isinstance(item, str):
                if not item.isascii() and SURROGATE.search(item):
                    raise ValueError("The text holds half of a surrogate pair, such as a cut emoji. Remove it.")
            elif isinstance(item, list | tuple):
                inner += item
            elif isinstance(item, Mapping):
                inner += [*item, *item.values()]
            elif not isinstance(item, int | float | None):
                raise ValueError(f"A value is a {type(item).__name__}, which has no one spelling. Store it as text.")
        level = inner
        depth = depth + 1


def require_object(value: Any, name: str) -> None:
    if not isinstance(value, Mapping):
        raise ValueError(f"{name} must be an object, not {value!r:.40}.")


def _require_shallow(depth: int) -> None:
    if depth > MAX_DEPTH:
        raise ValueError(f"Lists and objects are nested more than {MAX_DEPTH} deep. Flatten them.")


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
    line = header.line + 1
    width = len(header.names)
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
    reader = _reader(lines, header, has_quotes=True)
    done = 0
    tabs = len(header.names) - 1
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
