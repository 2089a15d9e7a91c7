"""The ways to answer from a long document that are compared. All but the teacher's have the same model and budget."""

import math
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel, PreTrainedTokenizerBase, StoppingCriteriaList

from read_twice.chat.encoding import plain_ids
from read_twice.data.questions import contains
from read_twice.generation.selection.passages import relative
from read_twice.generation.selection.scores import fused
from read_twice.prompting.prompt import jrt_prompt
from read_twice.reader.answers import AtNewline, first_lines
from read_twice.reader.reader import Reader
from read_twice.reader.skim_store import SkimStore
from read_twice.reader.stores import Passage, Prompt, Request
from read_twice.studies.recall.prompts import ANSWER_TOKENS
from read_twice.studies.runner import Row
from read_twice.studies.selection.tasks import Case, LongTask, Need
from read_twice.support.optional import needs
from read_twice.support.versions import CACHE_NAME

METHODS = ("selection", "attention", "bm25", "bm25_filled", "truncation", "before_question", "passage", "everything")
TEACHERS_METHODS = ("passage", "everything")
LATEST_TOKENS = 32  # stand in for a question that is not yet known


def was_kept(need: Need, sources: Sequence[Passage]) -> bool:
    """Only the right passage counts, not another that happens to hold the same words."""
    for source in sources:
        numbered = enumerate(source.text.split("\n"), source.line)
        if contains("\n".join(text for line, text in numbered if line in need.lines), need.texts):
            return True
    return False


