"""Tokenizes text of any length without changing the tokenizer. Special-token strings in users' text stay text.

A fast tokenizer's own `encode` and `__call__` write their truncation, padding and `split_special_tokens` to its
backend, where another thread's call finds them. So the package tokenizes only through this module.

One call takes about 300 bytes a character. A piece's first and last tokens can be wrong, since it starts and ends
without its context. So two pieces are joined only at a *seam*: the middle of their overlap, if both have the same
tokens and words there. Words are tokenized independently, so a seam may lie between two of them. With BPE it may also
lie inside one, because a sequence of tokens is BPE's own whenever each pair of neighbours is.
"""

import bisect
import itertools
import re
import secrets
from array import array
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

from tokenizers import AddedToken, Tokenizer, models
from transformers import PreTrainedTokenizerBase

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
    length = sum(map(len, parts))
    piece = _Piece(backend, parts, 0, PIECE)
    done = 0
    while piece.end < length:
        if found := _seam(backend, parts, piece):
            start, seam = found
            yield piece.ids[piece.index_at(done) : piece.index_at(seam)]
            piece = _Piece(backend, parts, start, start + PIECE)
            done = seam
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


# No text has it, and no filter of a template changes digits. With its single 9, it cannot overlap itself.
MARK = "9" + "".join(secrets.choice("012345678") for _ in range(30))
BATCH = 64  # short texts that are tokenized together
HELD_TOKENS, HELD_CHARACTERS = 8, 256  # of `PendingTokens`


class TextGuard:
    """`hide` marks the special-token strings in text that goes into a template; `encode` reads those as plain text.

    Threads may share one. It does not know of tokens that are added to the tokenizer later.
    """

    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        self.tokenizer = tokenizer
        self.is_fast = hasattr(tokenizer, "backend_tokenizer")
        self.added: dict[int, AddedToken] = dict(sorted(getattr(tokenizer, "added_tokens_decoder", {}).items()))
        special = {*tokenizer.all_special_tokens, *(token.content for token in self.added.values() if token.special)}
        pattern = "|".join(map(re.escape, sorted(special, key=len, reverse=True))) or "(?!)"
        self.special = re.compile(pattern)
        self.starts = re.compile(f"(?={pattern})")
        self.unmarked = re.compile(f"(?<!{MARK})({pattern})")

    def hide(self, value: Any) -> Any:
        """Marks a string, or every string inside lists and dictionaries."""
        if isinstance(value, str):
            return self.starts.sub(MARK, value) if self.special.search(value) else value
        if isinstance(value, Mapping):
            return {self.hide(key): self.hide(item) for key, item in value.items()}
        return [self.hide(item) for item in value] if isinstance(value, list | tuple) else value

    def encode(self, rendered: str) -> list[int]:
        """The ids of a template's output, in which only the unmarked special tokens are special."""
        return list(itertools.chain.from_iterable(self.pieces(before=rendered)))

    def plain(self, text: str) -> list[int]:
        """The ids of a user's text."""
        return list(itertools.chain.from_iterable(self.pieces(text)))

    def each(self, texts: Iterable[str]) -> Iterator[Iterable[list[int]]]:
        """The `pieces` of each of many texts. Short ones are tokenized together, on all cores."""
        for is_short, run in itertools.groupby(texts, lambda text: self.is_fast and len(text) <= PIECE):
            if not is_short:
                yield from map(self.pieces, run)
            while batch := list(itertools.islice(run, BATCH)):
                yield from ([found.ids] for found in self._as_text.encode_batch_fast(batch, add_special_tokens=False))

    def pieces(self, text: str = "", before: str = "") -> Iterator[list[int]]:
        """The ids of a template's output and then a user's text, in pieces. Neither text is copied whole."""
        if not self.is_fast:
            yield self._encode_in_python(before + self.hide(text))
        elif not before:
            yield from in_pieces(self._as_text, [text])
        elif MARK not in before and not self.special.search(text):
            yield from in_pieces(self._ordinary, [before, text])
        else:
            backend, names, meanings = self._with_aliases
            renamed = self.unmarked.sub(lambda match: names.get(match[0], match[0]), before).replace(MARK, "")
            for ids in in_pieces(backend, [renamed, text]):
                yield [meanings.get(token, token) for token in ids]

    @cached_property
    def start_tokens(self) -> list[int]:
        """What the tokenizer puts before a text. What it puts after would end the document before the answer."""
        if self.is_fast:
            backend = self._copy(reads_special_tokens=True)
            backend.post_processor = self.tokenizer.backend_tokenizer.post_processor
            bare, wrapped = (backend.encode("a", add_special_tokens=wrap).ids for wrap in (False, True))
        else:
            bare, wrapped = (self.tokenizer.encode("a", add_special_tokens=wrap) for wrap in (False, True))
        return next((wrapped[:i] for i in range(len(wrapped)) if wrapped[i : i + len(bare)] == bare), [])

    def _copy(self, reads_special_tokens: bool) -> Tokenizer:
        """A backend with settings of its own. It shares the vocabulary, so it is made in a moment."""
        shared = self.tokenizer.backend_tokenizer
        backend = Tokenizer(shared.model)
        backend.normalizer = shared.normalizer
        backend.pre_tokenizer = shared.pre_tokenizer
        backend.add_tokens(list(self.added.values()))
        backend.encode_special_tokens = not reads_special_tokens
        return backend

    @cached_property
    def _ordinary(self) -> Tokenizer:
        return self._copy(reads_special_tokens=True)

    @cached_property
    def _as_text(self) -> Tokenizer:
        return self._copy(reads_special_tokens=False)

    @cached_property
    def _with_aliases(self) -> tuple[Tokenizer, dict[str, str], dict[Any, int]]:
        """A backend that knows special tokens only by secret names; those names; and the id that each stands for."""
        backend = self._copy(reads_special_tokens=False)
        secret = secrets.token_hex(16)
        aliases = {
            number: AddedToken(f"<{secret}{number}>", lstrip=token.lstrip, rstrip=token.rstrip, normalized=False)
            for number, token in self.added.items()
            if token.special
        }
        backend.add_tokens(list(aliases.values()))
        names = {self.added[number].content: alias.content for number, alias in aliases.items()}
        return backend, names, {backend.token_to_id(alias.content): number for number, alias in aliases.items()}

    def _encode_in_python(self, rendered: str) -> list[int]:
        """Such a tokenizer keeps no settings. It splits at special tokens first, so we may as well."""
        parts = enumerate(self.unmarked.split(rendered)) if MARK in rendered else [(1, rendered)]
        return [
            token
            for index, part in parts
            for token in self.tokenizer.encode(
                part.replace(MARK, ""), add_special_tokens=False, split_special_tokens=index % 2 == 0, verbose=False
            )
        ]


