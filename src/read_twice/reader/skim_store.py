"""Keeps documents as their tokens and the skimming heads' keys, and makes each question a short prompt from them."""

import bisect
import hashlib
import itertools
import json
import unicodedata
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from transformers import BatchEncoding, PreTrainedModel
from transformers.utils.logging import tqdm

from read_twice.data.documents import Document
from read_twice.generation.selection.passages import (
    choose_passages,
    floor_for,
    prompt_room,
    relative,
    stripped,
    whole_if_it_fits,
)
from read_twice.generation.selection.question import refers_back
from read_twice.generation.selection.scores import WordIndex, attention_scores, best_matches, fused
from read_twice.generation.selection.sentences import (
    Sentence,
    in_chunks,
    longest_sentence,
    split_sentences,
    without_repeats,
)
from read_twice.generation.selection.tokens import Token, Vocabulary
from read_twice.modeling_jrt.skimmer import SHOWS_PROGRESS_FROM
from read_twice.prompting.pieces import left_padded
from read_twice.prompting.prompt import prompt_text
from read_twice.reader.frame import Exchange, Framer
from read_twice.reader.skimmed import Skimmed, cited, read_skimmed, write_skimmed
from read_twice.reader.stores import Passage, Prompt, Request
from read_twice.state.fingerprint import fingerprint
from read_twice.support.checks import require
from read_twice.support.tensor_files import FilePath

MAX_TOKENS = 2**22  # in all documents, whose keys then take up to 4 GB
SCORED_SENTENCES = 512  # at a time, so that keys are widened to float32 in small parts


def _composed(text: str) -> str:
    """A word must match whether its accents were saved as characters of their own or not."""
    return unicodedata.normalize("NFC", text.rstrip())


class Shelf:
    """The documents end to end, with a token between them that is in no sentence, so that no passage spans two."""

    def __init__(self, documents: Sequence[Skimmed], vocabulary: Vocabulary) -> None:
        self.starts = [0, *itertools.accumulate(len(document.ids) + 1 for document in documents)][:-1]
        self.ids = [token for document in documents for token in (*document.ids, -1)]
        self.tokens: list[Token] = vocabulary.describe(self.ids)
        self.sentences = [
            Sentence(start + sentence.start, start + sentence.end, sentence.runs_on)
            for start, document in zip(self.starts, documents, strict=True)
            for sentence in document.sentences
        ]
        self.words = WordIndex.of(self.tokens, self.sentences)
        self.line_breaks = torch.tensor([0, *(token.newlines for token in self.tokens)]).cumsum(0)  # before each token

    def locate(self, place: int) -> tuple[int, int]:
        """The index of a token's document, and its line there."""
        index = bisect.bisect_right(self.starts, place) - 1
        return index, 1 + int(self.line_breaks[place] - self.line_breaks[self.starts[index]])


