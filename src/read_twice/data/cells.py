"""Gets back the lists and objects that a table, pandas or Arrow stored in its own way."""

import ast
import json
import re
import warnings
from collections.abc import Mapping
from typing import Any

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
    level, depth = [value], 0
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
        level, depth = inner, depth + 1


def require_object(value: Any, name: str) -> None:
    if not isinstance(value, Mapping):
        raise ValueError(f"{name} must be an object, not {value!r:.40}.")


def _require_shallow(depth: int) -> None:
    if depth > MAX_DEPTH:
        raise ValueError(f"Lists and objects are nested more than {MAX_DEPTH} deep. Flatten them.")