class Comparison:
    """Answers one task's questions by each method. The document is read when it is first needed."""

    def __init__(
        self,
        task: LongTask,
        model: PreTrainedModel,
        tokenizer: PreTrainedTokenizerBase,
        teacher: PreTrainedModel | None,
        batch_size: int,
    ) -> None:
        self.task, self.model, self.tokenizer, self.teacher, self.batch_size = (
            task,
            model,
            tokenizer,
            teacher,
            batch_size,
        )
        self.outputs: dict[tuple[int, ...], str] = {}  # methods often make the same prompt

    @cached_property
    def reader(self) -> Reader:
        return Reader(self.model, self.tokenizer, self.task.document)

    @property
    def store(self) -> SkimStore:
        assert isinstance(self.reader._store, SkimStore)
        return self.reader._store

    def answer(self, method: str, cases: list[Case]) -> list[Row]:
        if method in TEACHERS_METHODS:
            answers = self._from_the_passages(cases) if method == "passage" else map(self._from_everything, cases)
            return [self._row(case, *answer, kept=True) for case, answer in zip(cases, answers, strict=True)]
        prompts = [self._prompt(method, Request(case.question)) for case in cases]
        outputs = self._through_reader(cases, prompts) if method == "selection" else self._continue(prompts)
        return [
            self._row(case, output, len(prompt.ids), all(was_kept(need, prompt.sources) for need in case.needs))
            for case, prompt, output in zip(cases, prompts, outputs, strict=True)
        ]

    @staticmethod
    def _row(case: Case, output: str, tokens: int, kept: bool) -> Row:
        verdicts = {"kept": kept, "correct": contains(output, case.answers)}
        return {"id": case.id, "output": output, "answers": case.answers, "tokens": tokens} | verdicts

    def _prompt(self, method: str, request: Request) -> Prompt:
        store = self.store
        if method == "selection":
            return store.prompt(request)
        if method == "attention":
            scores = store.scores(plain_ids(self.tokenizer, request.question))[0]
        elif method in ("bm25", "bm25_filled"):
            scores = self._bm25(request.question)
        elif method == "truncation":
            scores = torch.arange(len(store.shelf.sentences)).float()
        else:
            scores = self._scores_before_the_question
        fills_the_budget = method not in ("attention", "bm25")
        return store.prompt_by(request, relative(scores), -math.inf if fills_the_budget else None)

    @cached_property
    def _scores_before_the_question(self) -> Tensor:
        return fused(*self.store.scores(self.store.documents[-1].ids[-LATEST_TOKENS:]))

    def _stems(self, texts: list[str]) -> Any:
        """As bm25s's own guide has it: English stop words and the Snowball stemmer."""
        stemmer = needs("Stemmer").Stemmer("english")
        return needs("bm25s").tokenize(texts, stopwords="en", stemmer=stemmer, return_ids=False, show_progress=False)

    @cached_property
    def _index(self) -> Any:
        shelf, index = self.store.shelf, needs("bm25s").BM25()
        texts = [self.tokenizer.decode(shelf.ids[sentence.start : sentence.end]) for sentence in shelf.sentences]
        index.index(self._stems(texts), show_progress=False)
        return index

    def _bm25(self, question: str) -> Tensor:
        (stems,) = self._stems([question])
        return torch.tensor(self._index.get_scores(stems)) if stems else torch.zeros(len(self.store.shelf.sentences))

    def _through_reader(self, cases: list[Case], prompts: list[Prompt]) -> list[str]:
        options = {
            "stopping_criteria": StoppingCriteriaList([AtNewline(self.tokenizer)]),
            "batch_size": self.batch_size,
        }
        answers = self.reader.ask([case.question for case in cases], max_new_tokens=ANSWER_TOKENS, **options)
        outputs = [answer.text.partition("\n")[0] for answer in answers]
        self.outputs |= {tuple(prompt.ids): output for prompt, output in zip(prompts, outputs, strict=True)}
        return outputs

    def _continue(self, prompts: list[Prompt]) -> list[str]:
        new = sorted({tuple(prompt.ids) for prompt in prompts} - self.outputs.keys(), key=lambda ids: (len(ids), ids))
        for start in range(0, len(new), self.batch_size):
            batch = new[start : start + self.batch_size]
            inputs, options = self.store.batch([list(ids) for ids in batch])
            self.outputs |= zip(
                batch, first_lines(self.model, self.tokenizer, inputs, ANSWER_TOKENS, **options), strict=True
            )
        return [self.outputs[tuple(prompt.ids)] for prompt in prompts]

    def _from_the_passages(self, cases: list[Case]) -> list[tuple[str, int]]:
        """Each answer, and its prompt's tokens."""
        by_length, answers = (
            sorted(range(len(cases)), key=lambda index: len(cases[index].passage)),
            dict[int, tuple[str, int]](),
        )
        for start in range(0, len(cases), self.batch_size):
            batch = by_length[start : start + self.batch_size]
            passages, questions = [cases[i].passage for i in batch], [cases[i].question for i in batch]
            inputs = jrt_prompt(self.tokenizer, passages, questions, repeats=1)
            outputs = first_lines(self.teacher, self.tokenizer, inputs, ANSWER_TOKENS)
            answers |= zip(batch, zip(outputs, inputs["attention_mask"].sum(1).tolist(), strict=True), strict=True)
        return [answers[index] for index in range(len(cases))]

    @cached_property
    def _teachers_cache(self) -> tuple[Any, int]:
        """After the tokens that every question's prompt starts with, and their number."""
        assert self.teacher is not None
        one, other = (jrt_prompt(self.tokenizer, self.task.document, text, repeats=1)["input_ids"][0] for text in "A.")
        shared = max(1, int((one[: len(other)] == other[: len(one)]).cumprod(0).sum()) - 4)
        with torch.no_grad():
            output = self.teacher(one[None, :shared].to(self.teacher.device), use_cache=True, logits_to_keep=1)
        return output[CACHE_NAME], shared

    def _from_everything(self, case: Case) -> tuple[str, int]:
        inputs, (cache, shared) = (
            jrt_prompt(self.tokenizer, self.task.document, case.question, repeats=1),
            self._teachers_cache,
        )
        (output,) = first_lines(self.teacher, self.tokenizer, inputs, ANSWER_TOKENS, **{CACHE_NAME: cache})
        cache.crop(shared - cache.get_seq_length())
        return output, inputs["input_ids"].shape[1]
