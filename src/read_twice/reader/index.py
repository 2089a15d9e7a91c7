"""The memory that selects: it keeps tokens and the scorers' keys, and makes each question a short prompt."""

import json
import unicodedata
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from read_twice.chat.frame import Exchange, Framer
from read_twice.configuration.base import slots_of
from read_twice.configuration.selection import MIN_SLOTS
from read_twice.data.documents import Document
from read_twice.prompting.prompt import LAYOUTS, prompt_text
from read_twice.reader.answers import position_limit
from read_twice.reader.file import INDEX_FORMAT, VERSIONS
from read_twice.reader.memory import Passage, Prompt, Request, cited
from read_twice.selection.budget import Budget
from read_twice.selection.corpus import Corpus, SplitText
from read_twice.selection.embedder import Embedder, EmbedderSource, load_embedder, with_embedder
from read_twice.selection.guess import refers_back
from read_twice.selection.scorers import BM25
from read_twice.selection.select import Frame, Selector, select
from read_twice.selection.text import Unit, split_sentences, stripped, without_repeats
from read_twice.selection.vocabulary import prompt_format, vocabulary_from
from read_twice.support.checks import require, require_integer

MAX_TOKENS = 2**22  # in all documents. A converted model's keys then take up to 4 GB.
HEADS = "heads"  # the name of a converted model's own scorer
EMBEDDER_NEEDS_SLOTS = "An embedder picks passages to fill the slots; give `slots`, or --slots, too."


def selector_for(
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    slots: int | None,
    embedder: EmbedderSource | None,
    finds_turns: bool = False,
    uses_heads: bool = True,
) -> Selector | None:
    """How to select for any causal model, or None if neither it nor the caller has slots.

    BM25 always scores, a converted model's heads join it, and so does an embedder. `finds_turns` is for whole prompts.
    """
    own_slots = slots_of(model.config)
    if slots is None and own_slots is None:
        require(embedder is None, EMBEDDER_NEEDS_SLOTS)
        return None
    if slots is not None:
        require_integer("slots", slots, MIN_SLOTS)
        most = own_slots or position_limit(model) or slots
        cure = ", or convert its teacher with more" if own_slots else ""
        require(slots <= most, f"This model holds {most:,} tokens, not {slots:,}. Lower the slots to that{cure}.")
    if own_slots is None:
        selector = Selector(0, vocabulary_from(tokenizer), prompt_format(tokenizer, finds_turns), BM25())
    else:
        selector = model.get_decoder().selector()
    scorer = selector.scorer if uses_heads else BM25()
    if embedder is not None:
        scorer = with_embedder(scorer, Embedder(load_embedder(embedder, model.device), tokenizer))
    return selector._replace(slots=slots or selector.slots, scorer=scorer)


def composed(text: str) -> str:
    """A word must match whether its accents were saved as characters of their own or not."""
    return unicodedata.normalize("NFC", text)


