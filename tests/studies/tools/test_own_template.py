"""Tools and calls in a model's own chat template."""

import pytest
from chat_helpers import USES_AREA, calling, said
from helpers import byte_tokenizer
from tool_helpers import names_allow, tool
from tool_templates import TEMPLATES, tool_tokenizer

from read_twice.studies.tools.bfcl import Entry
from read_twice.studies.tools.checker import score
from read_twice.studies.tools.conversations import read_turns
from read_twice.studies.tools.overlap import Overlap
from read_twice.studies.tools.training_set import Sampling, TrainingData
from read_twice.tools.calls import Call, parse_calls
from read_twice.tools.own_template import has_own_template, own_template
from read_twice.tools.prompts import NO_CALL, Prompting, ToolPrompter

PLOT = tool("geo.plot", "Draws <|end|>", label="string", at="tuple", fill="boolean", size="float", style="dict")
ARGUMENTS = {"label": "5", "at": [1, 2], "fill": True, "size": 0.5, "style": {"name": "bold"}}
OVERLAP = Overlap([Entry("0", "Something quite different.", [tool("other")], [])])


def examples(tokenizer, records, **options):
    turns, listed = read_turns(("here", record) for record in records)
    sampling = Sampling(Prompting("template"), **options)
    found, dropped = TrainingData(turns, listed, OVERLAP).examples(tokenizer, sampling, 0)
    rows = [found[index].values() for index in range(len(found))]
    return [(ids[labels < 0].tolist(), tokenizer.decode(ids[labels >= 0])) for ids, labels in rows], dropped


@pytest.mark.parametrize("notation", TEMPLATES)
def test_what_is_taught_follows_the_prompt_of_the_evaluation_and_scores_as_right(notation):
    tokenizer, call = tool_tokenizer(notation), {"name": "geo.plot", "arguments": ARGUMENTS}
    [(prompt, answer)], _ = examples(
        tokenizer, [{"tools": [PLOT], "messages": [said("user", "Go"), calling(call, call)]}]
    )
    assert prompt == ToolPrompter(tokenizer, Prompting("template")).prompt([PLOT], [said("user", "Go")])
    shown = tokenizer.decode(prompt)
    assert all(f'"type": "{kind}"' in shown for kind in ("object", "array", "number"))
    assert '"dict"' not in shown
    assert prompt.count(257) == 1 + (notation == "list")
    assert shown.count("<think>") == shown.count("</think>")

    opening = {"elements": "<tool_call>\n<function=geo.plot>", "list": '<TOOLCALL>[{"name"'}
    assert answer.startswith(opening.get(notation, '<tool_call>\n{"name"'))
    assert answer.endswith("><|end|>")
    key = {name: [value] for name, value in ARGUMENTS.items()} | {"style": [{"name": ["bold"]}]}
    entry = Entry("0", "Go", [PLOT], [Call("geo.plot", key)] * 2)
    assert score(entry, answer.removesuffix("<|end|>"), ["geo.plot"])["correct"]

    def allows(text, pool):
        return names_allow(ToolPrompter(tokenizer, Prompting("template")), text, pool)

    assert allows(answer, ["geo.plot", "geo.plots"])
    assert not allows(answer, ["geo.plots"])
    assert not allows(answer, ["geo"])
    assert not allows("geo.plots".join(answer.rsplit("geo.plot", 1)), ["geo.plot"])


def test_a_conversation_keeps_its_messages_and_a_reply_its_words():
    tokenizer, tools = tool_tokenizer(), USES_AREA["tools"]
    again = [*USES_AREA["messages"], said("user", "And 4?"), calling({"name": "area", "arguments": {"side": "4"}})]
    chats = [again, [said("user", "Hi"), said("assistant", "<think>Hm</think>Which side?")]]
    records = [{"tools": tools, "messages": chat} for chat in chats] + [{"tools": tools, "query": "No", "answers": []}]
    (_, (prompt, answer), *replies), _ = examples(tokenizer, records, renamed=1.0)
    [(name, arguments)] = parse_calls(answer)
    assert name != "area"
    assert arguments == {"side": 4}
    assert tokenizer.decode(prompt).count(f'"{name}"') == 2
    assert "<|start|>tool:9<|end|>\n<|start|>assistant:Nine.<|end|>\n" in tokenizer.decode(prompt)
    assert [answer for _, answer in replies] == ["Which side?<|end|>", f"{NO_CALL}<|end|>"]

    tokenizer.chat_template = TEMPLATES["json"].replace("in messages", "in messages if m.role != 'tool'")
    kept, dropped = examples(tokenizer, records[:1])
    assert len(kept) == 1
    assert "1 of 2 turns, for what the chat template refuses or leaves out" in dropped


def test_repeats_show_the_tools_and_the_request_again():
    tokenizer = tool_tokenizer()
    shown = tokenizer.decode(ToolPrompter(tokenizer, Prompting("template", 2)).prompt([PLOT], [said("user", "Go?")]))
    assert [part.count("geo.plot") for part in shown.split("Go?")] == [1, 1, 0]


def test_a_template_without_tools_is_refused_and_one_that_always_thinks_is_noticed():
    assert not has_own_template(byte_tokenizer())
    with pytest.raises(ValueError, match="--style json"):
        own_template(byte_tokenizer(chat=True))
    tokenizer = tool_tokenizer("elements")
    assert own_template(tokenizer).opened_thought == ""
    tokenizer.chat_template = TEMPLATES["elements"].replace("not thinks", "false")
    assert own_template(tokenizer).opened_thought == "<think>"
