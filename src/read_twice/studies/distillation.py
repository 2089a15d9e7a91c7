"""A distillation, and the report that compares it with its teacher and with a window-only control of equal state."""

import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

from transformers import PreTrainedModel, PreTrainedTokenizerBase

from read_twice.conversion.distill.examples import Examples
from read_twice.conversion.distill.pipeline import Distillation
from read_twice.conversion.teacher import window_control
from read_twice.documents.answers import first_lines
from read_twice.runtime.fingerprint import fingerprint
from read_twice.studies.measures import cost, token_losses
from read_twice.studies.recall.prompts import ANSWER_TOKENS, at_distance
from read_twice.studies.runner import Row, Runner, digest, evenly_spaced
from read_twice.support.checks import require
from read_twice.support.files import write_text
from read_twice.support.statistics import paired_difference, proportion, table
from read_twice.text.encoding import plain_ids
from read_twice.text.prompt import jrt_prompt, rows_of
from read_twice.text.questions import Question, contains, read_questions

TIMED_TOKENS = 32
BATCH_SIZE = 8
TEXT_LENGTH = 2048
TIMED_LENGTH = 8192


class ReadingMeasures(NamedTuple):
    model: str
    repeats: int
    encoder: bool = True

    def __str__(self) -> str:
        return f"{self.model}, read {'once' if self.repeats == 1 else 'twice'}" + ", encoder off" * (not self.encoder)


@dataclass
class ReportData:
    """Stretches of text for perplexity, one for timing, and the questions at each distance."""

    texts: list[list[int]]
    timed: list[int]
    questions: dict[int, list[Question]]

    @classmethod
    def prepare(
        cls,
        teacher: PreTrainedModel,
        tokenizer: PreTrainedTokenizerBase,
        text: str,
        count: int,
        asked: Sequence[Question],
        counts: Mapping[int, int],
    ) -> "ReportData":
        """Takes `count` evenly spaced stretches, and the first `counts[distance]` questions that can be placed."""
        ids = plain_ids(tokenizer, text)
        require(len(ids) > 1, "The evaluation text is empty; give more text.")
        limit = teacher.config.max_position_embeddings
        length = min(TEXT_LENGTH, limit, len(ids))
        timed = min(TIMED_LENGTH, limit)
        starts = evenly_spaced(range(0, len(ids) - length + 1, length), count)
        questions = {
            distance: list(itertools.islice(at_distance(asked, tokenizer, distance), counts[distance]))
            for distance in sorted(counts)
        }
        require(
            all(questions.values()),
            "No evaluation question can be used: each needs an answer that occurs in its own passage, but neither in "
            "the question nor in every other passage.",
        )
        stretches = [ids[start : start + length] for start in starts]
        return cls(stretches, list(itertools.islice(itertools.cycle(ids), timed)), questions)


def write_report(
    folder: Path,
    teacher: PreTrainedModel,
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    data: ReportData,
    repeats: int,
) -> str:
    """Measures what `folder` does not hold yet, and returns report.md. Jobs are named by their content."""
    models = {"teacher": teacher, "converted": model, "control": window_control(model)}
    runner = Runner(folder, {"model": fingerprint(model.model)})
    parts = [_perplexity(runner, models, data), _recall(runner, models, tokenizer, data, repeats)]
    report = "\n".join([*parts, _costs(runner, models, data)])
    if runner.state.is_main_process:
        write_text(folder / "report.md", report)
    return report


def _perplexity(runner: Runner, models: dict[str, Any], data: ReportData) -> str:
    def score(model: PreTrainedModel, texts: list[list[int]]) -> list[Row]:
        return [{"loss": fmean(token_losses(model, ids))} for ids in texts]

    jobs = {digest(ids): ids for ids in data.texts}
    found = {}
    for name, model in models.items():
        rows = runner.collect(f"perplexity, {name}", jobs, partial(score, model))
        found[name] = math.exp(sum(row["loss"] for row in rows) / len(rows))
    lines = [(name, f"{value:.2f}", f"{value / found['teacher'] - 1:+.1%}") for name, value in found.items()]
    return table(["Model", f"Perplexity, {len(jobs)} x {len(data.texts[0]):,} tokens", "Over the teacher"], lines)


