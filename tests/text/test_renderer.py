"""Chat templates: the spellings that they take, what they leave out, and where their turns end."""

import json
import re

import pytest
from chat_helpers import AREA, ASK, CALL, USES_AREA, WITH_CALLS, pairs, said, tokenizer_with
from helpers import CHAT_TEMPLATE, hub_tokenizer

from read_twice import DataCollatorForSFT
from read_twice.text.conversations import read_conversation
from read_twice.text.templates import set_chat_template
from read_twice.training.chats import AnswerEncoder

YES = said("assistant", "Yes")


def only(condition):
    return WITH_CALLS.replace("for m in messages", f"for m in messages if {condition}")


@pytest.mark.parametrize(
    ("template", "complaint"),
    [
        (None, "no chat template"),
        (CHAT_TEMPLATE, "leaves out the tools and the calls"),
        (WITH_CALLS.replace("tools or []", "[]"), "leaves out the tools"),
        (WITH_CALLS.replace("{{ c.function.arguments | tojson }}", ""), "leaves out the calls"),
        (only("m.role != 'tool'"), "leaves out the tools' results"),
        (only("m.role != 'system'"), "leaves out the system's text"),
        (only("m.role != 'tool' or raise_exception('No tools')"), "refuses the conversation (No tools)"),
        (WITH_CALLS.replace("%}assistant: ", "%}assistant: <think>"), "rewrites the text before it"),
    ],
    ids=range(8),
)
def test_a_template_that_loses_something_names_a_cure_that_works(template, complaint):
    tokenizer, record = tokenizer_with(template), USES_AREA | {"system": "Be brief."}
    with pytest.raises(ValueError, match=f"here:1: .*{re.escape(complaint)}") as error:
        pairs([record], tokenizer)
    set_chat_template(tokenizer, re.search(r"--chat-template ([\w-]+)", str(error.value))[1])
    (_, call), (prompt, reply) = pairs([record], tokenizer)
    assert call.startswith(f"<tool_call>{json.dumps(CALL)}</tool_call><|end|>")
    assert reply.startswith("Nine.<|end|>")
    assert all(prompt.count(text) == 1 for text in (json.dumps(AREA), "Be brief.", "<tool_response>9<"))


def test_the_cured_template_gives_generation_the_prompt_that_was_trained(tmp_path):
    tokenizer = hub_tokenizer("HuggingFaceTB/SmolLM2-135M-Instruct")
    own, chat = tokenizer.chat_template, tokenizer.apply_chat_template([ASK, YES], tokenize=False)
    try:
        with pytest.raises(ValueError, match="chat_template='with-tools'"):
            DataCollatorForSFT(tokenizer)([USES_AREA])
        DataCollatorForSFT(tokenizer, chat_template="with-tools")  # asking twice changes nothing
        batch = DataCollatorForSFT(tokenizer, chat_template="with-tools")([USES_AREA])
        tools = [{"type": "function", "function": AREA}]
        prompt = tokenizer.apply_chat_template([ASK], tools=tools, add_generation_prompt=True)["input_ids"]
        assert batch["input_ids"][0, batch["prefix_mask"][0]].tolist() == prompt
        assert tokenizer.decode(prompt).count("Of a square.") == 1
        assert tokenizer.apply_chat_template([ASK, YES], tokenize=False) == chat
    finally:
        tokenizer.chat_template = own


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("c.function.arguments | tojson", "c.function.arguments"),
        ("c.function.arguments | tojson", "'' + c.function.arguments"),
        ("c.function.", "c."),
        ("t.function | tojson", "{'name': t.name, 'description': t.description, 'parameters': t.parameters} | tojson"),
    ],
)
def test_a_template_gets_the_spelling_that_it_takes(old, new):
    expected = pairs([USES_AREA], tokenizer_with(WITH_CALLS))
    assert pairs([USES_AREA], tokenizer_with(WITH_CALLS.replace(old, new))) == expected


def test_developers_reasoning_and_options_reach_the_template():
    template = only("m.role != 'developer'").replace("{{ m.content }}", "{{ m.thinking }}{{ m.content }}{{ mark }}")
    messages = [said("developer", "Be brief"), ASK, YES | {"reasoning_content": "Hm. "}]
    record = {"messages": messages, "chat_template_kwargs": {"mark": "!"}}
    ((prompt, answer),) = pairs([record], tokenizer_with(template))
    assert prompt.startswith("system: Be brief!")
    assert answer == "Hm. Yes!<|end|>"
    with pytest.raises(ValueError, match="variables, not chat_template"):
        pairs([record | {"chat_template_kwargs": {"chat_template": "a"}}], tokenizer_with())


def test_a_template_may_come_from_a_file(tmp_path):
    tokenizer, path = tokenizer_with(None), tmp_path / "a.jinja"
    with pytest.raises(ValueError, match="with-tools, plain or a Jinja file"):
        set_chat_template(tokenizer, str(path))
    path.write_text("{% for")
    with pytest.raises(ValueError, match="cannot write"):
        set_chat_template(tokenizer, str(path))
    path.write_text(WITH_CALLS)
    set_chat_template(tokenizer, str(path))
    assert tokenizer.chat_template == WITH_CALLS


@pytest.mark.parametrize(
    ("template", "stops"),
    [
        (WITH_CALLS.replace("<|end|>", "<|pad|>"), {"<|pad|>"}),
        (WITH_CALLS.replace("<|end|>", "{{ '<|pad|>' if m.tool_calls else '<|end|>' }}"), {"<|pad|>", "<|end|>"}),
        (WITH_CALLS.replace("arguments | tojson }}", "arguments | tojson }}<|pad|>"), {"<|end|>"}),
    ],
    ids=["turn", "calls have their own", "not after one call of several"],
)
def test_the_tokens_that_end_answers_are_found(template, stops):
    encode = AnswerEncoder(tokenizer_with(template))
    encode(read_conversation(USES_AREA))
    assert set(encode.tokenizer.convert_ids_to_tokens(list(encode.stops))) == stops


def test_an_answer_always_holds_a_stop_that_the_model_knows():
    record = {"messages": [ASK, YES]}
    assert pairs([record], tokenizer_with(WITH_CALLS.replace("<|end|>", ";")))[0][1] == "Yes;<|end|>"
    tokenizer = tokenizer_with(WITH_CALLS.replace("<|end|>", "<|pad|>"))
    assert pairs([record], tokenizer, base_stops=[257])[0][1] == "Yes<|pad|><|end|>"
    assert pairs([record], tokenizer, base_stops=[257, 258])[0][1] == "Yes<|pad|>"
