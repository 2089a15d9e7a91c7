"""Gives each question a fresh `jrt_prompt` with all the documents, which works with any causal model."""

import bisect
from collections.abc import Iterator, Sequence
from typing import Any

from torch import Tensor
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from read_twice.chat.encoding import TextGuard
from read_twice.configuration.base import RecurrentConfig
from read_twice.data.documents import Document
from read_twice.prompting.prompt import jrt_prompt
from read_twice.reader.answers import continuations_and_output, require_room
from read_twice.reader.intake import require_room_for
from read_twice.reader.reader import BATCH_TOKENS, Answer
from read_twice.reader.skimmed import cited
from read_twice.reader.state_store import warn_if_outrun
from read_twice.reader.stores import Passage

GAP = "\n\n"  # between documents
CUT = "cut the document with --max-length"


class Rereader:
    """`prompt_options` are `jrt_prompt`'s, and name `repeats` and `max_length`."""

    def __init__(
        self,
        model: PreTrainedModel,
        tokenizer: PreTrainedTokenizerBase,
        documents: Sequence[Document],
        prompt_options: dict[str, Any],
        max_new_tokens: int,
    ) -> None:
        self.model, self.tokenizer, self.documents = model, tokenizer, documents
        self.prompt_options, self.max_new_tokens = prompt_options, max_new_tokens
        self.text = GAP.join(document.text.strip() for document in documents)
        if not prompt_options["max_length"]:
            require_room_for(model, TextGuard(tokenizer), [self.text], f"Give less, or {CUT}.")

    def __call__(self, questions: list[str], **options: Any) -> list[Answer]:
        longest = self.prompt_options["max_length"] or self.prompt_options["repeats"] * len(self.text)
        rows = max(1, BATCH_TOKENS // longest)
        batches = (questions[first : first + rows] for first in range(0, len(questions), rows))
        return [answer for batch in batches for answer in self._answer(batch, options)]

    def _answer(self, questions: list[str], options: dict[str, Any]) -> Iterator[Answer]:
        inputs = jrt_prompt(self.tokenizer, self.text, questions, **self.prompt_options)
        width = inputs["input_ids"].shape[1]
        require_room(self.model, width + self.max_new_tokens, f"Lower --repeats or --max-new-tokens, or {CUT}.")
        if isinstance(self.model.config, RecurrentConfig):
            warn_if_outrun(self.model.config, width // self.prompt_options["repeats"])
        texts, output = continuations_and_output(self.model, self.tokenizer, inputs, self.max_new_tokens, **options)
        for row, (text, ids, asked) in enumerate(zip(texts, inputs["input_ids"], questions, strict=True)):
            kept = self._kept_texts(ids, output["kept_passages"][row]) if "kept_passages" in output else []
            yield Answer(text, [source for passage in kept for source in self._cite(passage)], asked)

    def _kept_texts(self, ids: Tensor, spans: list[tuple[int, int]] | None) -> list[str]:
        if spans is not None:
            return [self.tokenizer.decode(ids[a:b], clean_up_tokenization_spaces=False).strip() for a, b in spans]
        # The prompt fitted whole, so it holds the text as far as `max_length` left it.
        prompt, text = self.tokenizer.decode(ids, clean_up_tokenization_spaces=False), self.text
        return [text[: bisect.bisect_left(range(len(text)), True, key=lambda end: text[: end + 1] not in prompt)]]

    def _cite(self, passage: str) -> Iterator[Passage]:
        """Its share of each document that it reaches into."""
        start = self.text.find(passage)
        if start < 0:  # decoding has changed it
            start = max(0, self.text.find(passage.partition("\n")[0]))
        for name, text, pages in self.documents:  # `start` counts from this document's first word
            indent, size = len(text) - len(text.lstrip()), len(text.strip())
            if share := passage[max(0, -start) : max(0, size - start)].strip():
                yield cited(share, name or "", pages, 1 + text.count("\n", 0, indent + max(0, start)))
            start -= size + len(GAP)
