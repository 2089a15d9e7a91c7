"""The formats of conversations, which all give the same messages and tools."""

import datetime
import functools
import json

import pytest
from chat_helpers import AREA, ASK, CALL, USES_AREA, calling, said, shared

from read_twice.text.conversations import read_conversation

AS_TEXT = CALL | {"arguments": '{"side": 3}'}
NINE = said("assistant", "Nine.")
GLAIVE_SYSTEM = "You have access to the following functions. Use them if required -"
GLAIVE_CALL = """<functioncall> {"name": "area", "arguments": '{"side": 3}'} <|endoftext|>"""
HERMES_REST = ("tool", "<tool_response>\n9\n</tool_response>\n", "gpt", "Nine.")
SAME_CONVERSATION = {
    "arguments as text": USES_AREA | {"messages": [ASK, calling(AS_TEXT), said("tool", 9), NINE]},
    "columns as text": {name: json.dumps(value) for name, value in USES_AREA.items()},
    "wrapped tools": USES_AREA | {"tools": [{"type": "function", "function": AREA}]},
    "bare table": USES_AREA | {"tools": [AREA | {"parameters": {"side": {"type": "integer"}}}]},
    "older OpenAI": {
        "functions": [AREA],
        "messages": [ASK, {"role": "assistant", "function_call": AS_TEXT}, said("function", "9"), NINE],
    },
    "parts": USES_AREA
    | {
        "messages": [
            said("User", [{"type": "text", "text": "Side "}, {"type": "input_text", "text": "3?"}]),
            calling(CALL, weight=1),
            said("tool", [{"type": "text", "text": "9"}]),
            said("assistant", None, refusal="Nine."),
        ]
    },
    "exported from Arrow": USES_AREA
    | {"messages": [ASK, calling(CALL | {"arguments": {"side": 3.0, "other": None}}), said("tool", "9"), NINE]},
    "LLaMA-Factory": shared("human", "Side 3?", "function_call", json.dumps(CALL), "observation", "9", "gpt", "Nine.")
    | {"tools": json.dumps([AREA]), "system": ""},
    "Hermes": shared(
        "system", f"<tools>{[AREA]}</tools>", "human", "Side 3?", "gpt", f"<tool_call>{CALL}</tool_call>", *HERMES_REST
    ),
    "Glaive": {
        "system": f"SYSTEM: {GLAIVE_SYSTEM}\n{json.dumps(AREA, indent=4)}\n",
        "chat": f"USER: Side 3?\n\n\nASSISTANT: {GLAIVE_CALL}\n\n\nFUNCTION RESPONSE: 9\n\n\n"
        "ASSISTANT: Nine. <|endoftext|>",
    },
    "prompt and completion": {"tools": [AREA], "prompt": [ASK], "completion": USES_AREA["messages"][1:]},
}


@pytest.mark.parametrize("name", SAME_CONVERSATION)
def test_every_spelling_gives_the_same_conversation(name):
    found = read_conversation(SAME_CONVERSATION[name]).with_tags_read()
    messages = [message for message in found.messages if message["role"] != "system"]
    assert json.dumps(messages) == json.dumps([ASK, calling(CALL) | {"content": ""}, said("tool", "9"), NINE])
    assert found.tools == [AREA]
    assert not found.unread
    assert "area" not in found.messages[0]["content"]


def test_a_question_without_a_context_is_a_chat_unless_its_context_is_blank():
    record = {"question": "How many?", "answer": "2 * 3 = 6.\n#### 6"}
    assert read_conversation(record).messages == [said("user", "How many?"), said("assistant", record["answer"])]
    with pytest.raises(ValueError, match="A record needs"):
        read_conversation(record | {"context": " "})


def test_alpaca_has_a_system_text_and_a_history():
    record = {"instruction": "Add.", "input": "1, 2", "output": "3", "system": "Be brief.", "history": [["Hi", "Yo"]]}
    found = read_conversation(record | {"id": 7})
    assert [tuple(message.values()) for message in found.messages] == [
        ("system", "Be brief."), ("user", "Hi"), ("assistant", "Yo"), ("user", "Add.\n1, 2"), ("assistant", "3"),
    ]  # fmt: skip
    assert found.unread == ("id",)


