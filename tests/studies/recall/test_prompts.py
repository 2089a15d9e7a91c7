"""The ways to ask a question."""

import pytest
from helpers import byte_tokenizer

from read_twice import jrt_prompt
from read_twice.studies.recall.prompts import WAYS, Item, prompt
from read_twice.text.frame import Framer
from read_twice.text.questions import Question


def test_each_way_changes_one_thing():
    tokenizer = byte_tokenizer(chat=True)
    item, *others = (Item.asking(Question(c, f"{c}{c} {c}.", f"{c}?", [c * 2]), True) for c in "ab")
    found = {name: prompt(item, way, [item, *others], tokenizer) for name, way in WAYS.items()}
    assert found["default"] == found["left_pad"] == found["saved"] == "aa a.\n\na?"
    assert (found["question_first"], found["repeated"]) == ("a? aa a.\n\na?", "aa a.\naa a.\n\na?")
    assert (found["filler"], found["four_passes"].count("aa a.")) == ("bb b.\naa a.\n\na?", 4)
    assert found["few_shot"] == "bb b.\n\nb? bb\n\n" * 2 + "aa a.\n\na?"
    framer = Framer(tokenizer)
    for name, layout in (("jrt", "question_first"), ("saved_twice", "context_first")):
        expected = jrt_prompt(tokenizer, "aa a.", "a?", layout=layout)["input_ids"][0].tolist()
        opening = [token for piece in framer.opening(found[name][:5]) for token in piece]
        assert list(framer.whole(found[name])) == opening + framer.sequel(found[name][5:]) == expected
    assert framer.whole("<|end|>").count(257) == framer.whole("x").count(257)
    with pytest.raises(ValueError, match="lack the answer"):
        prompt(item, WAYS["filler"], [item], tokenizer)
