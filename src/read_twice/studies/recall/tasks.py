"""Builds the tasks of a recall run, from the paper's suite or from a user's questions."""

from collections.abc import Iterable, Sequence

from transformers import PreTrainedTokenizerBase

from read_twice.chat.frame import Framer
from read_twice.data.questions import Question
from read_twice.studies.recall.evaluation import Task
from read_twice.studies.recall.prompts import Item, at_distance
from read_twice.studies.recall.suite import COLUMNS, around_answer, read_column
from read_twice.studies.runner import evenly_spaced
from read_twice.support.checks import require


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
