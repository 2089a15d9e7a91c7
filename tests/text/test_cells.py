"""Lists and objects that were stored as text."""

import pytest

from read_twice.text.conversations import read_conversation
from read_twice.text.tables import MAX_PRINTED, decoded, from_arrow


@pytest.mark.parametrize(
    ("text", "value"),
    [
        (" ", None),
        ("""['a, b', "it's", None, -1.5e-3]""", ["a, b", "it's", None, -0.0015]),
        ("['a' 'b'\n 'c']", ["a", "b", "c"]),
        ("[np.str_('a'), np.int64(3)]", ["a", 3]),
        ("{'text': array(['a'], dtype=object), 'other': None}", {"text": ["a"]}),
        ("{'on': true, 'pair': (1, 2)}", {"on": True, "pair": [1, 2]}),
    ],
)
def test_text_is_read_as_json_python_or_numpy_wrote_it(text, value):
    assert decoded(text, "It") == value


@pytest.mark.parametrize(
    "text", ["['a' ... 'z']", "['a'", "[print(1)]", "[2**9]", "[" * 5000, "['" + "a" * MAX_PRINTED + "']"], ids=range(6)
)
def test_anything_else_is_refused_and_never_run(text):
    with pytest.raises(ValueError, match=r"^It is .*not JSON"):
        decoded(text, "It")


def test_a_null_that_a_call_meant_survives_arrow_and_whole_numbers_stay_whole():
    properties = {"to": {"type": ["string", "null"]}, "size": {"type": "number"}, "note": {"type": "string"}}
    arguments = {"to": None, "size": 7.0, "note": None, "of_another_tool": None}
    record = {
        "query": "Go",
        "tools": [{"name": "go", "parameters": {"type": "object", "properties": properties}}],
        "answers": [{"name": "go", "arguments": arguments}],
    }
    (call,) = read_conversation(from_arrow(record)).messages[-1]["tool_calls"]
    assert repr(call["function"]["arguments"]) == "{'to': None, 'size': 7}"
