"""Invented records and calls say what their answers claim."""

import re
from random import Random

import jsonschema
import pytest
from record_helpers import lexicon

from read_twice.studies.records.invented import invent_record
from read_twice.studies.records.invented_calls import invent_exchange
from read_twice.studies.records.lexicon import Lexicon
from read_twice.tools.prompts import calls_of


@pytest.mark.parametrize("variety", [0.0, 0.5, 1.0])
def test_a_field_that_can_be_asked_for_stands_once_before_its_value(variety):
    rng = Random(0)
    for _ in range(200):
        record = invent_record(rng, lexicon(), rng.randint(1, 20), variety, clutter=0.3)
        assert record.fields
        assert len({field.name for field in record.fields}) == len(record.fields)
        for name, value, start in record.fields:
            assert record.text[start:].startswith(value)
            assert re.search(rf'(^|\n) *"?{re.escape(name)}"?(: | ?= ?)"?$', record.text[:start])


def test_records_come_in_every_notation():
    rng = Random(0)
    texts = [invent_record(rng, lexicon(), 4, clutter=0.3).text for _ in range(400)]
    for notation in (r"^\w+: \S", r"^\w+=", r"^\w+ = ", r'^  "\w+": "', r"^  - \w+$"):
        assert any(re.search(notation, text, re.MULTILINE) for text in texts), notation


def test_an_invented_call_fits_its_tool_and_takes_its_values_from_the_request():
    rng = Random(0)
    places = set()
    for _ in range(100):
        tools, (request, reply) = invent_exchange(rng, lexicon(), 3, 5, 1.0)
        (call,) = calls_of(reply)
        (place,) = [index for index, tool in enumerate(tools) if tool["name"] == call.name]
        places.add(place)
        jsonschema.validate(call.arguments, tools[place]["parameters"] | {"additionalProperties": False})
        for given in call.arguments.values():
            for value in given if isinstance(given, list) else [given]:
                assert value is True or str(value) in request["content"]
    assert places == {0, 1, 2}


@pytest.mark.parametrize("text", ["", "one two three " * 1000, "один два три"])
def test_text_with_too_few_words_is_refused(text):
    with pytest.raises(ValueError, match="Give more text"):
        Lexicon([text])
