"""Checks and tokenizes every record before training starts."""

import itertools
import re
from array import array
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from torch import Tensor
from torch.utils.data import Dataset
from transformers import PreTrainedTokenizerBase, PreTrainedTokenizerFast

from read_twice.support.checks import require
from read_twice.text.decoding import require_encodable
from read_twice.text.encoding import PIECE, TextGuard
from read_twice.text.records import Sources
from read_twice.training.examples import Example

END_OF_TEXT = "<|endoftext|>"
MAX_TOKENS = 2**32  # held in memory, four bytes each
WORD_END = re.compile(r"(?<=\S)[ \n]")  # a byte-level BPE starts a new word here, whatever surrounds it

Records = Iterable[tuple[str, dict[str, Any]]]


class TokenizedSet(Dataset[dict[str, Tensor]]):
    """Examples in one flat array. One with an unsupervised start carries its labels."""

    def __init__(self) -> None:
        self.tokens = array("i")
        self.ends = array("q", [0])
        self.starts = array("q")

    def add(self, ids: list[int], supervised_from: int = 0) -> None:
        require(
            len(self.tokens) + len(ids) <= MAX_TOKENS,
            f"The data has more than {MAX_TOKENS:,} tokens; stream it to Trainer with one of our collators instead.",
        )
        self.tokens.extend(ids)
        self.ends.append(len(self.tokens))
        self.starts.append(supervised_from)

    def __len__(self) -> int:
        return len(self.starts)

    def __getitem__(self, index: int) -> dict[str, Tensor]:
        start = self.starts[index]
        ids = torch.tensor(self.tokens[self.ends[index] : self.ends[index + 1]].tolist())
        return {"input_ids": ids} | ({"labels": Example.supervised_from(ids, start).labels} if start else {})


def texts(records: Records, column: str, cure: str = "Rename that column.") -> Iterator[str]:
    for place, record in records:
        require(column in record, f"{place}: no `{column}` among {', '.join(record)}. {cure}")
        text = record[column]
        require(isinstance(text, str), f"{place}: `{column}` must be text, not {text!r:.40}.")
        require_encodable(text, place)
        if text and not text.isspace():
            yield text


def documents_in(sources: Sources, column: str) -> Iterator[str]:
    """The texts of the column that a user named with --text-column."""
    return texts(sources.records([column]), column, "Name it with --text-column.")


def _cut_between_words(documents: Iterable[str]) -> Iterator[str]:
    for text in documents:
        start = 0
        while gap := WORD_END.search(text, start + PIECE):
            yield text[start : gap.start()]
            start = gap.start()
        yield text[start:]


def train_tokenizer(documents: Iterable[str], size: int) -> PreTrainedTokenizerFast:
    """A byte-level BPE of at most `size` tokens."""
    require(size > 256, f"A tokenizer needs more than the 256 bytes; ask for more than {size} tokens.")
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=size, special_tokens=[END_OF_TEXT], initial_alphabet=alphabet, show_progress=False
    )
    backend.train_from_iterator(_cut_between_words(documents), trainer)
    return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token=END_OF_TEXT)


def cut_into_blocks(
    documents: Iterable[str], tokenizer: PreTrainedTokenizerBase, size: int, flag: str
) -> Iterator[list[int]]:
    """The documents joined by end-of-text tokens and cut into blocks, as in the paper. A shorter rest is dropped."""
    end = [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]
    waiting = []
    is_empty = True
    for ids in (ids for pieces in TextGuard(tokenizer).each(documents) for ids in itertools.chain(pieces, [end])):
        waiting += ids
        whole = len(waiting) // size * size
        yield from (waiting[start : start + size] for start in range(0, whole, size))
        is_empty = is_empty and not whole
        del waiting[:whole]
    require(not is_empty, f"The text has {len(waiting)} tokens, less than one block of {size}. Lower {flag}.")


def blocks(
    documents: Iterable[str],
    tokenizer: PreTrainedTokenizerBase,
    size: int,
    supervised_from: int = 0,
    flag: str = "--block-size",
) -> TokenizedSet:
    """`cut_into_blocks`, held in memory."""
    result = TokenizedSet()
    for block in cut_into_blocks(documents, tokenizer, size, flag):
        result.add(block, supervised_from)
    return result