def test_a_completion_with_a_system_text_is_a_chat():
    record = {"prompt": "a", "completion": "b"}
    assert read_conversation(record).is_plain
    assert not read_conversation(record | {"system": "c"}).is_plain


@pytest.mark.parametrize("arguments", [{"arguments": None}, {"arguments": ""}, {"arguments": "null"}, {}])
def test_a_call_may_leave_out_its_arguments(arguments):
    reply = read_conversation({"messages": [ASK, calling({"name": "off"} | arguments)]}).messages[1]
    assert reply["tool_calls"][0]["function"] == {"name": "off", "arguments": {}}


def test_a_null_for_a_declared_parameter_is_kept():
    reply = calling(CALL | {"arguments": {"side": None}})
    assert (
        read_conversation({"tools": [AREA], "messages": [ASK, reply]}).messages[1]["tool_calls"] == reply["tool_calls"]
    )


def test_a_parameter_may_be_named_properties():
    table = {"properties": {"type": "str"}, "type": {"type": "str, optional"}}
    (tool,) = read_conversation(USES_AREA | {"tools": [AREA | {"parameters": table}]}).tools
    assert tool["parameters"] == {"type": "object", "properties": table, "required": ["properties"]}


def test_results_follow_the_order_of_their_calls():
    reply = said("assistant", None, tool_calls=[{"id": name, "function": CALL} for name in "ab"])
    results = [said("tool", name, tool_call_id=name) for name in "ba"]
    assert [m["content"] for m in read_conversation({"messages": [ASK, reply, *results]}).messages[2:]] == ["a", "b"]


def test_tags_inside_reasoning_or_an_argument_are_text():
    call, thought = {"name": "say", "arguments": {"text": "x</tool_call>y"}}, "<think>Use <tool_call>.</think>"
    record = shared("human", "Hi", "gpt", f"{thought}<tool_call>{json.dumps(call)}</tool_call>\n<tool_call>{CALL}")
    assert read_conversation(record).with_tags_read().messages[1] == calling(call, CALL) | {"content": thought}


DEEP = functools.reduce(lambda inner, _: [inner], range(150), [])


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"prompt": None, "completion": "b"}, "^`prompt` must not be null or empty"),
        ({"prompt": "a", "chosen": "b", "rejected": "c"}, "pair of preferences"),
        ({"instruction": "a", "output": "b", "history": ["c"]}, "`history` must be a list of"),
        ({"instruction": "a", "output": "b", "images": ["c.png"]}, "only text"),
        ({"messages": [said("user", [{"type": "image_url", "image_url": {}}])]}, "Message 1 .* 'image_url'"),
        ({"messages": [ASK, said("assistant", "a", weight=0.5)]}, "Message 2 .* `weight` must be 0 or 1"),
        ({"messages": [ASK, calling(CALL | {"arguments": '{"side": '})]}, "`arguments` of the call to area is cut"),
        ({"messages": [ASK, calling({"name": "area", "side": 3})]}, "its side inside `arguments`"),
        ({"messages": [ASK, calling(CALL | {"arguments": {"day": datetime.date.min}})]}, "Store it as text"),
        ({"messages": [ASK, calling(CALL | {"arguments": {"a": DEEP}})]}, "nested more than 100"),
        ({"messages": [said("user", "\ud83d")]}, "surrogate"),
        ({"messages": [ASK] * 2001}, "more than 2000 messages"),
        (USES_AREA | {"tools": [{"type": "web_search"}]}, "needs a `name`"),
        (shared("human", "Hi", "gpt", "<tool_call>area(3)</tool_call>"), "<tool_call> is cut short or is not JSON"),
    ],
)
def test_what_cannot_be_used_is_named(record, message):
    with pytest.raises(ValueError, match=message):
        read_conversation(record).with_tags_read()
