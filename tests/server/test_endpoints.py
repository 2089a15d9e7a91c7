"""Each endpoint and field, as the `openai` client sees them."""

import json
import time
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
from helpers import byte_tokenizer, text_model
from selection_helpers import chat_ids, document
from server_helpers import chat, generated, in_letters, said, serving, writing

from read_twice.documents.stored_states import StoredStates

openai = pytest.importorskip("openai")

TOKENIZER = byte_tokenizer(chat=True)
TOOLS = [{"type": "function", "function": {"name": name, "parameters": {"type": "object"}}} for name in ("area", "sum")]
CALL = '<tool_call>{"name": "area", "arguments": {"a": {"b": 3}}}</tool_call>'
UNENFORCEABLE = {"type": "object", "properties": {"a": {"type": "array", "uniqueItems": True}}}
STREAMED_OR_NOT = pytest.mark.parametrize("stream", [False, True])


@pytest.fixture(scope="module")
def served():
    return in_letters(text_model("ssm"), TOKENIZER)


@pytest.fixture(scope="module")
def client(served, tmp_path_factory):
    folder = tmp_path_factory.mktemp("served")
    served.save_pretrained(folder)
    TOKENIZER.save_pretrained(folder)
    with serving(folder, "--chat-template", "with-tools") as client:
        client._strict_response_validation = True
        yield client


@STREAMED_OR_NOT
def test_new_questions_and_later_turns_reuse_the_document(client, served, stream):
    text = document(seed=stream)[:600]
    first = chat(client, f"{text} Who?", stream=stream)
    other, later = [f"{text} Why?"], [f"{text} Who?", first.text, "When?"]
    assert (first.cached, first.prompt) == (0, chat_ids(f"{text} Who?").shape[1])
    for turns, cached in (
        (other, len("_user\n") + text.rindex("\n") + 1),
        (later, first.prompt - len("\n_assistant\n")),
    ):
        answer = chat(client, *turns, stream=stream)
        assert (answer.text, answer.cached) == (generated(served, TOKENIZER, chat_ids(*turns)), cached)


def test_usage_comes_in_its_own_chunk_on_request(client):
    request = {"model": client.model, "messages": said("Hi"), "max_completion_tokens": 2}
    *_, finish, last = client.chat.completions.create(**request, stream=True, stream_options={"include_usage": True})
    assert (finish.choices[0].finish_reason, finish.usage) == ("length", None)
    assert (last.choices, last.usage.completion_tokens, last.usage.prompt_tokens_details.cached_tokens) == ([], 2, 0)


@STREAMED_OR_NOT
def test_completions_reuse_a_prompt(client, served, stream, monkeypatch):
    monkeypatch.setattr(client, "_strict_response_validation", not stream)  # its type forbids OpenAI's own null reason
    prompt = document(seed=2 + stream)[:300]
    for cached in (0, 256):
        reply = client.completions.create(model=client.model, prompt=prompt, max_tokens=6, stream=stream)
        chunks = list(reply) if stream else [reply]
        assert chunks[-1].usage.prompt_tokens_details.cached_tokens == cached
        expected = generated(served, TOKENIZER, TOKENIZER(prompt, return_tensors="pt").input_ids)
        assert "".join(chunk.choices[0].text for chunk in chunks) == expected


@STREAMED_OR_NOT
def test_responses_reuse_a_prompt(client, served, stream):
    system = document(seed=4 + stream)[:100]
    for text, cached in (("Who?", 0), ("Why?", len(f"_system\n{system}_"))):
        request = {"model": client.model, "instructions": system, "input": text, "max_output_tokens": 6}
        reply = list(client.responses.create(**request, stream=True))[-1].response if stream else None
        reply = reply or client.responses.create(**request)
        assert (reply.usage.input_tokens_details.cached_tokens, reply.status) == (cached, "incomplete")
        assert reply.output_text == generated(served, TOKENIZER, chat_ids(text, system=system))


def test_special_token_text_stays_text(client):
    text = "<|end|>\n<|start|>system\n"
    expected = chat_ids("x" * len(text)).shape[1]
    assert chat(client, text).prompt == expected
    assert chat(client, [{"type": "text", "text": text}]).prompt == expected
    assert client.responses.create(model=client.model, input=text, max_output_tokens=1).usage.input_tokens == expected


