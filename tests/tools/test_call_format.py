"""One `CallFormat` writes, parses and constrains, in each template's notation and in ours."""

import pytest
from helpers import byte_tokenizer
from tool_helpers import names_allow
from tool_templates import TEMPLATES, tool_tokenizer

from read_twice.tools.call_format import ONE_A_LINE, PYTHON_LIST
from read_twice.tools.calls import Call
from read_twice.tools.grammar import ANY_TEXT, Grammar, lexicon_of
from read_twice.tools.own_template import own_template
from read_twice.tools.prompts import Prompting, ToolPrompter

TOKENIZER = byte_tokenizer()
LEXICON = lexicon_of(TOKENIZER, [TOKENIZER.eos_token_id])
FORMATS = {name: own_template(tool_tokenizer(name)).format for name in TEMPLATES} | {
    "ours": ONE_A_LINE,
    "list": PYTHON_LIST,
}
EACH_FORMAT = pytest.mark.parametrize("form", FORMATS.values(), ids=FORMATS)
POINT = {"type": "object", "properties": {"x": {"type": "integer", "maximum": 9}}, "required": ["x"]}
PARAMETERS = {
    "label": {"type": "string"},
    "size": {"type": "number"},
    "fill": {"type": "boolean"},
    "unit": {"type": "string", "enum": ["cm", "in"]},
    "at": {"type": "array", "items": {"$ref": "#/$defs/Point"}, "maxItems": 2},
}
TOOLS = [
    {
        "name": "plot",
        "parameters": {"type": "object", "properties": PARAMETERS, "required": ["size"], "$defs": {"Point": POINT}},
    },
    {"name": "plot.clear"},
]
CALLS = [
    Call("plot", {"label": 'é ")] {b}', "size": 1.5, "fill": True, "unit": "in"}),
    Call("plot.clear", {}),
    Call("plot", {"size": 7}),
]


def grammar_of(form, is_single=False, words=None):
    grammar = Grammar(LEXICON)
    return grammar.finish(form.grammar(grammar, TOOLS, is_single, words))


def accepts(grammar, text):
    from llguidance import LLMatcher

    matcher, ids = LLMatcher(LEXICON.backend, grammar, log_level=0), TOKENIZER.encode(text, add_special_tokens=False)
    return matcher.try_consume_tokens(ids) == len(ids) and matcher.is_accepting()


@EACH_FORMAT
def test_what_it_writes_it_allows_and_reads_back(form):
    text = form.write(CALLS)
    assert accepts(grammar_of(form), text)
    assert form.parse(text, TOOLS) == ("", CALLS, True)
    assert not accepts(grammar_of(form, is_single=True), text)
    for wrong in (Call("plot", {}), Call("plo", {}), Call("plot", {"size": "a"}), Call("plot", {"size": 1, "more": 1})):
        assert not accepts(grammar_of(form), form.write([wrong]))
    assert (accepts(grammar_of(form), "Hello."), accepts(grammar_of(form, words=ANY_TEXT), "Hello.")) == (False, True)


@EACH_FORMAT
def test_a_reply_cut_anywhere_gives_only_whole_calls(form):
    text = form.write(CALLS)
    found = [form.parse(text[:end], TOOLS).calls for end in range(len(text) + 1)]
    assert all(calls == CALLS[: len(calls)] for calls in found)
    assert sorted(set(map(len, found))) == [0, 1, 2, 3]


@pytest.mark.parametrize(
    ("text", "is_allowed"),
    [
        ("[go(a=(1, 2), b=')] stop(', anything=[{}]), math.sum()]<|end|>", True),
        ("[math.sum_all(x=1)]", False),
        ("[go(a=1), stop()]", False),
        ("[go(a=1)<|end|>", False),
    ],
)
def test_a_grammar_of_names_leaves_the_arguments_free(text, is_allowed):
    assert names_allow(ToolPrompter(byte_tokenizer(), Prompting("json")), text, ["go", "math.sum"]) == is_allowed
