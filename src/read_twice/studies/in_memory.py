"""The recall study and the tool-calling study, for a model that is already loaded."""

import os
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

from torch.utils.data import Dataset
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from read_twice.runtime.pretrained import evaluating
from read_twice.studies.recall.prompts import WAYS
from read_twice.studies.recall.run import RecallRun
from read_twice.studies.recall.suite import TASK_NAMES
from read_twice.studies.runner import Row
from read_twice.studies.tools.bfcl import CATEGORIES, UNPINNED, Entry, read_entries
from read_twice.studies.tools.conversations import read_turns, usable_turns
from read_twice.studies.tools.evaluation import Evaluation, Serving
from read_twice.studies.tools.overlap import Overlap
from read_twice.studies.tools.pools import Retrieval
from read_twice.studies.tools.report import OWN_TOOLS
from read_twice.studies.tools.training_set import Sampling, TrainingData
from read_twice.support.checks import require, require_integer
from read_twice.text.questions import read_question, read_questions
from read_twice.text.records import Sources
from read_twice.tools.prompts import BRIEF, PRIMED, STYLES, Prompting, record_style, usual_style

FilePath = str | os.PathLike[str]
Records = Iterable[Mapping[str, Any]]


def measure_recall(
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    questions: FilePath | Records | None = None,
    *,
    tasks: Sequence[str] | None = None,
    prompts: Sequence[str] = ("default", "jrt"),
    context_length: int | None = None,
    limit: int | None = None,
    batch_size: int = 8,
    out: FilePath | None = None,
) -> list[Row]:
    """Asks questions about documents, as `read-twice recall` does.

    Args:
        model: any causal language model, or a PEFT model.
        tokenizer: its tokenizer.
        questions: records of `context`, `question` and `answers`, or their file. By default the JRT paper's suite.
        tasks: columns of that suite. By default the nine that the paper averages.
        prompts: the ways to ask, as in `--prompts`.
        context_length: cuts each document to this many tokens around its answer.
        limit: evenly spaced questions of each task.
        batch_size: questions that are answered together.
        out: a folder that keeps the answers, so that a run can resume. It knows a model by its weights, not its code.

    Returns:
        One dictionary for each answer, with its `task`, `prompt`, `output` and whether it is `correct`.
    """
    require(questions is None or tasks is None, "`tasks` are the suite's. Drop them, or drop `questions`.")
    _require_among("prompts", prompts, WAYS)
    _require_among("tasks", tasks or ["fda"], TASK_NAMES)
    _require_counts(context_length=context_length, limit=limit, batch_size=batch_size)
    own = {}
    if isinstance(questions, str | os.PathLike):
        own[Path(questions).name] = read_questions(os.fspath(questions))
    elif questions is not None:
        own["questions"] = [
            read_question(record, f"Record {n}", number=str(n)) for n, record in enumerate(questions, 1)
        ]
        ids = {question.id for question in own["questions"]}
        require(ids and len(ids) == len(own["questions"]), "Give at least one question, and no `id` twice.")
    run = RecallRun(prompts, own, tasks, context_length, limit=limit, batch_size=batch_size)
    with _measuring(model, out) as folder:
        results = run.ask(folder, model, tokenizer)
    cells = ((task, way, rows) for task, by_way in results.items() for way, rows in by_way.items())
    return [{"task": task, "prompt": way} | row for task, way, rows in cells for row in rows]


