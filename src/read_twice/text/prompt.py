"""`jrt_prompt`: a repeated-context prompt for any causal language model."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from transformers import BatchEncoding, PreTrainedTokenizerBase

from read_twice.support.checks import require, require_integer, require_repeats
from read_twice.text.frame import Framer

LAYOUTS = ("context_first", "question_first")
MAX_CHARACTERS = 200_000_000  # of one prompt, repeats included

Texts = str | Sequence[str]


def prompt_text(context: str, question: str, cue: str | None, repeats: int, layout: str) -> str:
    """Joins the parts by concatenation alone, so that nothing in them is ever read as a template.

    context_first is the paper's main text: context, question, context, question.
    question_first is its appendix: question, context, context, cue. Without a cue, the question comes again.
    """
    require(
        repeats * (len(context) + len(question)) <= MAX_CHARACTERS,
        f"A prompt may have at most {MAX_CHARACTERS:,} characters; lower `repeats`, or give less text.",
    )
    if layout == "context_first":
        body = "\n\n".join(_join("\n\n", context, question) for _ in range(repeats))
        return _join("\n", body, cue or "")
    body = _join(" ", question, _join("\n", *[context] * repeats))
    return _join("\n\n", body, question) if cue is None else _join(" ", body, cue)


def _join(separator: str, *parts: str) -> str:
    return separator.join(part for part in parts if part)


def left_padded(tokenizer: PreTrainedTokenizerBase, rows: Sequence[Sequence[int]]) -> BatchEncoding:
    width = max(map(len, rows))
    pad = next((token for token in (tokenizer.pad_token_id, tokenizer.eos_token_id) if token is not None), 0)
    ids = np.full((len(rows), width), pad, np.int64)
    mask = np.zeros((len(rows), width), np.int64)
    for index, row in enumerate(rows):
        ids[index, width - len(row) :] = row
        mask[index, width - len(row) :] = 1
    return BatchEncoding({"input_ids": torch.as_tensor(ids), "attention_mask": torch.as_tensor(mask)})


def rows_of(batch: BatchEncoding) -> list[list[int]]:
    """Undoes `left_padded`."""
    return [ids[mask != 0].tolist() for ids, mask in zip(batch["input_ids"], batch["attention_mask"], strict=True)]


def jrt_prompt(
    tokenizer: PreTrainedTokenizerBase,
    context: Texts,
    question: Texts,
    repeats: int = 2,
    *,
    layout: str = "context_first",
    cue: Texts | None = None,
    chat: bool | None = None,
    system: str | None = None,
    max_length: int | None = None,
) -> BatchEncoding:
    """Builds left-padded `input_ids` and `attention_mask` for `generate`.

    Args:
        tokenizer: the model's tokenizer. It is not changed.
        context: a document, or a list of them.
        question: a question, or a list. A single context, question or cue is shared by the whole batch.
        repeats: how many times the context appears; 1 with the default layout is an ordinary prompt.
        layout: "context_first" (context, question, context, question) or "question_first" (question, context,
            context, cue).
        cue: the start of the answer, for a base model to complete, such as "The bridge was opened in".
        chat: whether to use the chat template; by default, whenever the tokenizer has one.
        system: a system message for the chat template.
        max_length: the most tokens in a row. The end of the context is cut, alike in every copy, and nothing else.

    Returns:
        `input_ids` and `attention_mask`, each [batch, length], on the CPU.
    """
    require_repeats("repeats", repeats)
    require(layout in LAYOUTS, f"`layout` must be one of {', '.join(LAYOUTS)}, not {layout!r}.")
    if max_length is not None:
        require_integer("max_length", max_length)
    has_template = bool(getattr(tokenizer, "chat_template", None))
    chat = has_template if chat is None else chat
    require(has_template or not chat, "`chat=True` needs a tokenizer with a chat template; pass `chat=False`.")
    framer = Framer(tokenizer, system, chat=chat)

    def build(document: str, asked: str, start: str | None) -> Sequence[int]:
        def with_context(size: int) -> Sequence[int]:
            return framer.whole(prompt_text(document[:size].rstrip(), asked, start, repeats, layout))

        size = len(document) if max_length is None else longest_context(with_context, len(document), max_length)
        return with_context(size)

    return left_padded(tokenizer, [build(*texts) for texts in _batch(context=context, question=question, cue=cue)])


def _batch(**given: Texts | None) -> list[tuple[Any, ...]]:
    """One (context, question, cue) a row, each stripped: a prompt that ends in white space wrecks the answer."""
    lists = {}
    for name, value in given.items():
        if not isinstance(value, str) and (value is not None or name != "cue"):
            items = list(value) if hasattr(value, "__iter__") else [value]  # type: ignore[arg-type]
            if not all(isinstance(item, str) for item in items):
                raise TypeError(f"`{name}` must be a string or a list of strings.")
            lists[name] = items
    sizes = {len(items) for items in lists.values()} or {1}
    described = ", ".join(f"`{name}` has {len(items)}" for name, items in lists.items())
    require(len(sizes) == 1 and 0 not in sizes, f"Lists must be of one length and not empty, but {described}.")
    (size,) = sizes
    columns: list[list[Any]] = [lists.get(name, [value] * size) for name, value in given.items()]
    rows = [tuple(text and text.strip() for text in row) for row in zip(*columns, strict=True)]
    for index, (_, question, cue) in enumerate(rows):
        require(question or cue, f"The `question` of row {index} is empty; give a question or a cue.")
    return rows


def longest_context(with_context: Callable[[int], Sequence[int]], size: int, budget: int) -> int:
    """The most characters of context, up to `size`, whose prompt fits. The work grows with the budget alone."""
    least = len(with_context(0))
    require(
        least <= budget,
        f"The question and the template need {least} tokens, but `max_length` is {budget}. Raise it, or lower "
        "`repeats`.",
    )
    low = 0
    high = None
    while low < size and (high is None or high - low > 1):
        attempt = min(size, max(budget, 2 * low)) if high is None else (low + high) // 2
        if len(with_context(attempt)) <= budget:
            low = attempt
        else:
            high = attempt
    return low
