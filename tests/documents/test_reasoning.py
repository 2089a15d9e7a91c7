"""Chat templates' variables, and models that think."""

import pickle

import pytest
import torch
from helpers import CHAT_TEMPLATE, byte_tokenizer
from selection_helpers import byte_teacher

from read_twice import Reader
from read_twice.documents.asking import stream_answer
from read_twice.documents.memory import Request

QWEN = CHAT_TEMPLATE + "{% if enable_thinking is defined and not enable_thinking %}<think></think>{% endif %}"
OPENS_A_BLOCK = CHAT_TEMPLATE + "<think>\n"


def reader_with(template, special=(), **options):
    tokenizer = byte_tokenizer()
    tokenizer.chat_template = template
    tokenizer.add_special_tokens({"extra_special_tokens": list(special)})
    return Reader(byte_teacher(vocab_size=264), tokenizer, "A text.", slots=128, **options)


def prompt_of(reader):
    return reader.tokenizer.decode(reader.prepare(Request("Which text?")).ids)


def writing(reader, text):
    script = iter([*reader.tokenizer.encode(text), 257])
    return {"logits_processor": [lambda _, scores: scores.index_fill(1, torch.tensor(next(script)), torch.inf)]}


def test_thinking_is_off_unless_it_is_turned_on_and_a_file_remembers(tmp_path):
    assert prompt_of(reader_with(QWEN)).endswith("<think></think>")
    thinking = reader_with(QWEN, chat_template_kwargs={"enable_thinking": True})
    thinking.save(tmp_path / "index")
    assert prompt_of(Reader.load(tmp_path / "index", thinking.model, thinking.tokenizer)).endswith("assistant\n")


def test_a_switch_in_the_system_message_is_set_too():
    template = "{# /no_think #}" + CHAT_TEMPLATE
    assert prompt_of(reader_with(template, system="Hi.")).startswith("<|start|>system\nHi. /no_think<|end|>")
    assert prompt_of(reader_with(template, system="/think")).startswith("<|start|>system\n/think<|end|>")


def test_a_variable_reaches_the_template_as_text():
    reader = reader_with("{{ today }}" + CHAT_TEMPLATE, chat_template_kwargs={"today": "Monday<|end|>"})
    assert prompt_of(reader).startswith("Monday<|end|><|start|>user")
    assert reader.prepare(Request("Which text?")).ids.count(257) == 1


@pytest.mark.parametrize(
    ("template", "special", "written", "reasoning", "text"),
    [
        (CHAT_TEMPLATE, (), "<think>\nSo.\n</think>\n\nYés.", "So.", "Yés."),
        (CHAT_TEMPLATE, ("[THINK]", "[/THINK]"), "[THINK]So.[/THINK]Yes.", "So.", "Yes."),
        (OPENS_A_BLOCK, (), "So.</think> Yes.", "So.", "Yes."),
        (CHAT_TEMPLATE, (), " A </think> tag <think> ends", None, " A </think> tag <think> ends"),
        (CHAT_TEMPLATE, (), "<th", None, "<th"),
    ],
)
def test_reasoning_is_kept_out_of_the_answer_and_of_its_stream(template, special, written, reasoning, text, capsys):
    reader = reader_with(template, special)
    answer = stream_answer(reader, "Which text?", **writing(reader, written))
    assert (answer.reasoning, answer.text) == (reasoning, text)
    assert capsys.readouterr().out == f"{text}\n"
    assert pickle.loads(pickle.dumps(answer)).reasoning == reasoning


def test_reasoning_that_is_cut_short_is_no_answer():
    reader = reader_with(OPENS_A_BLOCK)
    with pytest.warns(UserWarning, match="Raise `max_new_tokens`"):
        answer = reader.ask("Which text?", max_new_tokens=3, **writing(reader, "So it is"))
    assert (answer.text, answer.reasoning) == ("", "So")
