"""A recall run: builds the tasks, asks each in every way, resumes, and reports."""

import itertools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean

from accelerate import PartialState
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from read_twice.conversion.teacher import window_control
from read_twice.studies.measures import identity
from read_twice.studies.plots import panels
from read_twice.studies.recall.evaluation import Evaluator, Task
from read_twice.studies.recall.prompts import Item, at_distance
from read_twice.studies.recall.suite import AVERAGED, COLUMNS, around_answer, read_column
from read_twice.studies.runner import Row, Runner, evenly_spaced
from read_twice.support.checks import require
from read_twice.support.files import write_text
from read_twice.support.statistics import paired_difference, proportion, table
from read_twice.text.frame import Framer
from read_twice.text.questions import Question


def own_task(
    questions: Sequence[Question],
    tokenizer: PreTrainedTokenizerBase,
    *,
    is_chat: bool,
    context_length: int | None,
    distance: int | None,
    limit: int | None,
) -> Task:
    """Asks `limit` of the questions, cut to `context_length`, or with `distance` tokens after each answer."""
    if context_length:
        questions = [around_answer(question, tokenizer, context_length) for question in questions]
    placed = list(at_distance(questions, tokenizer, distance)) if distance else questions
    require(placed, "--distance needs answers that occur in their passage, but not in the question or in every other.")
    asked = [Item.asking(question, is_chat) for question in evenly_spaced(placed, limit)]
    others = [Item.asking(question, is_chat) for question in questions]
    return Task(asked, others, Framer(tokenizer, chat=is_chat))


def suite_tasks(
    names: Iterable[str], tokenizer: PreTrainedTokenizerBase, *, context_length: int | None, limit: int | None
) -> dict[str, Task]:
    """The paper's columns, each with `limit` questions. `context_length` replaces their own."""
    tasks = {}
    for name in _column_names(names):
        column = COLUMNS[name]._replace(context_length=context_length or COLUMNS[name].context_length)
        try:
            items = list(read_column(column, tokenizer))
        except OSError as error:
            raise OSError(f"{column.source} could not be fetched ({error}). Without the Hub, give --data.") from None
        require(items, f"{column.source} holds no question that can be asked.")
        tasks[name] = Task(evenly_spaced(items, limit), items, None)
    return tasks


def _column_names(names: Iterable[str]) -> list[str]:
    """A task's name without a length stands for its two averaged columns. Each column comes once."""
    columns = []
    for name in names:
        columns += [name] if name in COLUMNS else [f"{name}-512", f"{name}-1024"]
    return list(dict.fromkeys(columns))


Results = dict[str, dict[str, list[Row]]]  # by task, then by prompt; a task's rows are in one order
COSTS = {"tokens": "tokens a question", "seconds": "seconds a question"}


def write_report(folder: Path, results: Results) -> str:
    """Writes report.md, which it returns, and report.png. Leads are over the first prompt."""
    lines = []
    ways = list(next(iter(results.values())))
    first = ways[0]
    for task, cells in results.items():
        for way, rows in cells.items():
            correct = [row["correct"] for row in rows]
            lead = paired_difference(correct, [row["correct"] for row in cells[first]]).percent("+")
            echoes = [row["repeats_prompt"] for row in rows if not row["correct"]]
            tokens, seconds = (fmean(row[key] for row in rows) for key in COSTS)
            rates = proportion(correct).percent(), lead * (way != first), proportion(echoes).percent() if echoes else ""
            lines.append((task, way, len(rows), *rates, f"{tokens:,.0f}", f"{seconds:.2f}"))
    rated = ["Accuracy, %", f"Lead over {first}", "Wrong answers that repeat the prompt, %"]
    report = table(["Task", "Prompt", "Questions", *rated, "Tokens", "Seconds"], lines)
    if set(AVERAGED) <= set(results):
        means = {way: fmean(fmean(row["correct"] for row in results[task][way]) for task in AVERAGED) for way in ways}
        report += "\n" + table(["Prompt", "Nine-column average, %"], ((w, f"{100 * m:.1f}") for w, m in means.items()))
    with panels(folder / "report.png", len(results), len(COSTS)) as plots:
        places = ((task, cost) for task in results for cost in COSTS)
        for axes, (task, cost) in zip(plots, places, strict=True):
            spent = {way: fmean(row[cost] for row in rows) for way, rows in results[task].items()}
            for number, (way, rows) in enumerate(results[task].items()):
                value, low, high = (100 * part for part in proportion([row["correct"] for row in rows]))
                bar = [[max(0, value - low)], [max(0, high - value)]]
                axes.errorbar(spent[way], value, bar, fmt="os"[number // 10], label=way, elinewidth=0.8)
            axes.set(xlabel=COSTS[cost], ylabel="accuracy, %", ylim=(0, None))
            is_wide = max(spent.values()) > 20 * min(spent.values())  # as with iterative encoding
            axes.set(**{"xscale": "log"} if is_wide else {"xlim": (0, None)})
            axes.set_title(task, parse_math=False)
        plots[0].figure.legend(*plots[0].get_legend_handles_labels(), loc="outside lower center", ncols=5)
    write_text(folder / "report.md", report)
    return report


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
        """Asks, and the main process returns the report."""
        results = self.ask(folder, model, tokenizer)
        return write_report(folder, results) if PartialState().is_main_process else None

    def ask(self, folder: Path, model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase) -> Results:
        """Asks what `folder` does not hold yet."""
        if self.window_only:
            model = window_control(model)
        tasks = self._tasks(tokenizer)
        ways = list(dict.fromkeys(self.ways))
        settings = {"context_length": self.context_length, "distance": self.distance, "no_chat": self.no_chat}
        runner = Runner(folder, identity(model, tokenizer) | settings)
        evaluator = Evaluator(model, tokenizer, runner, self.batch_size)
        for way, task in itertools.product(ways, tasks.values()):
            evaluator.check(way, task)
        return {name: {way: evaluator.run(name, task, way) for way in ways} for name, task in tasks.items()}

    def _tasks(self, tokenizer: PreTrainedTokenizerBase) -> dict[str, Task]:
        length = self.context_length
        limit = self.limit
        if not self.own_questions:
            return suite_tasks(self.columns or AVERAGED, tokenizer, context_length=length, limit=limit)
        is_chat = bool(tokenizer.chat_template) and not self.no_chat
        return {
            name: own_task(
                asked, tokenizer, is_chat=is_chat, context_length=length, distance=self.distance, limit=limit
            )
            for name, asked in self.own_questions.items()
        }
