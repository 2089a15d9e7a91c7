"""A recall run: asks every task in every way, resumes, and reports."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from transformers import PreTrainedModel, PreTrainedTokenizerBase

from read_twice.conversion.teacher import window_control
from read_twice.data.questions import Question
from read_twice.studies.measures import identity
from read_twice.studies.recall.evaluation import Evaluator, Task
from read_twice.studies.recall.report import write_report
from read_twice.studies.recall.suite import AVERAGED
from read_twice.studies.recall.tasks import own_task, suite_tasks
from read_twice.studies.runner import Runner


@dataclass(frozen=True)
class RecallRun:
    """What to ask, and how.

    Args:
        ways: names in `WAYS`. Leads are over the first.
        own_questions: a user's questions by task name. Without any, the paper's suite is asked.
        columns: of the suite; by default the nine that the paper averages.
        context_length: cuts each document around its answer.
        distance: joins a user's passages until this many tokens follow the answer.
        no_chat: leaves the chat template out of a user's questions.
        window_only: measures a distilled model's control in its place.
        limit: evenly spaced questions of each task.
        batch_size: questions that are answered together.
    """

    ways: Sequence[str]
    own_questions: Mapping[str, Sequence[Question]]
    columns: Sequence[str] | None = None
    context_length: int | None = None
    distance: int | None = None
    no_chat: bool = False
    window_only: bool = False
    limit: int | None = None
    batch_size: int = 8

    def measure(self, folder: Path, model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase) -> str | None:
        """Asks what `folder` does not hold yet. The main process returns the report."""
        if self.window_only:
            model = window_control(model)
        tasks, ways = self._tasks(tokenizer), list(dict.fromkeys(self.ways))
        settings = {"context_length": self.context_length, "distance": self.distance, "no_chat": self.no_chat}
        runner = Runner(folder, identity(model, tokenizer) | settings)
        evaluator = Evaluator(model, tokenizer, runner, self.batch_size)
        for way, task in itertools.product(ways, tasks.values()):
            evaluator.check(way, task)
        results = {name: {way: evaluator.run(name, task, way) for way in ways} for name, task in tasks.items()}
        return write_report(folder, results) if runner.state.is_main_process else None

    def _tasks(self, tokenizer: PreTrainedTokenizerBase) -> dict[str, Task]:
        length, limit = self.context_length, self.limit
        if not self.own_questions:
            return suite_tasks(self.columns or AVERAGED, tokenizer, context_length=length, limit=limit)
        is_chat = bool(tokenizer.chat_template) and not self.no_chat
        return {
            name: own_task(
                asked, tokenizer, is_chat=is_chat, context_length=length, distance=self.distance, limit=limit
            )
            for name, asked in self.own_questions.items()
        }
