"""What `sft` does to a prompt before training, so that the model is trained on what it will read."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from transformers import PreTrainedModel

from read_twice.configuration.base import slots_of
from read_twice.data.questions import Question
from read_twice.generation.plan import copies_of_prompt
from read_twice.selection.budget import Budget
from read_twice.selection.shorten import shorten
from read_twice.selection.words import FUNCTION_WORDS, spelled_words, words_of

LOST = "an answer that selection did not keep, which teaches the model to invent"

# For some questions, each one's prompt and those of its answers that the prompt still holds.
QuestionPrompts = Callable[[Sequence[Question]], Sequence[tuple[list[int], list[str]]]]


@dataclass(frozen=True)
class Reading:
    """`questions` puts the records that have a `context`. With `keeps_lost`, no example is left out."""

    model: PreTrainedModel
    questions: QuestionPrompts
    keeps_lost: bool = False

    def selected(self, prompt: list[int], answer: list[int]) -> tuple[list[int], bool]:
        """The prompt as `generate` would read it, and whether that has lost what the answer took from it.

        That is a name or a number, or else most of the words that they shared.
        """
        slots = slots_of(self.model.config)
        if slots is None or (budget := Budget(slots, copies_of_prompt(self.model, {}))).fits(len(prompt)):
            return prompt, False
        selector = self.model.get_decoder().selector()
        (short,) = shorten([prompt], selector, budget)
        whole, kept = (set(words_of(selector.vocabulary.describe(ids))) - FUNCTION_WORDS for ids in (prompt, short.ids))
        tokens = selector.vocabulary.describe(answer)
        taken = [word for word in spelled_words(tokens) if word.hash in whole]
        lost = [word for word in taken if word.hash not in kept]
        has_lost_a_fact = any((w.is_name and w.start) or tokens[w.start].text.strip().isdigit() for w in lost)
        return short.ids, has_lost_a_fact or 2 * len(lost) > len(taken)
