"""Asks a model a task's questions in each of several ways, and notes what each answer cost."""

import itertools
import re
import time
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from transformers import PreTrainedModel, PreTrainedTokenizerBase

from read_twice.configuration.base import RecurrentConfig
from read_twice.documents.answers import SUPPORTED, State, first_lines, has_hybrid_state, read_on, require_room
from read_twice.documents.stock_state import HybridSnapshot
from read_twice.runtime.generate import prefill
from read_twice.runtime.plan import plan_reading
from read_twice.studies.recall.prompts import ANSWER_TOKENS, WAYS, Item, Way, prompt
from read_twice.studies.runner import Row, Runner, digest
from read_twice.support.checks import require
from read_twice.text.encoding import plain_ids, shared_start
from read_twice.text.frame import Framer
from read_twice.text.prompt import left_padded
from read_twice.text.questions import contains

ECHO_WORDS = 5  # an output repeats the prompt if it starts with this many words that stand there in a row


class Task(NamedTuple):
    """`others` supply filler and examples. Without `framer`, prompts get no special tokens, as in the paper."""

    asked: Sequence[Item]
    others: Sequence[Item]
    framer: Framer | None


def repeats_prompt(output: str, text: str) -> bool:
    start, words = (re.findall(r"\w+", part.lower()) for part in (output, text))
    return len(start) >= ECHO_WORDS and f" {' '.join(start[:ECHO_WORDS])} " in f" {' '.join(words)} "


@dataclass
class Evaluator:
    model: PreTrainedModel
    tokenizer: PreTrainedTokenizerBase
    runner: Runner
    batch_size: int

    def check(self, name: str, task: Task) -> None:
        way = WAYS[name]
        config = self.model.config
        is_ours = isinstance(config, RecurrentConfig)
        require(is_ours or not way.strategy, f"`{name}` needs a JRT or GatedSSM model.")
        require(is_ours or has_hybrid_state(self.model) or not way.saved, f"`{name}` needs one of these: {SUPPORTED}.")
        require(task.framer or not way.saved, f"`{name}` needs documents apart from their questions; give --data.")
        if way.strategy:
            plan_reading(self.model, strategy=way.strategy)

    def run(self, title: str, task: Task, name: str) -> list[Row]:
        """Jobs are named by their content, so changed data is asked again."""
        texts = [(item, prompt(item, WAYS[name], task.others, self.tokenizer)) for item in task.asked]
        jobs = {f"{job[0].id} {digest(job)}": job for job in sorted(texts, key=lambda job: len(job[0].plain))}
        work = partial(self._answer, task.framer, WAYS[name], {"task": title, "prompt": name})
        return self.runner.collect(f"{title}, {name}", jobs, work, self.batch_size)

    def _answer(self, framer: Framer | None, way: Way, labels: Row, batch: list[tuple[Item, str]]) -> list[Row]:
        model = self.model
        tokenizer = self.tokenizer
        options: dict[str, Any] = {"prefix_strategy": way.strategy} if way.strategy else {}
        states: Sequence[State] = ()
        if framer and way.saved:
            states, rows = self._saved_states(framer, batch)
        else:
            rows = [framer.whole(text).tolist() if framer else plain_ids(tokenizer, text) for _, text in batch]
            cure = "Lower --context-length, or use fewer passes."
            require_room(model, max(map(len, rows)) + ANSWER_TOKENS, cure, may_extrapolate=True)
        start = time.perf_counter()
        outputs = first_lines(model, tokenizer, rows, ANSWER_TOKENS, states, **options)
        seconds = (time.perf_counter() - start) / len(batch)
        return [
            labels
            | {"id": item.id, "output": output, "answers": item.answers, "correct": contains(output, item.answers)}
            | {"repeats_prompt": repeats_prompt(output, text), "seconds": seconds}
            | {"tokens": self._tokens(way, len(row), len(plain_ids(tokenizer, output)))}
            for (item, text), row, output in zip(batch, rows, outputs, strict=True)
        ]

    def _saved_states(self, framer: Framer, batch: list[tuple[Item, str]]) -> tuple[Sequence[State], list[list[int]]]:
        """After each item's document, and the ids that continue each."""
        openings = [list(itertools.chain.from_iterable(framer.opening(item.document))) for item, _ in batch]
        if not has_hybrid_state(self.model):
            cache, _ = prefill(self.model, **left_padded(self.tokenizer, openings))
            return [cache], [framer.sequel(text[len(item.document) :]) for item, text in batch]
        wholes = [framer.whole(text).tolist() for _, text in batch]
        ends = list(map(shared_start, openings, wholes))  # a document's last token may join what follows it
        states = [read_on(self.model, HybridSnapshot.empty(), ids[:end]) for ids, end in zip(wholes, ends, strict=True)]
        return states, [ids[end:] for ids, end in zip(wholes, ends, strict=True)]

    def _tokens(self, way: Way, length: int, written: int) -> int:
        """That pass through the model, with the copies and the padding that `generate` adds."""
        config = self.model.config
        if way.saved or not isinstance(config, RecurrentConfig):
            return length + written
        plan = plan_reading(self.model, strategy=way.strategy)
        limit = config.encoder_length
        length = max(length * plan.repeats, limit or 0 if plan.left_pad else 0)
        again = [length + i for i in range(written) if plan.iterative and (limit is None or length + i < limit)]
        return length + written + sum(again)
