"""A selection study: asks long documents' questions by each method, resumes, and reports."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import fmean

from transformers import PreTrainedModel, PreTrainedTokenizerBase

from read_twice.documents.index import selector_for
from read_twice.runtime.fingerprint import fingerprint
from read_twice.studies.measures import identity
from read_twice.studies.plots import curve, doubling, panels
from read_twice.studies.runner import Row, Runner, digest, evenly_spaced
from read_twice.studies.selection.methods import EMBEDDERS_METHODS, METHODS, TEACHERS_METHODS, Comparison
from read_twice.studies.selection.tasks import LongTask, facts_task, joined_task
from read_twice.support.checks import require
from read_twice.support.files import write_text
from read_twice.support.statistics import escaped, paired_difference, proportion, table
from read_twice.text.questions import Question

Cells = dict[str, list[Row]]  # by method, in the order of the task's cases
MEASURES = {"kept": "answer kept", "correct": "accuracy"}
COSTS = {  # each column's field in a row, its factor, and its digits
    "Keys, ms a token": ("key_seconds", 1000, 2),
    "Keys, bytes a token": ("key_bytes", 1, 0),
    "Selecting, ms a question": ("selecting_seconds", 1000, 0),
}


def write_selection_report(folder: Path, results: Sequence[tuple[LongTask, Cells]], remarks: str) -> str:
    """Writes report.md, which it returns, and report.png. Leads are those of a task's first method."""
    lines = [line for task, cells in results for line in _lines(task.name, task.tokens, cells)]
    for task, cells in results:
        if hardest := _least_overlap(task):
            part = {method: [rows[index] for index in hardest] for method, rows in cells.items()}
            lines += _lines(f"{task.name}: the third with fewest shared words", task.tokens, part)
    rated = ["Answer kept, %", "The first's lead", "Accuracy, %", "The first's lead"]
    report = table(["Task", "Tokens", "Method", "Questions", *rated, "Tokens a question", *COSTS], lines) + remarks
    _plot(folder / "report.png", results)
    write_text(folder / "report.md", report)
    return report


def _least_overlap(task: LongTask) -> list[int]:
    overlaps = {index: case.overlap for index, case in enumerate(task.cases) if case.overlap is not None}
    return sorted(overlaps, key=overlaps.__getitem__)[: round(len(overlaps) / 3)]


def _lines(title: str, tokens: int, cells: Cells) -> list[list[object]]:
    lines: list[list[object]] = []
    for method, rows in cells.items():
        first = next(iter(cells.values()))
        rates = []
        for measure in MEASURES:
            own, leader = ([row[measure] for row in part] for part in (rows, first))
            rates += [proportion(own).percent(), "" if rows is first else paired_difference(leader, own).percent("+")]
        cost = fmean(row["tokens"] for row in rows)
        lines.append([title, f"{tokens:,}", method, len(rows), *rates, f"{cost:,.0f}", *_costs(rows)])
    return lines


def _costs(rows: list[Row]) -> list[str]:
    """Blank for the teacher's methods, and for rows that an earlier release wrote."""
    cells = []
    for field, factor, digits in COSTS.values():
        known = [row[field] for row in rows if field in row]
        cells.append(f"{factor * fmean(known):,.{digits}f}" if known else "")
    return cells


def _plot(path: Path, results: Sequence[tuple[LongTask, Cells]]) -> None:
    series = list(dict.fromkeys(task.series for task, _ in results))
    with panels(path, len(series), len(MEASURES)) as plots:
        places = ((name, measure) for name in series for measure in MEASURES)
        for axes, (name, measure) in zip(plots, places, strict=True):
            members = sorted(((t.tokens, cells) for t, cells in results if t.series == name), key=lambda pair: pair[0])
            for method in dict.fromkeys(method for _, cells in members for method in cells):
                found = {tokens: cells[method] for tokens, cells in members if method in cells}
                curve(axes, method, {n: proportion([row[measure] for row in rows]) for n, rows in found.items()})
            doubling(axes, [tokens for tokens, _ in members])
            axes.set(xlabel="tokens in the document", ylabel=f"{MEASURES[measure]}, %", ylim=(-3, 103))
            axes.set_title(name, parse_math=False)
        plots[0].figure.legend(*plots[0].get_legend_handles_labels(), loc="outside lower center", ncols=4)