class IndexMemory:
    """`names` and `pages` belong to the corpus's texts."""

    def __init__(self, framer: Framer, selector: Selector) -> None:
        self.framer, self.selector, self.corpus = framer, selector, Corpus(selector.vocabulary)
        self.slots: int | None = selector.slots
        self.holds_model_output = any(encoder.name == HEADS for encoder in selector.scorer.encoders)
        self.names: list[str] = []
        self.pages: list[Sequence[int]] = []

    @property
    def tokens(self) -> int:
        return len(self.corpus.tokens) - len(self.corpus.texts)

    @property
    def nbytes(self) -> int:
        keys = sum(block.nbytes for blocks in self.corpus.stored.values() for block in blocks)
        return keys + 4 * (self.tokens + len(Unit._fields) * len(self.corpus.units))

    def add(self, documents: Sequence[Document]) -> None:
        """Counts all the tokens first, since encoding takes far longer."""
        names = [document.name or str(number) for number, document in enumerate(documents, len(self.names) + 1)]
        texts = [
            self._split(ids, name) for ids, name in zip(self.tokenized(documents, self.tokens), names, strict=True)
        ]
        self.corpus.add(texts, self.selector.scorer.encoders)
        self.names += names
        self.pages += [document.pages for document in documents]

    def tokenized(self, documents: Sequence[Document], count: int = 0) -> list[list[int]]:
        """`count` tokens have been read before."""
        all_ids: list[list[int]] = []
        texts = (composed(document.text.rstrip()) for document in documents)
        for document, pieces in zip(documents, self.framer.guard.each(texts), strict=True):
            all_ids.append([])
            for piece in pieces:
                count += len(piece)
                require(
                    count <= MAX_TOKENS,
                    f"With {document.name or 'this text'}, there are more than the {MAX_TOKENS:,} tokens that can be "
                    "indexed, at up to 1 kB of memory each. Read fewer or shorter documents.",
                )
                all_ids[-1] += piece
        return all_ids

    def _split(self, ids: list[int], name: str) -> SplitText:
        tokens = self.selector.vocabulary.describe(ids)
        found = split_sentences(tokens, stripped(tokens, range(len(ids))), Budget(self.selector.slots).longest_unit)
        units = without_repeats(tokens, found)
        require(units, f"The document {name} holds nothing that this model's tokenizer can read. Leave it out.")
        return SplitText(ids, tokens, units)

    def prompt(self, request: Request) -> Prompt:
        budget = Budget(self.selector.slots, request.copies)
        if budget.fits(self.tokens) and budget.fits(len((whole := self._with_everything(request)).ids)):
            return whole
        scorer = request.scorer or self.selector.scorer
        (selection,) = select([self._frame(request, budget)], self.corpus, scorer, budget, request.floor)
        return Prompt(selection.ids, [self._cite(passage) for passage in selection.passages], reused=self.tokens)

    def _framer_for(self, request: Request) -> Framer:
        return self.framer.with_system(request.system) if request.system else self.framer

    def _with_everything(self, request: Request) -> Prompt:
        """The prompt that the model would get without slots."""
        corpus = self.corpus
        spans = (range(start, start + len(text.ids)) for start, text in zip(corpus.starts, corpus.texts, strict=True))
        sources = [self._cite(stripped(corpus.tokens, span)) for span in spans]
        whole = "\n\n".join(source.text for source in sources)
        message = prompt_text(whole, request.question, request.cue, request.repeats, request.layout)
        return Prompt(self._framer_for(request).whole(message, request.history).tolist(), sources)

    def _frame(self, request: Request, budget: Budget) -> Frame:
        """With the latest exchanges that fit."""
        framer, separator = self._framer_for(request), self.selector.prompt_format.separator
        asked = framer.guard.plain(request.question)

        def around(history: Sequence[Exchange]) -> tuple[list[int], list[int]]:
            before, after = framer.around(history, request.wording, is_first=False)
            first_asking = asked + separator if request.layout != LAYOUTS[0] else []
            return framer.start(before) + first_asking, framer.guard.encode(after)

        before, after = around(())
        longest = min(len(before) + budget.history, budget.frame - len(after))
        for count in range(1, len(request.history) + 1):
            longer = around(request.history[-count:])
            if len(longer[0]) > longest:
                break
            before, after = longer
        query = framer.guard.plain(composed(request.wording))
        if request.history and refers_back(self.selector.vocabulary.describe(query)):
            query = framer.guard.plain(composed(request.history[-1].question))[: budget.question] + query
        return Frame(before, after, separator, [query], request.repeats, asked + separator)

    def _cite(self, passage: range) -> Passage:
        index, ids = self.corpus.text_at(passage.start), self.corpus.ids_of(passage)
        text = self.framer.tokenizer.decode(ids, clean_up_tokenization_spaces=False).strip()
        return cited(text, self.names[index], self.pages[index], self.corpus.line_at(passage.start))

    def contents(self) -> tuple[dict[str, Tensor], dict[str, Any]]:
        texts, encoders = self.corpus.texts, self.selector.scorer.encoders
        numbers: dict[str, list[Any]] = {
            "ids": [token for text in texts for token in text.ids],
            "units": [unit for text in texts for unit in text.units],
            "sizes": [(len(text.ids), len(text.units)) for text in texts],
        }
        tensors = {name: torch.tensor(values, dtype=torch.int32) for name, values in numbers.items()}
        for encoder in encoders:
            tensors |= {f"keys.{encoder.name}.{n}": block for n, block in enumerate(self.corpus.keys(encoder))}
        scorers = {encoder.name: encoder.identity() for encoder in encoders}
        fields = {"names": self.names, "pages": self.pages, "slots": self.slots, "scorers": scorers}
        metadata = {"format": INDEX_FORMAT, "version": str(VERSIONS[INDEX_FORMAT])}
        return tensors, metadata | {name: json.dumps(value) for name, value in fields.items()}
