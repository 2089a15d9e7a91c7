"""The ways to answer from a long document that are compared. All but the teacher's have the same model and budget."""

import math
import time
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from read_twice.documents.answers import first_lines
from read_twice.documents.corpus import Corpus, Encoder
from read_twice.documents.index import IndexMemory
from read_twice.documents.memory import Passage, Prompt, Request
from read_twice.documents.reader import Reader, with_memory
from read_twice.documents.scorers import Queries, Scorer
from read_twice.documents.select import Selector
from read_twice.studies.recall.prompts import ANSWER_TOKENS
from read_twice.studies.runner import Row
from read_twice.studies.selection.tasks import Case, LongTask, Need
from read_twice.support.dependencies import needs
from read_twice.text.prompt import jrt_prompt, rows_of
from read_twice.text.questions import contains

EMBEDDERS_METHODS = ("embedder",)
TEACHERS_METHODS = ("passage", "everything")
FILLING_METHODS = ("bm25_filled", "truncation", "before_question")
METHODS = ("selection", *EMBEDDERS_METHODS, "bm25", *FILLING_METHODS, *TEACHERS_METHODS)
LATEST_TOKENS = 32  # stand in for a question that is not yet known


def was_kept(need: Need, sources: Sequence[Passage]) -> bool:
    """Only the right passage counts, not another that happens to hold the same words."""
    for source in sources:
        numbered = enumerate(source.text.split("\n"), source.line)
        if contains("\n".join(text for line, text in numbered if line in need.lines), need.texts):
            return True
    return False


class StemmedBM25(Scorer):
    """The library bm25s, as its own guide has it: English stop words and the Snowball stemmer."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, corpus: Corpus) -> None:
        self.tokenizer = tokenizer
        self.index = needs("bm25s").BM25()
        rows = [corpus.ids_of(range(unit.start, unit.end)) for unit in corpus.units]
        self.index.index(self._stems(rows), show_progress=False)

    def _stems(self, rows: Queries) -> list[list[str]]:
        texts = [self.tokenizer.decode(ids) for ids in rows]
        stemmer = needs("Stemmer").Stemmer("english")
        return needs("bm25s").tokenize(texts, stopwords="en", stemmer=stemmer, return_ids=False, show_progress=False)

    def score(self, queries: Queries, corpus: Corpus) -> Tensor:
        nothing = torch.zeros(len(corpus.units))
        return torch.stack([torch.tensor(self.index.get_scores(s)) if s else nothing for s in self._stems(queries)])


class Recency(Scorer):
    """Keeps the end of the document, as truncation does."""

    def score(self, queries: Queries, corpus: Corpus) -> Tensor:
        return torch.arange(len(corpus.units)).float().expand(len(queries), -1)


class BeforeTheQuestion(Scorer):
    """Scores against the document's last tokens, as if the question were not yet known."""

    def __init__(self, scorer: Scorer) -> None:
        self.scorer = scorer

    @property
    def encoders(self) -> list[Encoder]:
        return self.scorer.encoders

    def score(self, queries: Queries, corpus: Corpus) -> Tensor:
        return self.scorer.score([corpus.texts[-1].ids[-LATEST_TOKENS:]], corpus).expand(len(queries), -1)