QUESTION_ROOM = 150  # tokens that the template, a question and its answer add to a document
SORTED_BATCHES = 4  # whose prompts are sorted by length together


@dataclass(frozen=True)
class SelectionRun:
    """What to ask, and how.

    Args:
        methods: names in `METHODS`, or none for all that can run. Leads are the first's.
        own_questions: a user's questions by task name.
        joined: whether to ask them, with each file's passages as one document.
        context_length: cuts that document to its first passages.
        skip: how many first questions of each file to leave out.
        fact_lengths: of documents with invented facts among the same passages.
        chain_lengths: of those whose questions need two facts.
        limit: evenly spaced questions of each task.
        batch_size: questions that are answered together.
        slots: in place of the model's own.
        embedder: as in `Reader`.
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
    slots: int | None = None
    embedder: str | None = None

    def measure(
        self, folder: Path, model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, teacher: PreTrainedModel | None
    ) -> str | None:
        """Asks what `folder` does not hold yet. The main process returns the report."""
        selector = selector_for(model, tokenizer, self.slots, self.embedder)
        if selector is None:
            raise ValueError("--joined, --facts and --chains need a model that selects. Give --slots, such as 512.")
        possible = self._possible(selector.embedder is not None, teacher is not None)
        tasks = self._tasks(tokenizer)
        runner = Runner(folder, identity(model, tokenizer))
        results = []
        remarks = ""
        for task in tasks:
            methods = list(dict.fromkeys(self.methods or possible))
            limit = teacher.config.max_position_embeddings if teacher is not None else 0
            if "everything" in methods and task.tokens + QUESTION_ROOM > limit:
                methods.remove("everything")
                name = escaped(task.name)
                remarks += f"\n`everything` is left out of {name}: the teacher reads at most {limit:,} tokens.\n"
            comparison = Comparison(task, model, tokenizer, selector, teacher, self.batch_size)
            results.append((task, self._ask(runner, comparison, methods)))
        return write_selection_report(folder, results, remarks) if runner.state.is_main_process else None

    def _possible(self, has_embedder: bool, has_teacher: bool) -> list[str]:
        """The methods that can run. Refuses one that was asked for and cannot."""
        obstacles = {
            **({} if has_embedder else dict.fromkeys(EMBEDDERS_METHODS, "an embedder; give --embedder")),
            **({} if has_teacher else dict.fromkeys(TEACHERS_METHODS, "the teacher; give --full-model")),
        }
        for method in self.methods:
            require(method not in obstacles, f"The method {method} needs {obstacles.get(method)}.")
        return [method for method in METHODS if method not in obstacles]

    def _tasks(self, tokenizer: PreTrainedTokenizerBase) -> list[LongTask]:
        files = self.own_questions.items() if self.joined else ()
        tasks = [joined_task(name, asked, tokenizer, self.context_length, self.skip) for name, asked in files]
        filler = [question for asked in self.own_questions.values() for question in asked]
        tasks += [facts_task(filler, tokenizer, length, False) for length in sorted(set(self.fact_lengths))]
        tasks += [facts_task(filler, tokenizer, length, True) for length in sorted(set(self.chain_lengths))]
        return [task._replace(cases=evenly_spaced(task.cases, self.limit)) for task in tasks]

    def _ask(self, runner: Runner, comparison: Comparison, methods: list[str]) -> Cells:
        """Jobs are named by their content, so changed data, or another teacher or embedder, is asked again."""
        task = comparison.task
        cells = {}
        for method in methods:
            by_teacher = method in TEACHERS_METHODS
            depends_on: list[object] = [task.document, fingerprint(comparison.teacher) if by_teacher else None]
            depends_on += [self.slots] if self.slots and not by_teacher else []
            depends_on += [self.embedder] if method in (*EMBEDDERS_METHODS, "selection", "before_question") else []
            source = digest(depends_on)
            jobs = {f"{case.id} {digest([source, case.question, case.answers])}": case for case in task.cases}
            size = 1 if method == "everything" else SORTED_BATCHES * self.batch_size
            cells[method] = runner.collect(f"{task.name}, {method}", jobs, partial(comparison.answer, method), size)
        return cells
