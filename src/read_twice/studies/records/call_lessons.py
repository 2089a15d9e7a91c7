"""Lessons in calling invented tools, in the prompts that `Toolbox` and the tool study use."""

from collections.abc import Callable
from dataclasses import dataclass
from random import Random

from transformers import PreTrainedTokenizerFast

from read_twice.runtime.labels import IGNORE
from read_twice.studies.records.invented_calls import invent_exchange
from read_twice.studies.records.lessons import Lesson, ramp
from read_twice.studies.records.lexicon import Lexicon
from read_twice.tools.prompts import BRIEF, Prompting, ToolPrompter

PROMPTING = Prompting(BRIEF)


@dataclass(frozen=True)
class CallCurriculum:
    """A pool starts as one terse tool, and grows.

    Attributes:
        share: of the lessons are calls. The others go on with records.
        growing: the shares of the run's steps between which descriptions lengthen and parameters are added.
        most_parameters: of a tool, in the end.
        pool_weights: how often a pool has one tool, two tools and so on, in the end.
    """

    share: float = 0.8
    growing: tuple[float, float] = (0.0, 0.5)
    most_parameters: int = 5
    pool_weights: tuple[float, ...] = (12.0, 3.0, 1.0, 1.0)


class CallLessons:
    """Invents one lesson for a point of the curriculum. `others` invents those that are no calls."""

    def __init__(
        self,
        tokenizer: PreTrainedTokenizerFast,
        lexicon: Lexicon,
        curriculum: CallCurriculum,
        others: Callable[[Random, float], Lesson],
    ) -> None:
        self.prompter = ToolPrompter(tokenizer, PROMPTING)
        self.lexicon = lexicon
        self.curriculum = curriculum
        self.others = others

    def __call__(self, rng: Random, progress: float) -> Lesson:
        plan = self.curriculum
        if rng.random() >= plan.share:
            return self.others(rng, progress)
        growth = ramp(progress, *plan.growing)
        sizes = range(1, len(plan.pool_weights) + 1)
        pool_size = rng.choices(sizes, plan.pool_weights)[0] if rng.random() < growth else 1
        most_parameters = 2 + round(growth * (plan.most_parameters - 2))
        wordiness = growth * rng.random() ** 0.5
        exchange = invent_exchange(rng, self.lexicon, pool_size, most_parameters, wordiness)
        prompt, answer = self.prompter.example(exchange.tools, exchange.messages)
        ids = prompt + answer
        return Lesson(ids, [IGNORE] * len(prompt) + answer, [IGNORE] * len(ids))
