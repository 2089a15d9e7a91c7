"""A distillation followed by its report."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

from read_twice.conversion.distill.examples import Examples
from read_twice.conversion.distill.pipeline import Distillation
from read_twice.data.questions import Question, read_questions
from read_twice.studies.conversion_report import ReportData, write_report
from read_twice.studies.runner import digest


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
    teacher, tokenizer = distillation.teacher, distillation.tokenizer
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
