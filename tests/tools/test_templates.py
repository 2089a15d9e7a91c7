"""What the chat templates that TRL ships write for a call passes our grammar to its end token, and is read back."""

import datetime
import enum
import functools
import warnings
from typing import Annotated, Literal

import pytest
from helpers import byte_tokenizer
from pydantic import BaseModel, Field
from tool_helpers import benchmark, can_write

from read_twice import Call, SchemaLogitsProcessor
from read_twice.text.messages import read_messages
from read_twice.text.reasoning import split_reasoning
from read_twice.text.tool_definitions import in_json_schema
from read_twice.tools.caller import ToolPrompt, ToolReply, checked_tools
from read_twice.tools.grammar import ANY_TEXT, Grammar, lexicon_of
from read_twice.tools.own_template import EMPTY_THOUGHT, OPEN_THOUGHT
from read_twice.tools.prompts import TEMPLATE, ToolPrompter, usual_style

pytest.importorskip("trl", reason="the templates are TRL's")
FUZZ = benchmark("grammar_fuzz")
TEMPLATES = {name: text for name, text in FUZZ.trl_templates().items() if "tools" in text}
# A template for training differs from its original only in what it marks.
ORIGINALS = [name for name in TEMPLATES if not name.endswith("_training")]
UNSUPPORTED = {"inkling": "Inkling", "minicpm5": "MiniCPM 5", "muse": "Muse"}
UNESCAPED = ("lfm2_2_5", "lfm2_2_5_v2", "lfm2_2_5_vl_v2")  # they put quotes around any string, whatever it holds


class Size(enum.Enum):
    SMALL = "small"
    LARGE = "4410"


class Stop(BaseModel):
    town: str
    nights: int | None = None


def plan_trip(
    day: datetime.date,
    size: Size,
    stops: list[Stop],
    note: str | None = None,
    code: str | None = None,
    insured: bool = False,
    budget: Annotated[float, Field(gt=0)] = 1.0,
    unit: Literal["km", "mi"] = "km",
):
    """Plans a trip."""


ZOD = {
    "$schema": "http://json-schema.org/draft-07/schema#",
    "type": "object",
    "properties": {
        "email": {"type": "string", "format": "email", "pattern": r"^(?!\.)(?!.*\.\.)[a-z.]+@[a-z]+\.[a-z]{2,}$"},
        "copy": {"$ref": "#/properties/email"},
        "seats": {"type": "integer", "minimum": -9007199254740991, "maximum": 9007199254740991},
        "labels": {"type": "object", "propertyNames": {"type": "string"}, "additionalProperties": {"type": "string"}},
        "title": {"type": ["string", "null"], "maxLength": 20},
    },
    "required": ["email"],
    "additionalProperties": False,
}
MCP = {"type": "object", "properties": {"path": {"type": "string"}}, "required": ["path"], "additionalProperties": True}
TOOLS = checked_tools(
    [
        plan_trip,
        {"name": "invite", "description": "Invites.", "parameters": ZOD, "strict": True},
        {"name": "files-write", "description": "Writes.", "inputSchema": MCP},
        {"name": "ping", "description": "Pings.", "inputSchema": {"type": "object", "properties": {}}},
    ]
)


def steps(name):
    """Two steps' calls. Their arguments are in another order than the schemas'."""
    note = "São Paulo" if name in UNESCAPED else 'It\'s "São"\n<b>\\'
    stops = [{"town": "Hull", "nights": None}, {"town": "Rye"}]
    trip = {"size": "4410", "day": "2027-03-09", "note": note, "stops": stops, "code": None, "insured": True}
    guest = {"email": "kim@example.org", "seats": 2, "copy": "a@b.de", "labels": {"k": "v"}, "title": "12"}
    return [
        [Call("plan_trip", trip | {"budget": 1.5}), Call("ping", {})],
        [Call("invite", guest), Call("files-write", {"path": "7", "mode": 420})],
    ]


@functools.cache
def prompter_of(name):
    tokenizer = FUZZ.tokenizer_for(TEMPLATES[name])
    return ToolPrompter(tokenizer, usual_style(tokenizer))


def written(prompter, messages):
    """What the template writes for the last message up to the token that ends it, after any thought that is open."""
    template = prompter.template
    shown, tools = template._placed(template._shown(messages, TOOLS, 1), [*map(in_json_schema, TOOLS)])
    prompt = template.renderer.render(shown[:-1], tools, template.variables, is_prompt=True)
    whole = template.renderer.render(shown, tools, template.variables)
    if not whole.startswith(prompt):
        prompt = OPEN_THOUGHT.sub("", EMPTY_THOUGHT.sub("", prompt))
    assert whole.startswith(prompt)
    ids = prompter.guard.encode(whole[len(prompt) :])
    text = prompter.tokenizer.decode(ids[: next((n for n, token in enumerate(ids) if token in prompter.ends), None)])
    has_to_close = prompter.open_reasoning and "</think>" not in text
    return "</think>" + text if has_to_close else text


