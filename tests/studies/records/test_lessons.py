"""What a model is shown in training is what it is asked later, and each loss gets the right tokens."""

import math
from random import Random

import pytest
import torch
from helpers import close
from record_helpers import copying_tokenizer, lexicon

from read_twice import jrt_prompt
from read_twice.runtime.labels import IGNORE
from read_twice.studies.records.collator import MASKED, LessonCollator
from read_twice.studies.records.invented import Field, Record
from read_twice.studies.records.lessons import Curriculum, RecordLessons, record_lesson
from read_twice.studies.records.recipe import RECIPE
from read_twice.studies.records.training import hint_loss, new_copying_model

RECORD = Record("Meta-Version: 2.1\nVersion: rc-7", [Field("Meta-Version", "2.1", 14), Field("Version", "rc-7", 27)])


def text_where(lesson, flags):
    return copying_tokenizer().decode([token for token, flag in zip(lesson.input_ids, flags, strict=True) if flag])


def some_lessons(has_encoder):
    invent = RecordLessons(copying_tokenizer(), lexicon(), Curriculum(), has_encoder)
    return [invent(Random(seed), 0.9) for seed in range(4)]


@pytest.mark.parametrize("repeats", [1, 2])
def test_a_lesson_is_jrt_prompt_followed_by_the_value(repeats):
    tokenizer = copying_tokenizer()
    lesson = record_lesson(tokenizer, RECORD, RECORD.fields[1:], repeats, has_hints=True)
    prompt = jrt_prompt(tokenizer, RECORD.text, "Version?", cue="Version:", repeats=repeats).input_ids[0].tolist()
    assert lesson.input_ids[: len(prompt)] == prompt
    assert lesson.labels == [IGNORE] * len(prompt) + lesson.input_ids[len(prompt) :]
    assert tokenizer.decode(lesson.input_ids[len(prompt) :]) == "rc-7" + tokenizer.eos_token


def test_hints_mark_the_values_of_the_last_copy():
    lesson = record_lesson(copying_tokenizer(), RECORD, RECORD.fields[1:], 2, has_hints=True)
    assert text_where(lesson, [hint == 1 for hint in lesson.hints]) == "rc-7"
    assert text_where(lesson, [hint == 0 for hint in lesson.hints]) == "2.1"
    assert "Version?" in copying_tokenizer().decode(lesson.input_ids[: lesson.hints.index(0)])


def test_a_causal_model_gets_no_hint_before_it_has_read_the_question():
    plan = Curriculum(twice_until=0.0, twice_share=0.0)
    lesson = RecordLessons(copying_tokenizer(), lexicon(), plan, has_encoder=False)(Random(0), 0.9)
    assert set(lesson.hints) == {IGNORE}


@pytest.mark.parametrize("line", ["Key: {}", "key={}", "key = {}", '  "key": "{}",'])
def test_a_value_is_cut_alike_in_every_notation(line):
    tokenizer = copying_tokenizer()
    value = "the license (>= 2.34), works"
    assert "|".join(tokenizer.tokenize(value)) in "|".join(tokenizer.tokenize(line.format(value)))


def test_masking_hides_only_prompt_tokens_that_the_answer_does_not_need():
    lessons = some_lessons(has_encoder=True)
    config = new_copying_model(RECIPE.compared["jrt-masked"], copying_tokenizer(), 0).config
    batch = LessonCollator(config, MASKED)([lessons])
    ids = torch.tensor([[token for lesson in lessons for token in lesson.input_ids]])
    hints = torch.tensor([[hint for lesson in lessons for hint in lesson.hints]])
    is_masked = batch["input_ids"] != ids
    assert 0.1 < is_masked.float().mean() < 0.2
    assert torch.equal(batch["mlm_targets"], ids.masked_fill(~is_masked, IGNORE))
    assert not (is_masked & ((hints == 1) | (batch["labels"] != IGNORE))).any()


@pytest.mark.parametrize("name", ["jrt-plain", "based", "gated-ssm", "transformer"])
def test_a_batch_has_the_loss_of_its_lessons_alone(name):
    model = new_copying_model(RECIPE.compared[name], copying_tokenizer(), 0)
    lessons = some_lessons(has_encoder=name == "jrt-plain")
    counts = [sum(label != IGNORE for label in lesson.labels) for lesson in lessons]
    alone = [model(torch.tensor([own.input_ids]), labels=torch.tensor([own.labels])).loss for own in lessons]
    expected = sum(loss * count for loss, count in zip(alone, counts, strict=True)) / sum(counts)
    close(model(**LessonCollator(model.config, None)([lessons])).loss, expected)


def test_the_hint_weighs_its_two_kinds_alike():
    hidden = torch.tensor([[[0.0], [-50.0], [-50.0], [-50.0], [9.0]]])
    assert hint_loss(hidden, torch.tensor([[1, 0, 0, 0, IGNORE]])).item() == pytest.approx(math.log(2) / 2)
