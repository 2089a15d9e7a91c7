"""Errors for bytes that are not text in their encoding, and for text that no encoding can hold."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

SURROGATE = re.compile("[\ud800-\udfff]")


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
