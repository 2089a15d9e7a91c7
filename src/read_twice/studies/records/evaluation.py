"""Asks a model for the fields of records. An answer counts only if it is exactly the value."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from random import Random

from transformers import PreTrainedModel, PreTrainedTokenizerBase

from read_twice.documents.answers import continuations
from read_twice.studies.measures import identity
from read_twice.studies.records.invented import MAX_ANSWER, invent_record
from read_twice.studies.records.lessons import Curriculum, field_prompt
from read_twice.studies.records.lexicon import Lexicon
from read_twice.studies.records.real import Question
from read_twice.studies.runner import Row, Runner, digest

BATCH_SIZE = 32

Verdicts = dict[str, list[bool]]  # by the title of a set of questions


def fill_in(
    model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, questions: Sequence[Question], repeats: int = 1
) -> list[str]:
    """Returns the model's greedy answers, when it reads each record and question `repeats` times."""
    answers = []
    for start in range(0, len(questions), BATCH_SIZE):
        prompts = [field_prompt(asked.record, asked.field, repeats) for asked in questions[start : start + BATCH_SIZE]]
        answers += continuations(model, tokenizer, tokenizer(prompts).input_ids, MAX_ANSWER + 1)
    return answers


def invented_questions(lexicon: Lexicon, field_count: int, count: int) -> list[Question]:
    """Returns questions about new records of one length, which are as cluttered as the last ones of training."""
    rng = Random(f"evaluation {field_count}")
    questions = []
    for _ in range(count):
        record = invent_record(rng, lexicon, field_count, clutter=Curriculum.clutter)
        field = rng.choice(record.fields)
        questions.append(Question(record.text, field.name, field.value))
    return questions


def measure(
    folder: Path,
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    sets: Mapping[str, Sequence[Question]],
    repeats: int,
) -> Verdicts:
    """Asks every set's questions, and keeps the answers in `folder`, from which it resumes."""
    runner = Runner(folder, identity(model, tokenizer) | {"repeats": repeats})

    def ask(batch: list[Question]) -> list[Row]:
        answers = fill_in(model, tokenizer, batch, repeats)
        return [
            {"field": asked.field, "answer": asked.answer, "output": output}
            for asked, output in zip(batch, answers, strict=True)
        ]

    verdicts = {}
    for title, questions in sets.items():
        keys = [digest(asked) for asked in questions]
        by_length = sorted(zip(keys, questions, strict=True), key=lambda pair: len(pair[1].record))
        jobs = dict(by_length)
        rows = dict(zip(jobs, runner.collect(title, jobs, ask, BATCH_SIZE), strict=True))
        verdicts[title] = [rows[key]["output"] == rows[key]["answer"] for key in keys]
    return verdicts
