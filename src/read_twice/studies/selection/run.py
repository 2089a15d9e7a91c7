"""A selection study: asks long documents' questions by each method, resumes, and reports."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from transformers import PreTrainedModel, PreTrainedTokenizerBase

from read_twice.data.questions import Question
from read_twice.state.fingerprint import fingerprint
from read_twice.studies.measures import identity
from read_twice.studies.runner import Runner, digest, evenly_spaced
from read_twice.studies.selection.methods import TEACHERS_METHODS, Comparison
from read_twice.studies.selection.report import Cells, write_selection_report
from read_twice.studies.selection.tasks import LongTask, facts_task, joined_task
from read_twice.support.checks import require
from read_twice.support.statistics import escaped

QUESTION_ROOM = 150  # tokens that the template, a question and its answer add to a document
SORTED_BATCHES = 4  # whose prompts are sorted by length together


@dataclass(frozen=True)
class SelectionRun:
    """What to ask, and how.

    Args:
        methods: names in `METHODS`. Leads are the first's.
        own_questions: a user's questions by task name.
        joined: whether to ask them, with each file's passages as one document.
        context_length: cuts that document to its first passages.
        skip: how many first questions of each file to leave out.
        fact_lengths: of documents with invented facts among the same passages.
        chain_lengths: of those whose questions need two facts.
        limit: evenly spaced questions of each task.
        batch_size: questions that are answered together.
    """

    methods: Sequence[str]
    own_questions: Mapping[str, Sequence[Question]]
    joined: bool = False
    context_length: int | None = None
    skip: int = 0
    fact_lengths: Sequence[int] = ()
    chain_lengths: Sequence[int] = ()
    limit: int | None = None
    batch_size: int = 8

    def measure(
        self, folder: Path, model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, teacher: PreTrainedModel | None
    ) -> str | None:
        """Asks what `folder` does not hold yet. The main process returns the report."""
        require(
            getattr(model.config, "slots", None),
            "--joined, --facts and --chains need a model that selects: `read-twice convert TEACHER DST --slots N`.",
        )
        tasks, runner = self._tasks(tokenizer), Runner(folder, identity(model, tokenizer))
        results, remarks = [], ""
        for task in tasks:
            methods = list(dict.fromkeys(self.methods))
            limit = teacher.config.max_position_embeddings if teacher is not None else 0
            if "everything" in methods and task.tokens + QUESTION_ROOM > limit:
                methods.remove("everything")
                name = escaped(task.name)
                remarks += f"\n`everything` is left out of {name}: the teacher reads at most {limit:,} tokens.\n"
            comparison = Comparison(task, model, tokenizer, teacher, self.batch_size)
            results.append((task, self._ask(runner, comparison, methods)))
        return write_selection_report(folder, results, remarks) if runner.state.is_main_process else None

    def _tasks(self, tokenizer: PreTrainedTokenizerBase) -> list[LongTask]:
        files = self.own_questions.items() if self.joined else ()
        tasks = [joined_task(name, asked, tokenizer, self.context_length, self.skip) for name, asked in files]
        filler = [question for asked in self.own_questions.values() for question in asked]
        tasks += [facts_task(filler, tokenizer, length, False) for length in sorted(set(self.fact_lengths))]
        tasks += [facts_task(filler, tokenizer, length, True) for length in sorted(set(self.chain_lengths))]
        return [task._replace(cases=evenly_spaced(task.cases, self.limit)) for task in tasks]

    def _ask(self, runner: Runner, comparison: Comparison, methods: list[str]) -> Cells:
        """Jobs are named by their content, so changed data, or another teacher, is asked again."""
        task, cells = comparison.task, {}
        for method in methods:
            by_teacher = method in TEACHERS_METHODS
            source = digest([task.document, fingerprint(comparison.teacher) if by_teacher else None])
            jobs = {f"{case.id} {digest([source, case.question, case.answers])}": case for case in task.cases}
            size = 1 if method == "everything" else SORTED_BATCHES * self.batch_size
            cells[method] = runner.collect(f"{task.name}, {method}", jobs, partial(comparison.answer, method), size)
        return cells
