"""Text whose format escapes characters, as that format means it. Numbers stay as they were written."""

import html
import json
import re
from collections.abc import Iterator
from typing import Any

from read_twice.text.decoding import SURROGATE

JSON_ESCAPES = re.compile(r'(?:\\u[0-9a-fA-F]{4}|\\["\\/bfnrt])+')
UNICODE_ESCAPES = re.compile(r"(?<!\\)(?:\\u[0-9a-fA-F]{4})+")
XML_ESCAPE = re.compile(r"&(?:#\d{1,7}|#x[0-9a-fA-F]{1,6}|amp|lt|gt|quot|apos);")
COLOUR = re.compile(r"\x1b\[[\d;]*[A-Za-z]")
LONGEST_LINE = 400  # characters of JSON. With a longer one, it was not laid out for people.


def _on_one_line(text: str) -> str:
    """So that a passage's line is still that of the file."""
    return SURROGATE.sub("\ufffd", re.sub(r"[\x00-\x1f]", " ", text))


def _unescaped(escapes: re.Match[str]) -> str:
    return _on_one_line(json.loads(f'"{escapes[0]}"'))


def json_lines_text(text: str) -> str:
    return JSON_ESCAPES.sub(_unescaped, text)


class _Number(str):
    """One as it was written."""


def json_text(text: str) -> str:
    """Compact JSON gets a line for each field or record. Any other keeps its lines, and may have comments."""
    if "\n" in text.strip() and max(map(len, text.split("\n"))) <= LONGEST_LINE:
        return json_lines_text(text)
    try:
        value = json.loads(text, object_pairs_hook=tuple, parse_int=_Number, parse_float=_Number, strict=False)
        return "\n".join(_lines("", value, 0))
    except (ValueError, RecursionError):  # it is read as the text that it is
        return json_lines_text(text)


def _lines(label: str, value: Any, depth: int) -> Iterator[str]:
    """An object is a tuple of pairs, which keeps a key that stands twice."""
    indent = "  " * min(depth, 16)
    if not isinstance(value, tuple | list):
        yield f"{indent}{label}{_scalar(value)}"
        return
    is_object = isinstance(value, tuple)
    opening, closing = "{}" if is_object else "[]"
    members = [(f"{_scalar(key)}: ", item) for key, item in value] if is_object else [("", item) for item in value]
    is_flat = not any(isinstance(item, tuple | list) for _, item in members)
    flat = ", ".join(key + _scalar(item) for key, item in members) if is_flat else ""
    if is_flat and len(flat) <= LONGEST_LINE:
        yield f"{indent}{label}{opening}{flat}{closing}"
        return
    yield f"{indent}{label}{opening}"
    for key, item in members:
        yield from _lines(key, item, depth + 1)
    yield f"{indent}{closing}"


def _scalar(value: Any) -> str:
    if isinstance(value, _Number):
        return value
    return f'"{_on_one_line(value)}"' if isinstance(value, str) else json.dumps(value)


def xml_text(text: str) -> str:
    return XML_ESCAPE.sub(lambda escape: _on_one_line(html.unescape(escape[0])), text)


def properties_text(text: str) -> str:
    return UNICODE_ESCAPES.sub(_unescaped, text)


def calendar_text(text: str) -> str:
    """iCalendar and vCard fold long lines, even inside a number."""
    unfolded = re.sub(r"\n[ \t]", "", text)
    return re.sub(r"\\([,;\\nN])", lambda escape: " " if escape[1] in "nN" else escape[1], unfolded)


def without_colours(text: str) -> str:
    return COLOUR.sub("", text)