def measure_tool_calls(
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    *,
    categories: Sequence[str] = ("simple_python",),
    pool_sizes: Sequence[int] | None = (2, 4, 8),
    style: str | None = None,
    repeats: int | None = None,
    grammar: bool = False,
    limit: int | None = None,
    batch_size: int = 8,
    max_new_tokens: int = 256,
    bfcl: FilePath | None = None,
    out: FilePath | None = None,
) -> list[Row]:
    """Asks BFCL's questions with pools of tools, as `read-twice tools eval` does.

    Args:
        model: any causal language model, or a PEFT model.
        tokenizer: its tokenizer.
        categories: of BFCL.
        pool_sizes: how many tools are shown. None shows each question its own.
        style: how they are shown. By default as the model was tuned, or else as its chat template does.
        repeats: how often the tools and the request are read. By default as it was tuned.
        grammar: whether calls are held to their schemas.
        limit: evenly spaced questions of each category.
        batch_size: questions that are answered together.
        max_new_tokens: of an answer.
        bfcl: a folder of BFCL's v4 files. By default they are fetched.
        out: as in `measure_recall`.

    Returns:
        One dictionary for each answer, with its `category`, `pool_size` and `output`, and whether it is `correct`,
        `hallucinated` or `malformed`.
    """
    _require_among("categories", categories, CATEGORIES + UNPINNED)
    _require_counts(limit=limit, batch_size=batch_size, max_new_tokens=max_new_tokens)
    for size in pool_sizes or ():
        require_integer("pool_sizes", size)
    prompting = _prompting(tokenizer, style, repeats, PRIMED)
    splits = _splits(categories, bfcl)
    evaluation = Evaluation(Retrieval(), prompting, False, max_new_tokens, Serving(grammar=True) if grammar else None)
    with _measuring(model, out) as folder:
        results = evaluation.run(folder, model, tokenizer, splits, pool_sizes or [OWN_TOOLS], limit, batch_size)
    cells = ((category, size, rows) for category, by_size in results.items() for size, rows in by_size.items())
    return [{"category": category, "pool_size": size or None} | row for category, size, rows in cells for row in rows]


def tool_call_examples(
    tokenizer: PreTrainedTokenizerBase,
    data: FilePath | Records,
    *,
    style: str | None = None,
    repeats: int | None = None,
    max_tools: int = 24,
    max_length: int = 8192,
    seed: int = 0,
    drop_bfcl: bool = True,
    bfcl: FilePath | None = None,
) -> Dataset[Any]:
    """The examples that `read-twice tools sft` trains on, for `Trainer` with `DataCollatorForSFT`.

    It prints what was left out, and records the style in the tokenizer, so that `Toolbox` then prompts alike.

    Args:
        tokenizer: the model's. Save it with the tuned model.
        data: conversations with tool calls in any of the training formats, or their file or hub data set.
        style: as in `measure_tool_calls`.
        repeats: likewise.
        max_tools: in an example's pool.
        max_length: longer examples are left out.
        seed: of the pools.
        drop_bfcl: whether to leave out what overlaps BFCL's questions, as a measurement on those needs.
        bfcl: as in `measure_tool_calls`.
    """
    _require_counts(max_tools=max_tools, max_length=max_length)
    require(drop_bfcl or bfcl is None, "`bfcl` is for `drop_bfcl`. Drop it.")
    prompting = _prompting(tokenizer, style, repeats, BRIEF)
    if isinstance(data, str | os.PathLike):
        turns, listed = usable_turns(Sources([os.fspath(data)]), None, reports=True)
    else:
        turns, listed = read_turns((f"Record {number}", dict(record)) for number, record in enumerate(data, 1))
        require(turns, "The data holds no tool calls.")
    categories = CATEGORIES if drop_bfcl else ()
    overlap = Overlap([entry for entries in _splits(categories, bfcl).values() for entry in entries])
    sampling = Sampling(prompting, max_tools, max_length)
    examples, dropped = TrainingData(turns, listed, overlap).examples(tokenizer, sampling, seed)
    print(dropped, end="")
    record_style(tokenizer, prompting)
    return examples


def _splits(categories: Sequence[str], folder: FilePath | None) -> dict[str, list[Entry]]:
    return {name: read_entries(name, None if folder is None else os.fspath(folder)) for name in categories}


def _prompting(tokenizer: PreTrainedTokenizerBase, style: str | None, repeats: int | None, ours: str) -> Prompting:
    _require_among("style", [style or ours], STYLES)
    _require_counts(repeats=repeats)
    usual = usual_style(tokenizer, ours)
    return Prompting(style or usual.style, repeats or usual.repeats)


def _require_among(name: str, given: Sequence[str], choices: Iterable[str]) -> None:
    is_valid = given and not isinstance(given, str) and set(given) <= set(choices)
    require(is_valid, f"`{name}` takes only {', '.join(choices)}, not {given!r}. Several go in a list.")


def _require_counts(**counts: int | None) -> None:
    for name, count in counts.items():
        if count is not None:
            require_integer(name, count)


@contextmanager
def _measuring(model: PreTrainedModel, out: FilePath | None) -> Iterator[Path]:
    """Gives the folder to work in. The model is in evaluation mode meanwhile."""
    with evaluating(model), tempfile.TemporaryDirectory() if out is None else nullcontext(out) as folder:
        yield Path(folder)
