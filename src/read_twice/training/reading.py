"""How `sft` puts questions about texts, so that the model is trained on what `Reader` will give it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from read_twice.data.questions import Question

LOST = "an answer that selection did not keep, which teaches the model to invent"
# For some questions, each one's prompt and those of its answers that the prompt still holds.
QuestionPrompts = Callable[[Sequence[Question]], Sequence[tuple[list[int], list[str]]]]


@dataclass(frozen=True)
class Reading:
    """`questions` puts the records that have a `context`. With `keeps_lost`, no example is left out."""

    questions: QuestionPrompts
    keeps_lost: bool = False
