"""A grammar holds, or the request fails. What cannot be enforced is named, loosened alone, and checked afterwards."""

import datetime
import json
import warnings
from unittest import mock

import pytest
import torch
from helpers import byte_tokenizer, text_model
from selection_helpers import chat_ids
from tool_helpers import can_write
from tool_templates import tool_tokenizer

from read_twice import Call, SchemaLogitsProcessor
from read_twice.text.tool_definitions import read_tool
from read_twice.tools.caller import checked_tools
from read_twice.tools.schemas import enforceable, normalised, violation

TOKENIZER = byte_tokenizer(chat=True)
NUMBER = {"type": "integer"}
EMAIL = {"type": "string", "pattern": r"^(?!\.)[a-z.]+@[a-z]+$"}


def holding(required=("a",), **properties):
    return {"type": "object", "properties": properties, "required": list(required)}


def allows(text, *arguments, tokenizer=TOKENIZER, **options):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        processor = SchemaLogitsProcessor(tokenizer, *arguments, **options)
    ids = processor._prompter.guard.plain(text)
    return can_write(tokenizer, [tokenizer.eos_token_id], processor._grammar.finish(processor._reply), ids)


def generated(schema):
    ids = chat_ids("Hi")
    written = text_model("ssm").generate(
        ids, logits_processor=[SchemaLogitsProcessor(TOKENIZER, schema)], max_new_tokens=40
    )
    return written[0, ids.shape[1] :].tolist()


@pytest.mark.parametrize(
    ("part", "keyword", "right", "wrong"),
    [
        ({"type": "array", "items": NUMBER, "uniqueItems": True}, "uniqueItems", [1, 2], ["x"]),
        (EMAIL, "pattern", "kim@x", "kim"),
        ({"type": "string", "pattern": r"^(a)\1$", "maxLength": 2}, "pattern", "aa", "aaa"),
        ({"type": "string", "format": "path", "minLength": 2}, "format", "/x", "x"),
        ({"propertyNames": {"maxLength": 2}, "additionalProperties": NUMBER}, "propertyNames", {"k": 1}, {"k": "x"}),
        ({"oneOf": [NUMBER, {"type": "number"}]}, "oneOf", 1.5, "x"),
        ({"type": "integer", "multipleOf": 999983, "minimum": 1}, "multipleOf", 999983, 0),
    ],
)
def test_only_the_keyword_that_cannot_be_enforced_is_loosened(part, keyword, right, wrong):
    schema = holding(a={"type": "array", "items": holding(["b"], b=part)})
    with pytest.warns(UserWarning, match=rf"`{keyword}` of `a\[\].b` in f cannot be enforced \(.+\)") as said:
        enforceable(schema, "f")
    assert len(said) == 1
    assert [allows(json.dumps({"a": [{"b": value}]}), schema) for value in (right, wrong)] == [True, False]


def test_a_strict_tool_is_refused_by_field_but_may_have_a_pattern_or_a_format():
    unique = {"name": "f", "strict": True, "parameters": holding(a={"type": "array", "uniqueItems": True})}
    with pytest.raises(ValueError, match=r"`uniqueItems` of `a` in f.*`strict`"):
        checked_tools([unique])
    dated = {"name": "f", "strict": True, "parameters": holding(a={"type": "string", "format": "date"}, b=EMAIL)}
    text = "<tool_call>\n<function=f>\n<parameter=a>\n{}\n</parameter>\n</function>\n</tool_call>"
    options = {"tools": [dated], "tokenizer": tool_tokenizer("elements")}
    assert [allows(text.format(day), **options) for day in ("2027-03-09", "soon")] == [True, False]


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        ({"type": "object", "required": 5}, "`required` of f must be a list"),
        (holding(a={"type": "object", "properties": {"b": 3}}), "`a.b` in f must be an object"),
        (holding(a={"$ref": "#"}), "No value of `a` in f ends"),
        (holding(a={"$ref": "other.json"}), "`a` in f, other.json, is no part"),
        (holding(a={"type": "integer", "minimum": 2, "maximum": 1}), "No value is valid for `a`"),
        (holding(a={"description": "x" * 2**20}), "at most 1,048,576 characters"),
    ],
)
def test_a_schema_that_cannot_work_is_refused_by_field(schema, cause):
    with pytest.raises(ValueError, match=cause):
        SchemaLogitsProcessor(TOKENIZER, tools=[{"name": "f", "parameters": schema}])


