"""Tokenizes a text in instalments, and gives the tokens that the whole text would have had.

A tokenizer may join what follows a text to its last characters, as in ".\\n\\n", or put a space before a new text.
"""

from typing import NamedTuple

from read_twice.chat.encoding import TextGuard

HELD_TOKENS = 8
CONTEXT = 256  # characters


class PendingTokens(NamedTuple):
    """The end of a text.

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
        return ids[:settled], cls(ids[settled:], text[-CONTEXT:])

    def followed_by(self, more: str, guard: TextGuard) -> list[int]:
        """All the tokens that have not been read, if the rendered text `more` comes next."""
        shown = guard.hide(self.text)
        alone, joined = guard.encode(shown), guard.encode(shown + more)
        unchanged = shared_start(alone, joined)
        kept = len(self.ids) - (len(alone) - unchanged)
        if kept < 0 or self.ids[kept:] != alone[unchanged:]:  # the change reaches further back than is known
            return self.ids + guard.encode(more)
        return self.ids[:kept] + joined[unchanged:]


def shared_start(first: list[int], second: list[int]) -> int:
    """How many tokens both begin with."""
    pairs = enumerate(zip(first, second, strict=False))
    return next((place for place, (a, b) in pairs if a != b), min(len(first), len(second)))
