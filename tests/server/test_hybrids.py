"""A Qwen3.5 of the published layout and template, through `convert` and `serve`."""

import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import pytest
from helpers import byte_tokenizer
from hybrid_models import qwen_with_images
from server_helpers import chat, in_letters, serving, writing

from read_twice.cli.main import main
from read_twice.runtime.native_steps import NativeSteps

CALL = "<tool_call>\n<function=get_weather>\n<parameter=city>\nOslo\n</parameter>\n</function>\n</tool_call><|im_end|>"
WEATHER = {"name": "get_weather", "parameters": {"type": "object", "properties": {"city": {"type": "string"}}}}
STORY = " ".join(f"Locker {number} is on floor {number % 7}." for number in range(30))


@pytest.fixture(scope="module")
def tokenizer():
    template = Path(pytest.importorskip("trl").__file__).parent / "chat_templates" / "qwen3_5_nothink.jinja"
    tokenizer = byte_tokenizer()
    tokenizer.add_special_tokens({"eos_token": "<|im_end|>", "extra_special_tokens": ["<|im_start|>"]})
    tokenizer.chat_template = template.read_text("utf-8")
    return tokenizer


@pytest.fixture(scope="module")
def client(tokenizer, tmp_path_factory):
    folder = tmp_path_factory.mktemp("qwen")
    model = in_letters(qwen_with_images(eos_token_id=tokenizer.eos_token_id), tokenizer)
    for part in (model, tokenizer):
        part.save_pretrained(folder / "published")
    (folder / "published" / "preprocessor_config.json").write_text("{}")
    assert main(["convert", str(folder / "published"), str(folder / "int8"), "--quantize", "int8"]) == 0
    with serving(folder / "int8") as client:
        yield client


def test_a_chats_next_turn_reads_only_what_is_new(client):
    """The template takes the empty thought out of an earlier turn, so the first prompt is no start of the second."""
    with mock.patch.object(NativeSteps, "read", autospec=True, side_effect=NativeSteps.read) as steps:
        first = chat(client, STORY)
    assert (len(first.text), steps.call_count) == (6, 5)
    second = chat(client, STORY, first.text, "And locker 12?")
    assert second.cached >= len(STORY)


def test_answers_that_share_a_batch_are_those_given_alone(client):
    texts = [STORY[:length] for length in (9, 80, 300)]
    alone = [chat(client, text, max_tokens=40).text for text in texts]
    with ThreadPoolExecutor(3) as pool:
        assert [reply.text for reply in pool.map(lambda text: chat(client, text, max_tokens=40), texts)] == alone


def test_a_tool_is_called_in_the_templates_own_notation(client, tokenizer):
    with writing(tokenizer, CALL):
        reply = chat(client, "Weather in Oslo?", tools=[{"type": "function", "function": WEATHER}], max_tokens=200)
    assert [(name, json.loads(arguments)) for name, arguments in reply.calls] == [("get_weather", {"city": "Oslo"})]
