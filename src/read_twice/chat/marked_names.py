"""The constraint on tools' names, for calls that a chat template has a model write in JSON or as XML-like elements."""

import itertools
from collections.abc import Collection, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from transformers import LogitsProcessor, PreTrainedTokenizerBase

from read_twice.chat.tool_names import vocabulary_of

ELEMENT, ELEMENT_END = "<function=", "</function>"
NAME_KEYS = ('"name":', "'name':")
QUOTES = "\"'"


class _Place(NamedTuple):
    """Where text has got to. A name is that of a `<function=` element, or the `name` of an outermost object."""

    recent: str = ""  # the last characters, without blanks
    depth: int = 0  # of braces
    quote: str = ""  # that opened the string being written
    is_escaped: bool = False
    is_in_element: bool = False
    name_end: str = ""  # the character that will end the name being written
    name: str = ""


def _advance(place: _Place, text: str, names: Collection[str], starts: Collection[str]) -> _Place | None:
    """The place after `text`, or None if it is not allowed. `starts` holds every start of each name."""
    recent, depth, quote, is_escaped, is_in_element, name_end, name = place
    for letter in text:
        follows_key = depth == 1 and recent.endswith(NAME_KEYS)
        recent = (recent + letter.strip())[-len(ELEMENT_END) :]
        if name_end:
            if letter == name_end and name in names:
                is_in_element, name_end, name = letter == ">", "", ""
            elif (name := name + letter) not in starts:
                return None
        elif is_in_element:
            is_in_element = recent != ELEMENT_END
        elif quote:
            quote = "" if letter == quote and not is_escaped else quote
            is_escaped = letter == "\\" and not is_escaped
        elif recent.endswith(ELEMENT):
            name_end = ">"
        elif depth and letter in QUOTES:
            name_end, quote = (letter, "") if follows_key else ("", letter)
        else:
            depth = max(0, depth + (letter == "{") - (letter == "}"))
    return _Place(recent, depth, quote, is_escaped, is_in_element, name_end, name)


class MarkedNameLogitsProcessor(LogitsProcessor):
    """Lets a greedy model name only tools of its row's pool. All other text is free."""

    def __init__(
        self, tokenizer: PreTrainedTokenizerBase, pools: Sequence[Collection[str]], prompt_length: int
    ) -> None:
        self.vocabulary, self.prompt_length = vocabulary_of(tokenizer, len(tokenizer)), prompt_length
        self.pools = [(pool, {start for name in pool for start in itertools.accumulate(name)}) for pool in pools]
        # Only a token that goes on after one of these marks can both open a name and write part of it.
        self.opening = [token for token, text in enumerate(self.vocabulary.texts) if set(text[:-1]) & {"=", *QUOTES}]

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        allowed, texts = torch.ones(scores.shape, dtype=torch.bool), self.vocabulary.texts
        for row, (written, pool) in enumerate(
            zip(input_ids[:, self.prompt_length :].tolist(), self.pools, strict=True)
        ):
            place = _advance(_Place(), "".join(texts[token] for token in written if token < len(texts)), *pool)
            if place is None:  # padding after the end
                continue
            tried = self.opening
            if place.name_end:
                by_letter = self.vocabulary.by_first_letter
                letters = [letter for letter in by_letter if letter and _advance(place, letter, *pool)]
                allowed[row], tried = False, [token for letter in letters for token in by_letter[letter]]
            verdicts = [_advance(place, texts[token], *pool) is not None for token in tried]
            allowed[row, tried] = torch.tensor(verdicts, dtype=torch.bool)
        return scores.masked_fill(~allowed.to(scores.device), -torch.inf)
