"""A prompt in two pieces, so that a model can read the first once and continue it in many ways."""

from collections.abc import Sequence

import numpy as np
import torch
from transformers import BatchEncoding, PreTrainedTokenizerBase

from read_twice.chat.encoding import TextGuard
from read_twice.support.checks import require

PLACE = "read-twice-message"


class Pieces:
    """Tokenizes the start and the rest of one user message, in the chat template if `chat`."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, chat: bool) -> None:
        self.guard, self.head, self.tail = TextGuard(tokenizer), "", ""
        self.start_tokens = [] if chat else self.guard.start_tokens
        if chat:
            messages = [{"role": "user", "content": PLACE}]
            parts = tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True).split(PLACE)
            require(len(parts) == 2, "The chat template does not show a message exactly once; use another tokenizer.")
            self.head, self.tail = parts

    def opening(self, text: str) -> list[int]:
        return self.start_tokens + self.guard.encode(self.head + self.guard.hide(text))

    def sequel(self, text: str) -> list[int]:
        return self.guard.encode(self.guard.hide(text) + self.tail)

    def whole(self, text: str) -> list[int]:
        return self.start_tokens + self.guard.encode(self.head + self.guard.hide(text) + self.tail)


def left_padded(tokenizer: PreTrainedTokenizerBase, rows: Sequence[Sequence[int]]) -> BatchEncoding:
    width = max(map(len, rows))
    pad = next((token for token in (tokenizer.pad_token_id, tokenizer.eos_token_id) if token is not None), 0)
    ids, mask = np.full((len(rows), width), pad, np.int64), np.zeros((len(rows), width), np.int64)
    for index, row in enumerate(rows):
        ids[index, width - len(row) :], mask[index, width - len(row) :] = row, 1
    return BatchEncoding({"input_ids": torch.as_tensor(ids), "attention_mask": torch.as_tensor(mask)})