class Comparison:
    """Answers one task's questions by each method. Each encoder reads the document when it is first needed."""

    def __init__(
        self,
        task: LongTask,
        model: PreTrainedModel,
        tokenizer: PreTrainedTokenizerBase,
        selector: Selector,
        teacher: PreTrainedModel | None,
        batch_size: int,
    ) -> None:
        self.task = task
        self.model = model
        self.tokenizer = tokenizer
        self.selector = selector
        self.teacher = teacher
        self.batch_size = batch_size
        self.outputs: dict[tuple[int, ...], str] = {}  # methods often make the same prompt
        self.encoding_seconds: dict[str, float] = {}  # by the encoder's name

    @cached_property
    def _read(self) -> tuple[Reader, Corpus]:
        reader = Reader(self.model, self.tokenizer)
        memory = IndexMemory(reader.framer, self.selector._replace(embedder=None), self.selector.slots)
        return with_memory(reader, memory).read(self.task.document), memory.corpus

    def answer(self, method: str, cases: list[Case]) -> list[Row]:
        if method in TEACHERS_METHODS:
            answers = self._from_the_passages(cases) if method == "passage" else map(self._from_everything, cases)
            return [self._row(case, *answer, kept=True) for case, answer in zip(cases, answers, strict=True)]
        scorer = self._scorer(method)
        floor = -math.inf if method in FILLING_METHODS else None
        costs = self._costs(scorer)
        start = time.perf_counter()
        prompts = [
            self._read[0].prepare(Request(case.question, scorer=scorer, floor=floor, whole=False)) for case in cases
        ]
        costs["selecting_seconds"] = (time.perf_counter() - start) / len(cases)
        return [
            self._row(case, output, len(prompt.ids), all(was_kept(need, prompt.sources) for need in case.needs)) | costs
            for case, prompt, output in zip(cases, prompts, self._continue(prompts), strict=True)
        ]

    @staticmethod
    def _row(case: Case, output: str, tokens: int, kept: bool) -> Row:
        verdicts = {"kept": kept, "correct": contains(output, case.answers)}
        return {"id": case.id, "output": output, "answers": case.answers, "tokens": tokens} | verdicts

    def _scorer(self, method: str) -> Scorer:
        if method == "embedder":
            assert self.selector.embedder is not None
            return self.selector.embedder
        if method in ("bm25", "bm25_filled"):
            return self._stemmed_bm25
        own = self.selector.scorer
        return {"selection": own, "truncation": Recency(), "before_question": BeforeTheQuestion(own)}[method]

    @cached_property
    def _stemmed_bm25(self) -> Scorer:
        return StemmedBM25(self.tokenizer, self._read[1])

    def _costs(self, scorer: Scorer) -> Row:
        """Of making and of keeping its keys, for each token of the document."""
        reader, corpus = self._read
        names = [encoder.name for encoder in scorer.encoders]
        for encoder in scorer.encoders:
            if encoder.name not in corpus.stored:
                start = time.perf_counter()
                corpus.store_keys(encoder)
                self.encoding_seconds[encoder.name] = time.perf_counter() - start
        return {
            "key_seconds": sum(self.encoding_seconds[name] for name in names) / reader.tokens,
            "key_bytes": sum(block.nbytes for name in names for block in corpus.stored[name]) / reader.tokens,
        }

    def _continue(self, prompts: list[Prompt]) -> list[str]:
        new = sorted({tuple(prompt.ids) for prompt in prompts} - self.outputs.keys(), key=lambda ids: (len(ids), ids))
        once = {"prompt_repeats": 1} if hasattr(self.model.generation_config, "prompt_repeats") else {}
        for start in range(0, len(new), self.batch_size):
            batch = new[start : start + self.batch_size]
            outputs = first_lines(self.model, self.tokenizer, batch, ANSWER_TOKENS, **once)
            self.outputs |= zip(batch, outputs, strict=True)
        return [self.outputs[tuple(prompt.ids)] for prompt in prompts]

    def _from_the_passages(self, cases: list[Case]) -> list[tuple[str, int]]:
        """Each answer, and its prompt's tokens."""
        by_length = sorted(range(len(cases)), key=lambda index: len(cases[index].passage))
        answers: dict[int, tuple[str, int]] = {}
        for start in range(0, len(cases), self.batch_size):
            batch = by_length[start : start + self.batch_size]
            passages = [cases[i].passage for i in batch]
            questions = [cases[i].question for i in batch]
            rows = rows_of(jrt_prompt(self.tokenizer, passages, questions, repeats=1))
            outputs = first_lines(self.teacher, self.tokenizer, rows, ANSWER_TOKENS)
            answers |= zip(batch, zip(outputs, map(len, rows), strict=True), strict=True)
        return [answers[index] for index in range(len(cases))]

    @cached_property
    def _teachers_cache(self) -> tuple[Any, int]:
        """After the tokens that every question's prompt starts with, and their number."""
        assert self.teacher is not None
        one, other = (jrt_prompt(self.tokenizer, self.task.document, text, repeats=1)["input_ids"][0] for text in "A.")
        shared = max(1, int((one[: len(other)] == other[: len(one)]).cumprod(0).sum()) - 4)
        with torch.no_grad():
            output = self.teacher(one[None, :shared].to(self.teacher.device), use_cache=True, logits_to_keep=1)
        return output.cache, shared

    def _from_everything(self, case: Case) -> tuple[str, int]:
        rows = rows_of(jrt_prompt(self.tokenizer, self.task.document, case.question, repeats=1))
        cache, shared = self._teachers_cache
        (output,) = first_lines(self.teacher, self.tokenizer, rows, ANSWER_TOKENS, cache=cache)
        cache.crop(shared - cache.get_seq_length())
        return output, len(rows[0])
