"""Tokenizes a long text in overlapping pieces, and joins them into the ids that one call would give.

One call takes about 300 bytes a character. A piece's first and last tokens can be wrong, since it starts and ends
without its context. So two pieces are joined only at a *seam*: the middle of their overlap, if both have the same
tokens and words there. Words are tokenized independently, so a seam may lie between two of them. With BPE it may also
lie inside one, because a sequence of tokens is BPE's own whenever each pair of neighbours is.
"""

import bisect
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from tokenizers import Tokenizer, models

from read_twice.support.checks import require

PIECE, OVERLAP = 2**16, 2**11  # characters
LONGEST_PIECE = 2**24  # where no seam is found; it takes 5 GB
SHIFTS = 64  # starts that are tried for the next piece, since a run such as "-----" is cut by where it starts


class _Token(NamedTuple):
    id: int
    start: int  # in characters of the whole text
    end: int
    opens_word: bool


class _Piece:
    """The tokens of the characters from `start` up to `end` of the joined `parts`."""

    def __init__(self, backend: Tokenizer, parts: Sequence[str], start: int, end: int) -> None:
        places = itertools.accumulate(map(len, parts), initial=0)
        cut = (part[max(0, start - at) : max(0, end - at)] for part, at in zip(parts, places, strict=False))
        self.text = "".join(cut)
        self.start, self.end = start, start + len(self.text)
        self.encoding: Any = backend.encode(self.text, add_special_tokens=False)
        self.ids: list[int] = self.encoding.ids

    def token(self, index: int) -> _Token:
        start, end = self.encoding.token_to_chars(index)
        opens_word = index == 0 or self.encoding.token_to_word(index) != self.encoding.token_to_word(index - 1)
        return _Token(self.ids[index], self.start + start, self.start + end, opens_word)

    def index_at(self, place: int) -> int:
        """Of the first token that starts at or after a character."""
        return bisect.bisect_left(range(len(self.ids)), place, key=lambda index: self.token(index).start)

    def tokens_in(self, span: range) -> list[_Token]:
        return [self.token(index) for index in range(self.index_at(span.start), self.index_at(span.stop))]


def in_pieces(backend: Tokenizer, parts: Sequence[str]) -> Iterator[list[int]]:
    """The ids of `"".join(parts)`, a piece at a time. `backend` must neither truncate nor pad."""
    length, piece, done = sum(map(len, parts)), _Piece(backend, parts, 0, PIECE), 0
    while piece.end < length:
        if found := _seam(backend, parts, piece):
            start, seam = found
            yield piece.ids[piece.index_at(done) : piece.index_at(seam)]
            piece, done = _Piece(backend, parts, start, start + PIECE), seam
        else:
            require(
                len(piece.text) < LONGEST_PIECE,
                f"The text has a word, or a run of white space, of millions of characters from character {done:,} on, "
                "which this tokenizer cannot read in pieces. Remove it.",
            )
            piece = _Piece(backend, parts, piece.start, piece.end + len(piece.text))
    yield piece.ids[piece.index_at(done) :]


def _seam(backend: Tokenizer, parts: Sequence[str], piece: _Piece) -> tuple[int, int] | None:
    """Where the next piece starts, and where its tokens take over. None if the overlap has no seam."""
    middle = range(piece.end - OVERLAP // 2, piece.end - OVERLAP // 4)
    expected = piece.tokens_in(middle)
    if isinstance(backend.model, models.BPE):
        seams = [token.start for token in expected]
    else:
        seams = [token.start for token in expected if token.opens_word]
    # How white space is cut into words depends on what ends it, however far away that is.
    if not seams or piece.text[middle.stop - piece.start :].isspace():
        return None
    first = piece.token(piece.index_at(piece.end - OVERLAP)).start
    for start in range(first, max(piece.start, first - SHIFTS), -1):
        if _Piece(backend, parts, start, piece.end).tokens_in(middle) == expected:
            return start, seams[0]
    return None
