"""A logits processor under which a model can call only the tools that it was shown."""

import functools
import itertools
from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from transformers import LogitsProcessor, PreTrainedTokenizerBase

from read_twice.chat.encoding import plain_ids
from read_twice.support.checks import require, require_integer

BLANK = " \n\t`"


class _Place(NamedTuple):
    """Where text has got to in `[f(a=1), g()]`."""

    name: str = ""  # the part of one written so far
    depth: int = 0  # of brackets in a call's arguments
    quote: str = ""  # that opened the string being written
    is_escaped: bool = False
    is_closed: bool = False  # the list of calls has ended


def _advance(place: _Place, text: str, starts: Collection[str]) -> _Place | None:
    """The place after `text`, or None if it is not allowed. `starts` holds every start of each "name("."""
    name, depth, quote, is_escaped, is_closed = place
    for letter in text:
        if quote:
            quote = "" if letter == quote and not is_escaped else quote
            is_escaped = letter == "\\" and not is_escaped
        elif depth:
            quote = letter if letter in "'\"" else ""
            depth += (letter in "([{") - (letter in ")]}")
        elif not name and letter in (BLANK if is_closed else BLANK + "[],"):
            is_closed = is_closed or letter == "]"
        elif is_closed or name + letter not in starts:
            return None
        else:
            name, depth = ("", 1) if letter == "(" else (name + letter, 0)
    return _Place(name, depth, quote, is_escaped, is_closed)


class _Vocabulary:
    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        before = plain_ids(tokenizer, "a")  # some decoders drop a text's leading space
        pairs = [[*before, token] for token in range(len(tokenizer))]
        texts = tokenizer.batch_decode([before, *pairs], skip_special_tokens=True, clean_up_tokenization_spaces=False)
        self.texts = [text[len(texts[0]) :] for text in texts[1:]]
        self.silent = [token for token, text in enumerate(self.texts) if not text]  # such as the end of a turn
        self.closing = [token for token, text in enumerate(self.texts) if set(text) & set(")]}")]
        self.by_first_letter = defaultdict(list)
        for token, text in enumerate(self.texts):
            self.by_first_letter[text[:1]].append(token)


@functools.lru_cache(maxsize=2)
def vocabulary_of(tokenizer: PreTrainedTokenizerBase, size: int) -> _Vocabulary:
    return _Vocabulary(tokenizer)


class ToolNameLogitsProcessor(LogitsProcessor):
    """Lets a model write only a list of Python-style calls, `[f(a=1), g()]`, whose names are in its pool.

    Arguments are free, and so is making no call.

    Args:
        tokenizer: the model's tokenizer.
        pools: for each prompt of the batch, the names that it may call.
        prompt_length: the width of the `input_ids` given to `generate`.
    """

    def __init__(
        self, tokenizer: PreTrainedTokenizerBase, pools: Sequence[Collection[str]], prompt_length: int
    ) -> None:
        require_integer("prompt_length", prompt_length, minimum=0)
        require(
            pools and not any(isinstance(pool, str) for pool in pools),
            "`pools` must hold one list of names for each prompt, such as [['search', 'add']].",
        )
        self.vocabulary, self.prompt_length = vocabulary_of(tokenizer, len(tokenizer)), prompt_length
        self.starts = [{start for name in pool for start in itertools.accumulate(f"{name}(")} for pool in pools]

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        """Rules out every next token that would lead to a name outside the row's pool.

        Args:
            input_ids: [rows, length], the prompts and what was written since. A prompt's beams or samples are adjacent.
            scores: [rows, vocabulary], of the next token.

        Returns:
            A copy of `scores`, with -inf for the tokens that are ruled out.
        """
        copies, rest = divmod(len(input_ids), len(self.starts))  # beams or samples of each prompt
        require(not rest, f"There are {len(self.starts)} pools for {len(input_ids)} rows; give one for each prompt.")
        allowed, vocabulary = torch.zeros(scores.shape, dtype=torch.bool), self.vocabulary
        for row, written in enumerate(input_ids[:, self.prompt_length :].tolist()):
            starts, texts = self.starts[row // copies], vocabulary.texts
            place = _advance(_Place(), "".join(texts[token] for token in written if token < len(texts)), starts)
            if place is None:  # padding after the end, or a beam that was ruled out
                allowed[row] = True
                continue
            if place.depth:  # only a token that closes a bracket can reach a name
                allowed[row, : len(texts)], tried = True, vocabulary.closing
            else:
                allowed[row, vocabulary.silent] = not place.name
                letters = [
                    letter for letter in vocabulary.by_first_letter if letter and _advance(place, letter, starts)
                ]
                tried = [token for letter in letters for token in vocabulary.by_first_letter[letter]]
            verdicts = [_advance(place, texts[token], starts) is not None for token in tried]
            allowed[row, tried] = torch.tensor(verdicts, dtype=torch.bool)
        return scores.masked_fill(~allowed.to(scores.device), -torch.inf)