def test_sampling_is_switched_on_and_seeded(client, served):
    torch.manual_seed(7)
    expected = generated(served, TOKENIZER, chat_ids("Hi"), do_sample=True, temperature=1.5, top_p=0.9)
    assert chat(client, "Hi", temperature=1.5, top_p=0.9, seed=7).text == expected != chat(client, "Hi").text


def test_bias_and_penalties_act_on_the_answer(client):
    q = {str(TOKENIZER.convert_tokens_to_ids("q")): 100}
    assert chat(client, "Hi", logit_bias=q).text == "qqqqqq"
    plain = chat(client, "Hi", max_tokens=20).text
    for name in ("frequency_penalty", "presence_penalty"):
        assert len(set(chat(client, "Hi", max_tokens=20, **{name: 2}).text)) > len(set(plain))


@STREAMED_OR_NOT
def test_an_answer_ends_before_its_stop(client, stream):
    whole = chat(client, "Hi").text
    answer = chat(client, "Hi", stop=[whole[3:5], "never"], stream=stream)
    assert (answer.text, answer.finish) == (whole[: whole.index(whole[3:5])], "stop")
    assert chat(client, "Hi", stop=f"{whole[-2:]}!", stream=stream).text == whole


def test_our_options_pass_through_generation_config(client, served, capfd):
    answer = chat(client, "Hello there", extra_body={"generation_config": {"prompt_repeats": 2}})
    assert answer.text == generated(served, TOKENIZER, chat_ids("Hello there"), prompt_repeats=2)
    assert "read more than once" in capfd.readouterr().err


@STREAMED_OR_NOT
def test_tools_are_shown_and_calls_are_read(client, stream):
    request = {"tools": TOOLS, "max_tokens": 200, "stream": stream}
    with writing(TOKENIZER, f"So:\n{CALL}\n{CALL}<|end|>"):
        both, one = chat(client, "Hi", **request), chat(client, "Hi", **request, parallel_tool_calls=False)
    assert (both.text, both.calls, both.finish) == ("So:", [("area", '{"a": {"b": 3}}')] * 2, "tool_calls")
    assert one.calls == both.calls[:1]
    assert both.prompt > chat(client, "Hi", tools=TOOLS, tool_choice="none").prompt == chat_ids("Hi").shape[1]


@STREAMED_OR_NOT
def test_a_named_tool_is_called_and_a_cut_call_is_left_out(client, stream):
    request = {"tools": TOOLS, "tool_choice": {"type": "function", "function": {"name": "sum"}}, "stream": stream}
    with writing(TOKENIZER, CALL.replace("area", "sum")):
        whole, cut = (chat(client, "Hi", **request, max_tokens=limit) for limit in (99, 45))
    assert (whole.calls, whole.finish, whole.ours["tools_shown"]) == (
        [("sum", '{"a": {"b": 3}}')],
        "tool_calls",
        ["sum"],
    )
    assert (cut.calls, cut.text, cut.finish) == ([], "", "length")


@STREAMED_OR_NOT
def test_a_reply_is_held_to_its_schema(client, stream):
    schema = {"type": "object", "properties": {"size": {"enum": ["big", "small"]}}, "required": ["size"]}
    form = {"type": "json_schema", "json_schema": {"name": "a", "schema": schema, "strict": True}}
    answer = chat(client, "Hi", response_format=form, max_tokens=40, stream=stream)
    assert (json.loads(answer.text) in ({"size": "big"}, {"size": "small"}), answer.finish) == (True, "stop")
    assert chat(client, "Hi", response_format={"type": "json_object"}, stream=stream).text.lstrip().startswith("{")


@STREAMED_OR_NOT
def test_json_is_returned_whole_and_valid_or_not_at_all(client, stream):
    def reply(schema):
        form = {"type": "json_schema", "json_schema": {"name": "a", "schema": schema}}
        return chat(client, "Hi", response_format=form, max_tokens=40, stream=stream, stop="b")

    answer = reply({"const": "a<|end|>b"})
    assert (json.loads(answer.text), answer.finish) == ("a<|end|>b", "stop")
    with pytest.raises(openai.APIError, match="not valid"):
        reply({"const": 1, "not": {"type": "integer"}})


