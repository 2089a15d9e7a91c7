"""Turns tokens into text as they are generated, in time that is linear in their number."""

from collections.abc import Sequence

from transformers import PreTrainedTokenizerBase

REPLACEMENT = "\ufffd"  # what a part of a character decodes to
LONGEST_CHARACTER = 4  # tokens


class Detokenizer:
    """Decodes only the latest tokens, each time beside the one before, on which a leading space may depend.

    `after` are the last tokens of a text that these continue.
    """

    def __init__(
        self, tokenizer: PreTrainedTokenizerBase, skips_special_tokens: bool = False, after: Sequence[int] = ()
    ) -> None:
        self.tokenizer = tokenizer
        self.skips_special_tokens = skips_special_tokens
        self.text = ""
        self._context = list(after)
        self._waiting: list[int] = []

    def add(self, ids: Sequence[int], is_last: bool = False) -> None:
        self._waiting += ids
        before = self._decode(self._context)
        after = self._decode(self._context + self._waiting)
        is_inside_a_character = after.endswith(REPLACEMENT) and len(self._waiting) < 4 * LONGEST_CHARACTER
        if is_last or not is_inside_a_character:
            written = after[len(before) :]
            self.text += written
            self._context = self._waiting if written else self._context + self._waiting
            self._waiting = []

    def _decode(self, ids: list[int]) -> str:
        skips = self.skips_special_tokens
        return self.tokenizer.decode(ids, skip_special_tokens=skips, clean_up_tokenization_spaces=False)
