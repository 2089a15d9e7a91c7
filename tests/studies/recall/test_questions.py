"""Questions whose answers lie at a distance."""

import pytest
from helpers import byte_tokenizer, shared_file

from read_twice.studies.recall.prompts import at_distance
from read_twice.text.questions import contains, read_questions


@pytest.mark.parametrize("distance", [10, 900])
def test_answers_lie_at_the_chosen_distance(distance):
    questions = [q for q in read_questions(str(shared_file("recall/squad.jsonl"))) if q.context.isascii()][:40]
    placed = list(at_distance(questions, byte_tokenizer(), distance))
    assert len(placed) > 30
    for question in placed:
        assert question.context[:-distance].lower().endswith(question.answers[0].lower())
        assert not contains(question.context[-distance:] + "\n" + question.question, question.answers)