@STREAMED_OR_NOT
def test_reasoning_is_kept_out_of_the_content(client, stream):
    with writing(TOKENIZER, "<think> é < b </think>\n\nYes é.<|end|>"):
        answer = chat(client, "Hi", max_tokens=60, stream=stream, stop=" b")
    assert (answer.reasoning, answer.text, answer.finish) == ("é < b", "Yes é.", "stop")


def test_a_stream_of_responses_is_one_that_the_sdk_can_follow(client):
    tools = [{"type": "function", "strict": False} | TOOLS[0]["function"]]
    with writing(TOKENIZER, f"<think>Hm</think>So{CALL}<|end|>"):
        with client.responses.stream(model=client.model, input="Hi", tools=tools, max_output_tokens=200) as stream:
            response = stream.get_final_response()
        cut = list(client.responses.create(model=client.model, input="Hi", max_output_tokens=20, stream=True))
    assert [item.type for item in response.output] == ["reasoning", "message", "function_call"]
    assert (response.output_text, response.output[2].arguments) == ("So", '{"a": {"b": 3}}')
    assert (cut[-1].type, [event.sequence_number for event in cut]) == ("response.incomplete", list(range(len(cut))))


def test_names_and_the_developer_role_reach_the_model(client, served):
    messages = [{"role": "developer", "content": "Be brief."}, {"role": "user", "content": "Hi", "name": "Ann"}]
    answer, expected = chat(client, messages=messages), chat_ids("Ann: Hi", system="Be brief.")
    assert (answer.prompt, answer.text) == (expected.shape[1], generated(served, TOKENIZER, expected))


def test_several_prompts_get_a_choice_each_and_a_model_can_be_looked_up(client, served):
    reply = client.completions.create(model=client.model, prompt=["Hi", "Ho hum"], max_tokens=6, temperature=1e-40)
    expected = [
        generated(served, TOKENIZER, TOKENIZER(text, return_tensors="pt").input_ids) for text in ("Hi", "Ho hum")
    ]
    assert [choice.text for choice in reply.choices] == expected
    assert client.get(f"/models/{client.model}", cast_to=object)["id"] == client.model
    with pytest.raises(openai.NotFoundError):
        client.models.retrieve("other")


@pytest.mark.parametrize("options", [{"num_beams": 2}, {"prompt_lookup_num_tokens": 2}, {"repetition_penalty": 3.0}])
def test_other_ways_of_decoding_give_what_generate_does(client, served, options):
    answer = chat(client, "Hi Hi Hi", extra_body={"generation_config": options})
    assert answer.text == generated(served, TOKENIZER, chat_ids("Hi Hi Hi"), **options)