def read_back(prompter, rules, text):
    assert can_write(prompter.tokenizer, prompter.ends, rules, text), text
    answer = split_reasoning(prompter.open_reasoning + text)[1].lstrip()
    reply = ToolPrompt([], TOOLS, None).read(prompter.format, answer, True, prompter.guard.special)
    assert reply.is_finished
    return reply


@pytest.mark.parametrize("name", ORIGINALS)
def test_a_template_is_followed_through_two_steps_or_refused_by_name(name):
    prompter = prompter_of(name)
    if prompter.style != TEMPLATE:
        assert name.startswith(("deepseekv3", "olmo3_think")), "it should show tools"
        return
    if family := next((family for start, family in UNSUPPORTED.items() if name.startswith(start)), None):
        with pytest.raises(ValueError, match=f"{family}'s notation.*--style primed"):
            SchemaLogitsProcessor(prompter.tokenizer, tools=TOOLS)
        return
    grammar = Grammar(lexicon_of(prompter.tokenizer, prompter.ends))
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        rules = grammar.finish(prompter.format.grammar(grammar, TOOLS, False, ANY_TEXT), prompter.open_reasoning)
    assert all("looks ahead" in str(warning.message) for warning in said)
    opening = [{"role": "system", "content": "Be exact."}, {"role": "user", "content": "Go."}]
    history = list(opening)
    for calls in steps(name):
        for made in [calls] if prompter.format.between else [calls[:1], calls[1:]]:
            message = ToolReply(made, "", []).as_message()
            text = written(prompter, read_messages([opening[1], message], "messages"))
            assert read_back(prompter, rules, text).calls == made
            history += [message, *({"role": "tool", "content": f"Result of {call.name}"} for call in made)]
        prompt = prompter.tokenizer.decode(prompter.prompt(TOOLS, read_messages(history, "messages")))
        assert all(part in prompt for part in ("Be exact.", "Hull", f"Result of {calls[-1].name}"))
    text = written(prompter, [opening[1], {"role": "assistant", "content": "Today it is done."}])
    assert read_back(prompter, rules, text).text.strip() == "Today it is done."


def test_openais_long_ids_do_for_mistral():
    call = {"id": "call_abcdefghijklmnop", "type": "function", "function": {"name": "ping", "arguments": "{}"}}
    step = [{"role": "assistant", "tool_calls": [call]}, {"role": "tool", "tool_call_id": call["id"], "content": "7"}]
    prompter = prompter_of("mistral_7b_v0_3")
    prompt = prompter.prompt(TOOLS, read_messages([{"role": "user", "content": "Go."}, *step], "messages"))
    assert '[TOOL_RESULTS] {"content": 7' in prompter.tokenizer.decode(prompt)


def test_gpt_oss_may_reason_and_then_name_the_channel_first():
    prompter = prompter_of("gptoss")
    grammar = Grammar(lexicon_of(prompter.tokenizer, prompter.ends))
    rules = grammar.finish(prompter.format.grammar(grammar, TOOLS[-1:], False, ANY_TEXT))
    thought = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"
    for text, expected in (
        ("<|channel|>commentary to=functions.ping <|constrain|>json<|message|>{}", ("", [Call("ping", {})])),
        ("<|channel|>final<|message|>to be", ("to be", [])),
    ):
        assert can_write(prompter.tokenizer, prompter.ends, rules, thought + text)
        assert prompter.format.parse(split_reasoning(thought + text)[1], TOOLS)[:2] == expected


def asking_for(sign):
    tokenizer = byte_tokenizer()
    tokenizer.chat_template = (
        f"{{% if tools %}}{{{{ tools | tojson }}}} Write {sign}{{% endif %}}"
        "{% for m in messages %}<|start|>{{ m.role }}:{{ m.content }}<|end|>{% endfor %}"
        "{% if add_generation_prompt %}<|start|>assistant:{% endif %}"
    )
    return tokenizer


@pytest.mark.parametrize(
    ("sign", "text"),
    [
        (
            "<tool_call>\n{'arguments': ..., 'name': ...}",
            '<tool_call>\n{"arguments": {"path": "a"}, "name": "files-write"}\n</tool_call>',
        ),
        ("<|tool_call|>", '<|tool_call|>[{"name": "files-write", "arguments": {"path": "a"}}]'),
    ],
    ids=["Falcon-H1", "Granite 3.3"],
)
def test_a_template_that_only_asks_for_calls_gets_its_models_format(sign, text):
    tokenizer = asking_for(sign)
    processor = SchemaLogitsProcessor(tokenizer, tools=TOOLS[2:])
    assert can_write(tokenizer, [tokenizer.eos_token_id], processor._grammar.finish(processor._reply), text)
    assert processor.calls(text) == [Call("files-write", {"path": "a"})]


def test_a_small_share_of_the_fuzz():
    outcomes = [outcome for _, _, outcome, _ in FUZZ.fuzz(range(45))]
    assert "INVALID" not in outcomes
    assert outcomes.count("valid") > 25
