"""Asking, and judging an answer."""

import pytest
from helpers import byte_tokenizer, tiny_teacher
from hybrid_models import FAMILIES, text_hybrid
from study_helpers import FACTS

from read_twice.studies.recall import evaluation
from read_twice.studies.recall.run import own_task
from read_twice.studies.runner import Runner
from read_twice.text.questions import Question


def test_an_echo_is_five_words_of_the_prompt():
    text = "The owl is grey, and it flies. What is the owl?"
    verdicts = [
        evaluation.repeats_prompt(x, text) for x in (" owl is GREY and it sings", "owl is grey", "wl is grey and it")
    ]
    assert verdicts == [True, False, False]


TOKENIZER = byte_tokenizer(chat=True)
QUESTIONS = [Question(**fact) for fact in FACTS[:2]]
TASK = own_task(QUESTIONS, TOKENIZER, is_chat=True, context_length=None, distance=None, limit=None)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_hybrids_saved_state_answers_as_a_fresh_prompt_for_fewer_tokens(family, tmp_path, monkeypatch):
    monkeypatch.setattr(evaluation, "ANSWER_TOKENS", 4)
    model = text_hybrid(family, max_position_embeddings=32)  # a study may go past the trained length
    evaluator = evaluation.Evaluator(model, TOKENIZER, Runner(tmp_path, {}), batch_size=2)
    evaluator.check("saved", TASK)
    for saved, fresh in zip(*(evaluator.run("facts", TASK, way) for way in ("saved", "default")), strict=True):
        assert saved["output"] == fresh["output"] != ""
        assert saved["tokens"] < fresh["tokens"] - 20


def test_a_model_without_a_state_cannot_save_one():
    with pytest.raises(ValueError, match=r"`saved` needs one of these: JRT, .* falcon_h1"):
        evaluation.Evaluator(tiny_teacher("llama"), TOKENIZER, None, 1).check("saved", TASK)