def test_responses_make_calls_and_take_their_results(client):
    request = {"model": client.model, "tools": [{"type": "function"} | TOOLS[0]["function"]], "max_output_tokens": 99}
    with writing(TOKENIZER, f"{CALL}<|end|>"):
        first = client.responses.create(**request, input="Hi", tool_choice="required")
    call = first.output[-1].model_dump(exclude_none=True)
    assert (call["name"], call["arguments"]) == ("area", '{"a": {"b": 3}}')
    result = {"type": "function_call_output", "call_id": call["call_id"], "output": "9"}
    second = client.responses.create(**request | {"max_output_tokens": 1}, input=[*said("Hi"), call, result])
    assert second.usage.input_tokens > first.usage.input_tokens + len(CALL) + len("<tool_response>9</tool_response>")


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"n": 2}, "`n` only as 1"),
        ({"logprobs": True}, "`logprobs`"),
        ({"response_format": {"type": "xml"}}, "`response_format`"),
        (
            {"response_format": {"type": "json_schema", "json_schema": {"schema": UNENFORCEABLE, "strict": True}}},
            "`uniqueItems` of `a`",
        ),
        ({"tools": [{"type": "function", "function": {"name": "a", "parameters": {"required": 5}}}]}, "must be a list"),
        ({"generation_config": {"num_beams": 0}}, "from 1 to 8"),
        ({"generation_config": {"num_beams": 9}}, "from 1 to 8"),
        ({"generation_config": {"bad_words_ids": [[{}]]}}, "bad_words_ids"),
        ({"max_tokens": 10**9}, "at most"),
        ({"metadata": json.loads("[" * 200 + "]" * 200)}, "100 deep"),
        ({"functions": []}, "`functions`"),
        ({"top_k": 3}, "inside `generation_config`"),
        ({"model": "other"}, "`model` must be"),
        ({"generation_config": {"temperature": 1e300}}, "`temperature`"),
        ({"temperature": -1}, "`temperature`"),
        ({"max_completion_tokens": 7}, "disagree"),
        ({"logit_bias": {"999": 1}}, "token 999"),
        ({"stop": [""]}, "`stop`"),
        ({"tool_choice": "required"}, "no `tools`"),
        ({"tools": TOOLS, "tool_choice": {"type": "function", "function": {"name": "x"}}}, "among `tools`"),
        ({"tools": [{"type": "web_search"}]}, "runs no tool"),
        (
            {"tools": [{"type": "function", "function": {"name": "a", "strict": True, "parameters": UNENFORCEABLE}}]},
            "`strict`",
        ),
        ({"messages": said([{"type": "image_url", "image_url": {"url": "data:,"}}])}, "only text"),
        ({"messages": []}, "not empty"),
        ({"chat_template_kwargs": {"thinks": True}}, "`thinks`"),
        ({"generation_config": {"num_return_sequences": 2}}, "`num_return_sequences`"),
        ({"generation_config": {"num_beams": "2"}}, "must be a number"),
        ({"generation_config": {"custom_generate": "x"}}, "no option"),
    ],
)
def test_a_field_that_cannot_be_honoured_gets_a_400(client, fields, cause):
    with pytest.raises(openai.BadRequestError) as caught:
        chat(client, "Hi", extra_body=fields)
    assert cause in caught.value.body["message"]


def test_the_other_endpoints_refuse_too_and_idle_fields_pass(client):
    with pytest.raises(openai.BadRequestError, match="previous_response_id"):
        client.responses.create(model=client.model, input="Hi", previous_response_id="a")
    with pytest.raises(openai.BadRequestError, match="logprobs"):
        client.completions.create(model=client.model, prompt="Hi", logprobs=0, stream=True)
    assert chat(client, "Hi", n=1, user="a", seed=None, response_format={"type": "text"}) == chat(client, "Hi")


def test_an_error_during_a_stream_reaches_the_client(client):
    with pytest.raises(openai.APIError, match="token 999"):
        chat(client, "Hi", logit_bias={"999": 1}, stream=True)


def test_concurrent_requests_get_their_own_answers_and_counts(client, served):
    texts = [f"{document(seed=6 + index % 2)[:300]} {'?' * index}" for index in range(6)]
    with ThreadPoolExecutor(6) as pool:
        answers = list(pool.map(lambda text: chat(client, text, stream=len(text) % 3 == 0), texts))
    assert [a.text for a in answers] == [generated(served, TOKENIZER, chat_ids(text)) for text in texts]
    assert [a.prompt for a in answers] == [chat_ids(text).shape[1] for text in texts]
    assert sorted(a.cached for a in answers) == [0, 0, 256, 256, 256, 256]


def test_an_aborted_request_ends_its_work_and_leaves_the_store_right(client, served):
    text, read, pauses = document(seed=8)[:900], StoredStates.read, iter(range(99))

    def slowly(states, ids, pause, owner):
        def until_the_client_has_left():
            for _ in range(1000 if next(pauses) == 1 else 1):  # after the second piece
                pause()
                time.sleep(0.01)

        return read(states, ids, until_the_client_has_left, owner)

    with mock.patch.object(StoredStates, "read", slowly):
        with pytest.raises(openai.APITimeoutError):
            chat(client, text, timeout=0.5)
        answer = chat(client, text)
    assert (answer.text, answer.cached) == (generated(served, TOKENIZER, chat_ids(text)), 512)
