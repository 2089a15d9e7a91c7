"""`Toolbox` with tiny random models, so that only selection and the grammar can make a call right."""

import json
from pathlib import Path
from typing import Literal
from unittest import mock

import pytest
import torch
from helpers import byte_tokenizer, close, text_model
from hybrid_models import tiny_hybrid
from selection_helpers import byte_teacher, chat_ids, document, fact, question, selecting, tiny_embedder
from server_helpers import chat, said, serving
from tool_templates import tool_tokenizer
from transformers import AutoTokenizer

from read_twice import Call, SchemaLogitsProcessor, Toolbox
from read_twice.text.encoding import TextGuard
from read_twice.tools.caller import ToolCaller
from read_twice.tools.catalogue import JUDGING, likelihoods
from read_twice.tools.prompts import BRIEF, Prompting, ToolPrompter, record_style, usual_style

TOKENIZER = byte_tokenizer(chat=True)
THINGS = [f"{first}{second}" for first in ("ka", "lo", "mi", "nu", "po") for second in ("bar", "dex", "fin", "gum")]


def described(thing):
    parameters = {"type": "object", "properties": {"n": {"enum": [3]}}, "required": ["n"]}
    return {"name": f"count_{thing}", "description": f"Counts {thing}.", "parameters": parameters}


TOOLS = [{"type": "function", "function": described(thing)} for thing in THINGS]


def toolbox(tools=TOOLS, tokenizer=TOKENIZER, **options):
    return Toolbox(byte_teacher(), tokenizer, tools, **{"slots": 1024} | options)


def prompt_of(box, request, **options):
    """The text that the model reads, and the tools that it shows."""
    with mock.patch.object(ToolCaller, "answer", lambda caller, prompter, prompt, *_: prompt):
        prompt = box.call(request, **options)
    return TOKENIZER.decode(prompt.ids), [tool["name"].removeprefix("count_") for tool in prompt.shown]


def step(thing, result):
    call = {"id": "1", "type": "function", "function": {"name": f"count_{thing}", "arguments": '{"n": 3}'}}
    return [{"role": "assistant", "tool_calls": [call]}, {"role": "tool", "tool_call_id": "1", "content": result}]


@pytest.mark.parametrize(
    "build",
    [
        selecting,
        byte_teacher,
        lambda: text_model("jrt"),
        lambda: text_model("ssm"),
        lambda: tiny_hybrid("bamba", vocab_size=259),
    ],
)
def test_any_model_calls_the_tool_that_the_request_names(build):
    reply = Toolbox(build(), TOKENIZER, TOOLS, slots=384).call(
        "How many midex?", tool_choice="required", parallel=False
    )
    assert (reply.calls, reply.shown, reply.is_finished) == ([Call("count_midex", {"n": 3})], ["count_midex"], True)


@pytest.mark.parametrize("notation", ["json", "elements", "list", "unwritten"])
def test_a_template_with_calls_keeps_its_own_format(notation):
    box = toolbox(tokenizer=tool_tokenizer(notation))
    assert json.dumps(described("lofin")) in prompt_of(box, "How many lofin?")[0]
    assert box.call("Any?", tool_choice="count_lofin").calls == [Call("count_lofin", {"n": 3})]


def test_tools_may_be_mcps_or_typed_functions():
    def paint(colour: Literal["red"]):
        """Paints a wall."""

    mcp = {"name": "mow", "description": "Mows a lawn.", "inputSchema": described("x")["parameters"]}
    box, options = toolbox([paint, mcp]), {"tool_choice": "required", "parallel": False}
    assert box.call("Paint my wall", **options).calls == [Call("paint", {"colour": "red"})]
    assert box.call("Mow my lawn", **options).calls == [Call("mow", {"n": 3})]


def test_which_tools_are_shown():
    box = toolbox(slots=2000)
    assert prompt_of(box, "Hello, how are you?")[1] == []
    assert prompt_of(box, "How many pobar are there, and then how many kagum?")[1] == ["pobar", "kagum"]
    assert prompt_of(box, "How many pobar?", tool_choice="none")[1] == []
    assert len(prompt_of(box, "", tool_choice="required")[1]) >= 1
    assert prompt_of(toolbox(TOOLS[:3], slots=2000), "How many kabar?", show_all=True)[1] == THINGS[:3]
    assert prompt_of(box, [*said("How many pobar?", "Nine."), *said("And for 2020?")])[1] == ["pobar"]


