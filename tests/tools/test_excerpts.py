"""Finding calls in what models write."""

import json
import time

import pytest

from read_twice.tools.calls import DEEPSEEK_BEGIN, DEEPSEEK_SEPARATOR, Call, parse_calls, write_calls

MARKUP = """x</tool_call> <think>[g(a=1)]</think>\r\n```json\n{"name": "g", "arguments": {}} it's [TOOL_CALLS] #)\\"""
CALLS = [Call("a.b", {"text": MARKUP, "n": 1}), Call("c", {})]


def each(form, separator=""):
    def write(calls):
        parts = [
            {"name": c.name, "arguments": json.dumps(c.arguments), "json": json.dumps(c._asdict())}
            | {"dict": repr(c._asdict()), "python": write_calls([c])[1:-1]}
            for c in calls
        ]
        return separator.join(form.format(**part) for part in parts)

    return write


def listed(calls):
    return json.dumps([call._asdict() for call in calls], indent=1)


def as_xml(calls):
    def elements(call):
        return "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in call.arguments.items())

    return "\n".join(f"<tool_call>\n<function={c.name}>\n{elements(c)}</function>\n</tool_call>" for c in calls)


FORMS = {
    "bfcl": write_calls,
    "lines": each("{python}", "\n"),
    "python fence": lambda calls: f"```python\n# The calls\n{write_calls(calls)}\n```",
    "a fence each": each("```tool_code\r\n{python}\r\n```", "\nAnd then:\n"),
    "json fence": lambda calls: f"```json\n{listed(calls)}\n```",
    "hermes": each("<tool_call>\n{json}\n</tool_call>", "\n"),
    "hermes in python": each("<tool_call>{dict}</tool_call>"),
    "a fence in tags": each("<tool_call>\n```json\n{json}\n```\n</tool_call>", "\n"),
    "llama": lambda calls: "<|python_tag|>" + each('{{"name": "{name}", "parameters": {arguments}}}', "; ")(calls),
    "llama tags": each("<function={name}>{arguments}</function>"),
    "llama 4": lambda calls: f"<|python_start|>{write_calls(calls)}<|python_end|>",
    "mistral": lambda calls: f"[TOOL_CALLS] {listed(calls)}",
    "newer mistral": each("[TOOL_CALLS]{name}[CALL_ID]a1B2c3D4e[ARGS]{arguments}"),
    "mistral without special tokens": each("{name}{arguments}"),
    "granite": lambda calls: f"<|tool_call|>{listed(calls)}",
    "granite 20b": each("<function_call> {json}", " "),
    "phi": lambda calls: f"functools{listed(calls)}",
    "deepseek": each(DEEPSEEK_BEGIN + "{name}" + DEEPSEEK_SEPARATOR + "{arguments}"),
    "gpt-oss": each("<|channel|>commentary to=functions.{name} <|constrain|>json<|message|>{arguments}<|call|>"),
    "openai": lambda calls: json.dumps({"tool_calls": [{"function": call._asdict()} for call in calls]}),
    "xml": as_xml,
}
SURROUNDINGS = [
    ("", ""),
    ("\t", "\r\n\t"),
    ("Sure, here's the call: ", "\nThat's all (I hope)."),
    ("I'll use `c()`, as in [the docs](x), in <tool_call> tags.\n\n", "<|im_end|>"),
    ("<think>\nPerhaps [g(a=1)], or <tool_call>{\n</think>\n\n", ""),
    ('Perhaps [g(a=1)] or {"name": "g", "arguments": {}}.\n</think>\n', ""),
    ("[THINK]g(a=1)[/THINK]", "</s>"),
    ("<|channel|>analysis<|message|>[g(a=1)]<|end|><|start|>assistant<|channel|>final<|message|>", ""),
]


@pytest.mark.parametrize("form", FORMS)
def test_calls_are_found_and_their_strings_are_left_alone(form):
    for before, after in SURROUNDINGS:
        for calls in (CALLS, CALLS[:1], CALLS[::-1]):
            output = before + FORMS[form](calls) + after
            assert parse_calls(output, {("a.b", "text")}) == calls, output


@pytest.mark.parametrize(
    ("output", "calls"),
    [
        ("<think>None fits.</think>\n[]", []),
        ("<think>Hm.</think>f('a')", [Call("f", {})]),
        ("It isn't [g(a= so\n</think>\n[f()]", [Call("f", {})]),
        ("I could use [g(a=1)].\n<tool_call>f(a=2)</tool_call>", [Call("f", {"a": 2})]),
        (f"<think>{'Hm. ' * 30_000}</think>[f()]", [Call("f", {})]),
        ("I would call f(a=1) here.", None),
        ("P(X=1) = 0.5, and E[f(x)] is 2.", None),
        ("```python\nimport plt\nplt.show()\n```", None),
        ('The record is {"name": "Ann", "age": 3}.', None),
        ("<think>I might write [f(a=1)]", None),
        ("<think>[f(a=1)]</think>No tool fits.", None),
        ("Sure: [f(a=1), g(b=", None),
        ("[f(a='[g(b=1)]", None),
        ('<tool_call>f(a=1)</tool_call>\n<tool_call>{"name": "g", "argu', None),
        ("<tool_call>oops</tool_call><tool_call>f(a=1)</tool_call>", None),
        ('{"name": "f", "arguments": {}}\n{"name": "g", "a": 1}\n{"name": "f", "arguments": {}}', None),
        ("<function=f><parameter=a>1", None),
    ],
    ids=lambda value: repr(value)[:40],
)
def test_drafts_mentions_and_broken_calls_are_no_calls(output, calls):
    assert parse_calls(output) == calls


@pytest.mark.parametrize(
    "piece", ["a", " ", "[", "[f(", '{"', "f(a=1) x ", "<think>", "</think>[f(", "```", "<tool_call> ", "<function=f>"]
)
def test_time_is_linear_in_the_length(piece):
    start = time.process_time()
    parse_calls("So " + piece * (120_000 // len(piece)))
    assert time.process_time() - start < 2  # a quadratic search takes minutes