@pytest.mark.parametrize(
    ("part", "more"),
    [
        ({"$ref": "#/properties/b"}, {}),
        ({"$ref": "#/definitions/a~1b%20c/items/0"}, {"definitions": {"a/b c": {"items": [NUMBER]}}}),
        ({"allOf": [{"$ref": "#count"}]}, {"$defs": {"x": NUMBER | {"$anchor": "count"}}}),
        ({"anyOf": [{"not": {}}, NUMBER]}, {}),
        (NUMBER | {"minimum": 0, "exclusiveMinimum": True, "nullable": True, "format": "int32"}, {}),
    ],
)
def test_references_and_older_drafts_are_enforced_whole(part, more):
    schema = holding(a=part, b=NUMBER) | more
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        enforceable(schema, "f")
    tools = [{"name": "f", "parameters": schema}]
    assert [allows(f"[f(a={value})]", tools=tools) for value in ("3", '"x"')] == [True, False]


@pytest.mark.parametrize("schema", [{"const": "a<|end|>b"}, {"enum": ["<|start|>"]}])
def test_a_value_that_spells_a_special_token_is_written_as_text(schema):
    *ids, end = generated(schema)
    assert (json.loads(TOKENIZER.decode(ids)), end) == (schema.get("const", "<|start|>"), TOKENIZER.eos_token_id)
    assert max(ids) < 256


def test_a_thousand_optional_properties_are_enforced():
    schema = holding([], **{f"p{n}": NUMBER for n in range(1000)})
    assert [allows(f'{{"p7": 1, "p990": {value}}}', schema) for value in ("2", "x")] == [True, False]


def test_an_error_of_the_matcher_never_opens_the_mask():
    schema = holding([], **{f"p{n}": NUMBER for n in range(100)})
    with mock.patch("read_twice.tools.grammar.MOST_ITEMS", 40), pytest.raises(ValueError, match="cannot be followed"):
        generated(schema)


def test_a_row_that_has_left_the_grammar_may_only_end():
    processor = SchemaLogitsProcessor(TOKENIZER, NUMBER)
    processor(torch.tensor([[1]]), torch.zeros(1, len(TOKENIZER)))
    scores = processor(torch.tensor([[1, *TOKENIZER.encode("x")]]), torch.zeros(1, len(TOKENIZER)))
    assert scores[0].isfinite().nonzero().flatten().tolist() == [TOKENIZER.eos_token_id]


def test_a_reply_that_breaks_a_loosened_keyword_is_an_error():
    twice = {"type": "array", "items": {"const": 1}, "minItems": 2, "maxItems": 2, "uniqueItems": True}
    with pytest.warns(UserWarning, match="uniqueItems"), pytest.raises(ValueError, match=r"not valid \(`a`: .*unique"):
        generated(holding(a=twice))


def test_escapes_are_read_and_a_number_that_overflows_is_an_error():
    tools = [{"name": "f", "parameters": holding([], a={"type": "string"}, b={"type": "number"})}]
    processor = SchemaLogitsProcessor(TOKENIZER, tools=tools)
    assert allows(r'[f(a="S\u00e3o")]', tools=tools)
    assert processor.calls(r'[f(a="S\u00e3o", b=1e-9)]') == [Call("f", {"a": "São", "b": 1e-9})]
    with pytest.raises(ValueError, match="too large"):
        processor.calls("[f(b=1e999)]")


def test_a_check_divides_exactly():
    tenths = normalised({"multipleOf": 0.1}, "f")
    assert (violation(0.3, tenths), violation(0.35, tenths)) == (None, "0.35 is no multiple of 0.1")


def test_a_function_is_described_by_its_types_and_its_docstring():
    def book(day: datetime.date, room: str = "a"):
        """Books a room.

        Args:
            room: Which one. (choices: ["a", "b"])
        """

    day = {"type": "string", "format": "date", "description": "day"}
    room = {"type": "string", "default": "a", "enum": ["a", "b"], "description": "Which one."}
    assert read_tool(book) == {
        "name": "book",
        "description": "Books a room.",
        "parameters": holding(["day"], day=day, room=room),
    }
    with pytest.raises(ValueError, match="`day` has no type"):
        read_tool(lambda day: None)