def test_the_model_is_asked_only_what_an_embedder_leaves_open():
    box = toolbox([described("physician"), described("kabar"), described("kadex")], embedder=tiny_embedder())
    catalogues = box._caller.catalogues

    def choice(request, favourite):
        def judge(tools, _):
            return torch.tensor([30.0 * (tool["name"] == favourite) for tool in tools])

        found = catalogues.choose(box._tools, request, judge)
        return found.groups[0][0]["name"], found.fits

    with mock.patch.object(catalogues, "_scores", lambda *_: (scores.clone(), scores[:, :3].clone())):
        scores = torch.tensor([[0.3, 0.2, -0.5, 0, 0]])  # of kabar, kadex and physician, and of the background
        assert choice("Hm", "count_kadex") == ("count_kadex", True)
        assert choice("Hm", "chat") == choice("Hm", "count_physician") == ("count_kabar", False)
        scores = torch.tensor([[1.0, 0.2, 0, 0, 0]])
        assert choice("Hm", "count_kadex") == ("count_kabar", True)


def test_a_requests_likelihood_is_that_of_its_own_tokens():
    model = byte_teacher()
    shown = TOKENIZER.encode(f"{JUDGING}a: b\n\nRequest:")
    ids = torch.tensor([[*shown, *TOKENIZER.encode(" Go")]])
    loss = model(ids, labels=ids.masked_fill(torch.arange(ids.shape[1]) < len(shown), -100)).loss
    close(likelihoods(model, TextGuard(TOKENIZER), [{"name": "a", "description": "b"}], "Go"), -3 * loss[None])


def test_an_embedder_finds_a_tool_by_another_word():
    box = toolbox([*TOOLS, described("physician")], embedder=tiny_embedder())
    assert prompt_of(box, "doctor", tool_choice="required")[1] == ["physician"]


def test_each_step_of_a_loop_selects_again_and_keeps_the_latest_result():
    old = [message for _ in range(30) for message in said("An old remark.", "An old reply.")]
    messages = [
        {"role": "system", "content": "Be exact."},
        *old,
        *said("How many pobar are there, then how many kagum?"),
    ]
    box = toolbox()
    text, shown = prompt_of(box, messages + step("pobar", "Seventeen"))
    assert shown == ["kagum"]
    assert all(part in text for part in ("Be exact.", "Seventeen", "count_pobar(n=3)", "how many kagum?"))
    assert len(TOKENIZER.encode(text)) <= 1024
    assert prompt_of(box, messages + step("pobar", "17") + step("kagum", "4"))[1] == []


def test_a_long_result_is_a_document():
    messages = said(f"Look at pobar. {question('Hana')}") + step("pobar", document())
    with pytest.warns(UserWarning, match="only passages"):
        text, _ = prompt_of(toolbox(slots=512), messages)
    assert (fact("Hana") in text, fact("Abel") in text) == (True, False)


@pytest.mark.parametrize(
    ("tools", "options", "cause"),
    [
        ([], {}, "empty"),
        (TOOLS[:1] * 2, {}, "Two tools"),
        (TOOLS, {"tool_choice": "any"}, "name of a tool"),
        ([described("kabar") | {"description": "kabar " * 400}], {}, "more --slots"),
    ],
)
def test_what_cannot_work_is_refused(tools, options, cause):
    with pytest.raises(ValueError, match=cause):
        toolbox(tools).call("How many kabar?", **options)