class SkimStore:
    def __init__(self, model: PreTrainedModel, framer: Framer) -> None:
        self.backbone, self.framer, self.slots = model.get_decoder(), framer, model.config.slots
        self.skimmer = self.backbone.skimmer
        self.vocabulary, self.separator = self.skimmer.vocabulary(), self.skimmer.prompt_format.separator
        self.documents: list[Skimmed] = []
        self.signed_as: str | None = None  # the model's fingerprint when it skimmed

    @property
    def tokens(self) -> int:
        return sum(len(document.ids) for document in self.documents)

    @property
    def nbytes(self) -> int:
        return sum(document.nbytes for document in self.documents)

    @cached_property
    def shelf(self) -> Shelf:
        return Shelf(self.documents, self.vocabulary)

    def _require_same_model(self) -> None:
        current = fingerprint(self.backbone)
        require(
            not self.documents or current == self.signed_as,
            "The model's weights or adapters have changed since it skimmed these documents. Read them in a new Reader.",
        )
        self.signed_as = current

    def add(self, text: str, name: str | None) -> None:
        self.add_all([Document(name, text)])

    def add_all(self, documents: Sequence[Document]) -> None:
        """Counts all the tokens first, since skimming takes far longer. A failure adds nothing."""
        self._require_same_model()
        all_ids, skimmed = self._within_limit(documents), list(self.documents)
        total = sum(map(len, all_ids))
        hidden = {"disable": True} if len(documents) == 1 or total < SHOWS_PROGRESS_FROM else {}
        with tqdm(desc="Documents", total=total, unit=" tokens", leave=False, **hidden) as progress:
            for document, ids in zip(documents, all_ids, strict=True):
                skimmed.append(self._skim(ids, document.name or str(len(skimmed) + 1), document.pages))
                progress.update(len(ids))
        self.documents = skimmed
        self.__dict__.pop("shelf", None)

    def _within_limit(self, documents: Sequence[Document]) -> list[list[int]]:
        all_ids: list[list[int]] = []
        count = self.tokens
        for document in documents:
            all_ids.append([])
            for piece in self.framer.guard.pieces(_composed(document.text)):
                count += len(piece)
                require(
                    count <= MAX_TOKENS,
                    f"With {document.name or 'this text'}, there are more than the {MAX_TOKENS:,} tokens that can be "
                    "skimmed, at up to 1 kB of memory each. Read fewer or shorter documents.",
                )
                all_ids[-1] += piece
        return all_ids

    def _skim(self, ids: list[int], name: str, pages: tuple[int, ...]) -> Skimmed:
        tokens = self.vocabulary.describe(ids)
        found = split_sentences(tokens, stripped(tokens, range(len(ids))), longest_sentence(self.slots))
        sentences = without_repeats(tokens, found)
        require(sentences, f"The document {name} holds nothing that this model's tokenizer can read. Leave it out.")
        size, done = sum(sentence.size for sentence in sentences), 0
        keys = torch.empty(size, self.skimmer.key_mean.numel(), dtype=torch.float16, device="cpu")
        for part in self.skimmer.keys(self.backbone, ids, in_chunks(sentences)):
            keys[done : done + len(part)] = part
            done += len(part)
        return Skimmed(name, ids, sentences, keys, pages)

    def _file_fingerprint(self) -> str:
        """Keys also depend on the heads' means, and ids on the tokenizer."""
        means = self.skimmer.key_mean.float().flatten().tolist()
        words = sorted(self.framer.tokenizer.get_vocab().items())
        return hashlib.sha256(json.dumps([self.signed_as, means, words]).encode()).hexdigest()[:32]

    def save(self, path: FilePath, overwrite: bool) -> None:
        write_skimmed(path, self.documents, self._file_fingerprint(), self.framer.system, overwrite)

    def load(self, path: FilePath, texts: Sequence[str]) -> None:
        self._require_same_model()
        self.documents, system = read_skimmed(path, self._file_fingerprint())
        self.framer = Framer(self.framer.tokenizer, system)
        require(
            not texts or [self.framer.plain(_composed(text)) for text in texts] == [d.ids for d in self.documents],
            f"{path} is the state of another document than the one given. Give that one, or read this one again.",
        )

    def scores(self, question: list[int]) -> tuple[Tensor, Tensor]:
        """Of every sentence, [sentences]: by the heads, and by BM25."""
        queries, matches = self.skimmer.queries(self.backbone, question), []
        for document in self.documents:
            done = 0
            for start in range(0, len(document.sentences), SCORED_SENTENCES):
                sentences = document.sentences[start : start + SCORED_SENTENCES]
                size = sum(sentence.size for sentence in sentences)
                matches.append(best_matches(document.keys[done : done + size].float() @ queries.T, sentences))
                done += size
        return attention_scores(torch.cat(matches)), self.shelf.words.scores(self.vocabulary.describe(question))

    def prompt(self, request: Request) -> Prompt:
        self._require_same_model()
        return self._with_everything(request) or self.prompt_by(request, None)

    def _with_everything(self, request: Request) -> Prompt | None:
        """The teacher's own prompt, if that fits."""
        if self.tokens > self.slots:
            return None
        sources = [
            self._cite(stripped(self.shelf.tokens, range(start, start + len(document.ids))))
            for start, document in zip(self.shelf.starts, self.documents, strict=True)
        ]
        whole = "\n\n".join(source.text for source in sources)
        text = prompt_text(whole, request.question, request.cue, request.repeats, "context_first")
        ids = self.framer.start("".join(self.framer.around(request.history, text, is_first=False)))
        return Prompt(ids, sources) if len(ids) <= self.slots else None

    def prompt_by(self, request: Request, strengths: Tensor | None, floor: float | None = None) -> Prompt:
        """The prompt with the sentences of most strength. A study passes its own `strengths`, to compare."""
        shelf, gap = self.shelf, len(self.separator)
        before, asked, after = self._frame(request)
        fixed = len(before) + (request.repeats - 1) * (len(asked) + gap) + len(after)
        budget = max((prompt_room(self.slots) - fixed) // request.repeats, longest_sentence(self.slots) + gap)
        require(
            fixed + request.repeats * budget <= self.slots,
            f"The template and the question take {fixed:,} of {self.slots:,} slots, which leaves none for passages. "
            "Shorten the question, lower `repeats`, or convert its teacher with more --slots.",
        )
        passages = whole_if_it_fits(shelf.tokens, shelf.sentences, budget, gap)
        if passages is None:
            query = self._query(request)
            if strengths is None:
                strengths = relative(fused(*self.scores(query)))
            if floor is None:
                floor = floor_for(shelf.words, self.vocabulary.describe(query), strengths)
            passages = choose_passages(shelf.tokens, shelf.sentences, strengths, budget, gap, floor)
        kept = [token for span in passages for token in (*shelf.ids[span.start : span.stop], *self.separator)]
        earlier_copies = (kept + asked + self.separator) * (request.repeats - 1)
        return Prompt(before + earlier_copies + kept + after, [self._cite(span) for span in passages])

    def _frame(self, request: Request) -> tuple[list[int], list[int], list[int]]:
        """The ids before the passages, of the question alone, and after the passages."""

        def rendered(history: Sequence[Exchange]) -> tuple[list[int], list[int]]:
            before, after = self.framer.around(history, request.wording, is_first=False)
            return self.framer.start(before), self.framer.guard.encode(after)

        before, after = rendered(())
        longest = min(len(before) + self.slots // 4, prompt_room(self.slots) - self.slots // 6 - len(after))
        for count in range(1, len(request.history) + 1):  # the latest exchanges that fit
            longer = rendered(request.history[-count:])
            if len(longer[0]) > longest:
                break
            before, after = longer
        return before, self.framer.plain(request.question), after

    def _query(self, request: Request) -> list[int]:
        asked = self.framer.plain(_composed(request.wording))
        if request.history and refers_back(self.vocabulary.describe(asked)):
            return self.framer.plain(request.history[-1].question)[: self.slots // 3] + asked
        return asked

    def _cite(self, span: range) -> Passage:
        index, line = self.shelf.locate(span.start)
        ids = self.shelf.ids[span.start : span.stop]
        text = self.framer.tokenizer.decode(ids, clean_up_tokenization_spaces=False).strip()
        return cited(text, self.documents[index].name, self.documents[index].pages, line)

    def batch(self, rows: Sequence[list[int]]) -> tuple[BatchEncoding, dict[str, Any]]:
        return left_padded(self.framer.tokenizer, rows), {"prompt_repeats": 1}