def plain_ids(tokenizer: PreTrainedTokenizerBase, text: str) -> list[int]:
    """The ids of a user's text alone. For many texts, keep a `TextGuard`."""
    return TextGuard(tokenizer).plain(text)


def packed(pieces: Iterable[list[int]]) -> "array[int]":
    """Ids at four bytes each, where a list takes forty."""
    ids = array("i")
    for piece in pieces:
        ids.extend(piece)
    return ids


class PendingTokens(NamedTuple):
    """The end of a text that is tokenized in instalments, which must give the tokens of the whole.

    A tokenizer may join what follows a text to its last characters, as in ".\\n\\n", or put a space before a new text.

    Attributes:
        ids: its last tokens, which have not been read, since more text may change them.
        text: its last characters, as the user wrote them.
    """

    ids: list[int]
    text: str

    @classmethod
    def cut(cls, ids: list[int], text: str) -> tuple[list[int], "PendingTokens"]:
        """Those of a text's `ids` that can be read now, of which there is at least one, and its end."""
        settled = max(1, len(ids) - HELD_TOKENS)
        return ids[:settled], cls(ids[settled:], text[-HELD_CHARACTERS:])

    def followed_by(self, more: str, guard: TextGuard) -> list[int]:
        """All the tokens that have not been read, if the rendered text `more` comes next."""
        shown = guard.hide(self.text)
        alone = guard.encode(shown)
        joined = guard.encode(shown + more)
        unchanged = shared_start(alone, joined)
        kept = len(self.ids) - (len(alone) - unchanged)
        if kept < 0 or self.ids[kept:] != alone[unchanged:]:  # the change reaches further back than is known
            return self.ids + guard.encode(more)
        return self.ids[:kept] + joined[unchanged:]


def shared_start(first: Sequence[object], second: Sequence[object]) -> int:
    """How many tokens, or characters, both begin with."""
    pairs = enumerate(zip(first, second, strict=False))
    return next((place for place, (a, b) in pairs if a != b), min(len(first), len(second)))