def _recall(
    runner: Runner, models: dict[str, Any], tokenizer: PreTrainedTokenizerBase, data: ReportData, repeats: int
) -> str:
    def answer(reading: ReadingMeasures, batch: list[Question]) -> list[Row]:
        inputs = jrt_prompt(tokenizer, [q.context for q in batch], [q.question for q in batch], reading.repeats)
        options = {} if reading.encoder else {"prefix_lengths": [0]}
        outputs = first_lines(models[reading.model], tokenizer, rows_of(inputs), ANSWER_TOKENS, **options)
        return [{"output": text, "correct": contains(text, q.answers)} for q, text in zip(batch, outputs, strict=True)]

    ours = ReadingMeasures("converted", repeats)
    compared = [ReadingMeasures("teacher", 1), ours, ReadingMeasures("control", repeats)]
    ablations = (
        [ReadingMeasures("converted", 1), ReadingMeasures("converted", repeats, encoder=False)] if repeats > 1 else []
    )
    lines = []
    for distance, questions in data.questions.items():
        jobs = {f"{q.id} {digest(q)}": q for q in sorted(questions, key=lambda q: len(q.context))}
        correct = {}
        for reading in compared + ablations * (distance == max(data.questions)):
            rows = runner.collect(f"{distance} tokens back, {reading}", jobs, partial(answer, reading), BATCH_SIZE)
            correct[reading] = [row["correct"] for row in rows]
        for reading, outcomes in correct.items():
            lead = "" if reading == ours else paired_difference(correct[ours], outcomes).percent("+")
            lines.append((f"{distance:,}", len(jobs), reading, proportion(outcomes).percent(), lead))
    return table(["Tokens after the answer", "Questions", "Model", "Accuracy, %", f"Lead of {ours}"], lines)


def _costs(runner: Runner, models: dict[str, Any], data: ReportData) -> str:
    def measure(jobs: list[list[int]]) -> list[Row]:
        for name in ("teacher", "converted"):
            cost(models[name], jobs[0][:16], 2)  # first-use checks
        return [{name: cost(models[name], jobs[0], TIMED_TOKENS) for name in ("teacher", "converted")}]

    (row,) = runner.collect(
        "speed", {digest(data.timed): data.timed}, measure
    )  # one job, so that nothing runs beside it
    lines = [
        (name, f"{row[name]['prefill']:,.0f}", f"{row[name]['decode']:,.1f}", f"{row[name]['bytes'] / 1e6:,.1f}")
        for name in ("teacher", "converted")
    ]
    return table([f"At {len(data.timed):,} tokens", "Prefill, tokens/s", "Decode, tokens/s", "State, MB"], lines)


@dataclass(frozen=True)
class ReportPlan:
    """What the report measures. Where no text or questions are given, they come from the held-out text.

    Args:
        stretches: how many stretches of text are scored for perplexity.
        counts: for each distance of the answer in tokens, how many questions are asked there.
        text: documents for perplexity.
        questions: a file of context, question and answers.
        encoding: of that file.
    """

    stretches: int
    counts: Mapping[int, int]
    text: Iterable[str] | None = None
    questions: str | None = None
    encoding: str = "utf-8-sig"


def distill_and_report(distillation: Distillation, plan: ReportPlan, destination: Path) -> str:
    """Saves the model in `destination`, and returns its report. The report's data is checked before any training."""
    teacher = distillation.teacher
    tokenizer = distillation.tokenizer
    asked = _questions(distillation, plan)
    text = "\n\n".join(distillation.held_out if plan.text is None else plan.text)
    data = ReportData.prepare(teacher, tokenizer, text, plan.stretches, asked, plan.counts)
    model = distillation.run(destination, digest(distillation.documents))
    return write_report(destination / "report", teacher, model, tokenizer, data, distillation.preset.repeats)


def _questions(distillation: Distillation, plan: ReportPlan) -> list[Question]:
    if plan.questions:
        return read_questions(plan.questions, plan.encoding)
    examples = Examples(distillation.held_out, distillation.tokenizer, distillation.recipe.length)
    made = examples.questions(2 * max(plan.counts.values()))
    return [Question(str(i), context, question, [answer]) for i, (context, question, answer) in enumerate(made)]
