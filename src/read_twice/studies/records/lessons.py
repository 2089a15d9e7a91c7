"""The training steps of a model that fills in fields. Each is invented from its number, so a run resumes exactly."""

from collections.abc import Callable
from dataclasses import dataclass
from random import Random
from typing import NamedTuple

from torch.utils.data import Dataset
from transformers import PreTrainedTokenizerFast

from read_twice.runtime.labels import IGNORE
from read_twice.studies.records.invented import Field, Record, invent_record
from read_twice.studies.records.lexicon import Lexicon
from read_twice.support.checks import require
from read_twice.text.prompt import LAYOUTS, prompt_text

FIRST_FIELDS = 4  # at most, before records grow
ASKED_BLINDLY = 3  # fields, of a model that reads the record before any question. Each teaches it what to store.


@dataclass(frozen=True)
class Curriculum:
    """Records start short and plain, since a model finds the asked field only after it has learned that on easy ones.

    Points in the run are shares of its steps.

    Attributes:
        steps: of the optimiser.
        tokens_per_step: lessons are added to a step until it has this many.
        asks_all_until: until here, every field of a record is asked for.
        varying: between these points, `invent_record`'s `variety` rises from 0 to 1.
        growing: between these, records grow to `most_fields` and `clutter`.
        most_fields: see above.
        clutter: see above.
        twice_until: until here, a causal model reads every prompt twice.
        twice_share: of its prompts afterwards.
    """

    steps: int = 2400
    tokens_per_step: int = 1024
    asks_all_until: float = 0.3
    varying: tuple[float, float] = (0.3, 0.6)
    growing: tuple[float, float] = (0.45, 0.85)
    most_fields: int = 16
    clutter: float = 0.2
    twice_until: float = 0.33
    twice_share: float = 0.5

    def __post_init__(self) -> None:
        require(min(self.steps, self.tokens_per_step) >= 1, "`steps` and `tokens_per_step` must be at least 1.")
        require(self.most_fields >= FIRST_FIELDS, f"`most_fields` must be at least {FIRST_FIELDS}.")


class Lesson(NamedTuple):
    """One example. Each list has an entry for each token.

    Attributes:
        input_ids: a prompt, and then answers.
        labels: IGNORE except in an answer.
        hints: 1 in the value that is asked for, 0 in the other values, and IGNORE elsewhere.
    """

    input_ids: list[int]
    labels: list[int]
    hints: list[int]


def ramp(progress: float, start: float, end: float) -> float:
    """Rises from 0 at `start` to 1 at `end`."""
    if progress >= end:
        return 1.0
    return 0.0 if progress <= start else (progress - start) / (end - start)


def field_prompt(record: str, field: str, repeats: int) -> str:
    """The text that `jrt_prompt(tokenizer, record, f"{field}?", cue=f"{field}:", repeats=repeats)` encodes."""
    return prompt_text(record, f"{field}?", f"{field}:", repeats, LAYOUTS[0])


def record_lesson(
    tokenizer: PreTrainedTokenizerFast, record: Record, asked: list[Field], repeats: int, has_hints: bool
) -> Lesson:
    """Asks for the first field in a prompt, and for any others after its answer. Hints mark the record's last copy.

    No space opens an answer. Its first token then follows the name as closely as the value's does in the record.
    """
    backend = tokenizer.backend_tokenizer
    prompt = field_prompt(record.text, asked[0].name, repeats)
    encoded = backend.encode(prompt)
    ids = encoded.ids
    labels = [IGNORE] * len(ids)
    hints = [IGNORE] * len(ids)
    last_copy = prompt.rindex(record.text)
    for field in record.fields if has_hints else ():
        start = last_copy + field.start
        first = encoded.char_to_token(start)
        end = encoded.char_to_token(start + len(field.value) - 1) + 1
        hints[first:end] = [int(field == asked[0])] * (end - first)
    for index, field in enumerate(asked):
        question = backend.encode(f"\n\n{field.name}?\n{field.name}:").ids if index else []
        answer = [*backend.encode(field.value).ids, tokenizer.eos_token_id]
        ids += question + answer
        labels += [IGNORE] * len(question) + answer
    return Lesson(ids, labels, hints + [IGNORE] * (len(ids) - len(hints)))


@dataclass(frozen=True)
class RecordLessons:
    """Invents one lesson for a point of the curriculum. A model with an encoder always reads once."""

    tokenizer: PreTrainedTokenizerFast
    lexicon: Lexicon
    curriculum: Curriculum
    has_encoder: bool

    def __call__(self, rng: Random, progress: float) -> Lesson:
        plan = self.curriculum
        growth = ramp(progress, *plan.growing)
        most_fields = FIRST_FIELDS + round(growth**1.5 * (plan.most_fields - FIRST_FIELDS))
        variety = ramp(progress, *plan.varying)
        record = invent_record(rng, self.lexicon, rng.randint(2, most_fields), variety, growth * plan.clutter)
        reads_twice = not self.has_encoder and (progress < plan.twice_until or rng.random() < plan.twice_share)
        knows_the_question = reads_twice or self.has_encoder
        shuffled = rng.sample(record.fields, len(record.fields))
        if progress < plan.asks_all_until:
            asked = shuffled
        elif knows_the_question:  # a long value teaches more
            asked = rng.choices(record.fields, [len(field.value) + 5 for field in record.fields])
        else:
            asked = shuffled[:ASKED_BLINDLY]
        return record_lesson(self.tokenizer, record, asked, 2 if reads_twice else 1, knows_the_question)


class Steps(Dataset[list[Lesson]]):
    """Item n holds the lessons of step n. `invent` takes a generator and the share of the steps that is done."""

    def __init__(self, invent: Callable[[Random, float], Lesson], steps: int, tokens_per_step: int, seed: int) -> None:
        self.invent = invent
        self.steps = steps
        self.tokens_per_step = tokens_per_step
        self.seed = seed

    def __len__(self) -> int:
        return self.steps

    def __getitem__(self, step: int) -> list[Lesson]:
        rng = Random(f"{self.seed} {self.steps} {step}")
        lessons: list[Lesson] = []
        tokens = 0
        while tokens < self.tokens_per_step:
            lessons.append(self.invent(rng, step / self.steps))
            tokens += len(lessons[-1].input_ids)
        return lessons
