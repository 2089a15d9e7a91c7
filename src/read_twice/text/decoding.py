"""Which encoding a file has, and errors for bytes that are not text and for text that no encoding can hold."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

from w3lib.encoding import html_body_declared_encoding, read_bom

SURROGATE = re.compile("[\ud800-\udfff]")


def encoding_of(content: bytes, given: str, is_html: bool = False) -> str:
    """What a byte-order mark says; else UTF-8 if it is that; else a page's own `charset`; and only then `given`.

    So one --encoding serves files of several. Text in another encoding is hardly ever valid UTF-8 without NUL or ESC.
    """
    if marked := read_bom(content)[0]:
        return "utf-8-sig" if marked == "utf-8" else marked.removesuffix("-le").removesuffix("-be")
    is_utf8 = content.decode("utf-8", "ignore").encode() == content and not re.search(rb"\0|\x1b[$(]", content)
    return "utf-8" if is_utf8 else (is_html and html_body_declared_encoding(content)) or given


@contextmanager
def decoding(name: str, other_cures: str = "") -> Iterator[None]:
    """Turns a failure to decode inside the block into a ValueError that names the file and the cure."""
    try:
        yield
    except UnicodeError as error:
        raise ValueError(
            f"{name} is not UTF-8 or the given encoding ({error}). Name its encoding with --encoding.{other_cures}"
        ) from None


def require_no_nul(text: str, place: str, other_cures: str = "") -> None:
    """Binary data and UTF-16 can decode as UTF-8 without an error, but leave NUL characters behind."""
    if "\0" in text:
        raise ValueError(
            f"{place} holds NUL characters, so it is binary or UTF-16. Give plain text, or use --encoding.{other_cures}"
        )


def require_encodable(text: str, place: str) -> None:
    if not text.isascii() and SURROGATE.search(text):
        raise ValueError(f"{place}: the text holds half of a surrogate pair, such as a cut emoji. Remove it.")