def test_a_tuned_style_is_saved_and_the_server_reads_what_toolbox_reads(tmp_path):
    model, tokenizer = selecting(), byte_tokenizer(chat=True)
    tokenizer = type(tokenizer).from_pretrained(Path(tokenizer.save_pretrained(tmp_path)[0]).parent)
    record_style(tokenizer, Prompting(BRIEF))
    for part in (model, tokenizer):
        part.save_pretrained(tmp_path)
    box = Toolbox(model, AutoTokenizer.from_pretrained(tmp_path), TOOLS)
    with serving(tmp_path) as client:
        answer = chat(
            client, "How many nufin?", tools=TOOLS, tool_choice="required", parallel_tool_calls=False, max_tokens=40
        )
    assert (answer.calls, answer.finish) == ([("count_nufin", '{"n": 3}')], "tool_calls")
    text, _ = prompt_of(box, "How many nufin?")
    assert (answer.prompt, "book_table" in text) == (len(TOKENIZER.encode(text)), False)


def test_a_released_record_of_a_style_still_opens():
    tokenizer = byte_tokenizer(chat=True)
    saved = json.loads((Path(__file__).parents[1] / "released" / "tool_prompt.json").read_text())
    with mock.patch.dict(tokenizer.init_kwargs, saved):
        assert usual_style(tokenizer) == Prompting("brief", 2)
    with mock.patch.dict(tokenizer.init_kwargs, tool_prompt={"version": 2}), pytest.raises(ValueError, match="Upgrade"):
        usual_style(tokenizer)


def test_the_style_is_as_tuned_or_else_the_templates_or_else_ours(tmp_path):
    assert [usual_style(own).style for own in (tool_tokenizer(), TOKENIZER)] == ["template", "primed"]
    tokenizer = tool_tokenizer()
    tokenizer.name_or_path = str(tmp_path / "model")
    (tmp_path / "settings.json").write_text('{"prompting": {"style": "json", "repeats": 2}}')  # of a study's arm
    assert usual_style(tokenizer) == Prompting("json", 2)
    (tmp_path / "model").mkdir()
    (tmp_path / "model" / "training_run.json").write_text('{"settings": {"--style": "compact"}}')
    prompt = ToolPrompter(tokenizer, usual_style(tokenizer)).prompt([described("x")], said("Go"))
    assert "none fits.\ncount_x(n: any) Counts x.\n\nGo" in tokenizer.decode(prompt)


def test_plain_generate_can_be_held_to_a_schema_or_to_tools():
    model, ids = text_model("ssm"), chat_ids("Hi")
    as_json = SchemaLogitsProcessor(TOKENIZER, described("x")["parameters"])
    as_call = SchemaLogitsProcessor(TOKENIZER, tools=TOOLS[:1], parallel=False)
    for options in ({"num_beams": 2}, {"do_sample": True, "num_return_sequences": 2}):
        processor = SchemaLogitsProcessor(TOKENIZER, described("x")["parameters"])
        rows = model.generate(ids, logits_processor=[processor], max_new_tokens=30, **options)[:, ids.shape[1] :]
        assert all(json.loads(text) == {"n": 3} for text in TOKENIZER.batch_decode(rows, skip_special_tokens=True))
    written = model.generate(ids, logits_processor=[as_call], max_new_tokens=30)[0, ids.shape[1] :]
    assert as_call.calls(TOKENIZER.decode(written)) == [Call("count_kabar", {"n": 3})]
    model.generate(ids, logits_processor=[as_json], max_new_tokens=1)
    with pytest.raises(ValueError, match="a new one"):
        model.generate(chat_ids("Ho"), logits_processor=[as_json], max_new_tokens=1)


def test_the_opening_is_read_once_and_again_when_the_model_changes():
    model, opening = text_model("ssm"), list(range(30))
    split, rows = ToolCaller(model, TOKENIZER, None)._after_opening, [[*opening[:20], 70, 71], [*opening[:25], 72]]
    _, rests = split(opening, rows, {})
    assert rests == [row[20:] for row in rows]
    with mock.patch.object(model.model, "forward", side_effect=AssertionError):
        assert split(opening, rows, {})[0][0].get_seq_length() == 20
    assert split(opening, rows, {"repetition_penalty": 1.2}) == ([], rows)
    model.scale_decay(2.0)
    (second,), _ = split(opening, rows, {})
    with torch.no_grad():
        close(model(torch.tensor(rests[:1]), cache=second.copy()).logits, model(torch.tensor(rows[:1])).logits[:, 20:])
