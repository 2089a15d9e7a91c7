"""Parsing calls."""

import pytest

from read_twice.tools.calls import Call, parse_calls


@pytest.mark.parametrize(
    "output",
    [
        "```\n[a.b(x=-2 * 3)]```",
        "a.b(7, x=-6)",
        '{"name": "a.b", "arguments": {"x": -6}}',
        '```json\n[{"name": "a.b", "parameters": {"x": -6}}]\n```',
        '<tool_call>\n{"function": {"name": "a.b", "arguments": "{\\"x\\": -6}"}}\n</tool_call>',
    ],
)
def test_forms_of_one_call(output):
    assert parse_calls(output) == [Call("a.b", {"x": -6})]


@pytest.mark.parametrize(
    "output",
    [
        "[f(x=1), 2]",
        "[f(x=9**9**9**9)]",
        "[f(x='a' * 10**12)]",
        "[f(x=1 / 0)]",
        "[f(x={[]: 1})]",
        "[f(x=\0)]",
        '{"name": "f", "x": 1}',
        "[f(x=" + "[" * 9000 + "]" * 9000 + ")]",
        "[f(x=" + "-" * 90000 + "1)]",
        "[f(x='" + "a" * 200000 + "')]",
    ],
    ids=lambda output: repr(output[:20]),
)
def test_other_outputs_are_malformed(output):
    assert parse_calls(output) is None


def test_nothing_is_executed(tmp_path):
    (call,) = parse_calls(f"[f(x=open({str(tmp_path / 'made')!r}, 'w'))]")
    assert call.arguments["x"].startswith("open(")
    assert not (tmp_path / "made").exists()


def test_a_json_call_may_leave_out_its_arguments():
    assert parse_calls('{"name": "f"}') == parse_calls('{"name": "f", "arguments": null}') == [("f", {})]
    assert parse_calls('{"name": "Ann", "age": 3}') is None
