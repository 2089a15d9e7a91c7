"""The requests of other clients than the `openai` package. Each library's test skips where it is not installed.

`pip install langchain langchain-openai llama-index-llms-openai-like litellm` runs them all.
"""

import json
from typing import Literal

import pytest
from helpers import byte_tokenizer
from pydantic import BaseModel
from selection_helpers import byte_teacher
from server_helpers import chat, in_letters, said, serving

BUILT_IN = """get_current_timestamp calculate_timestamp search_web fetch_url generate_image edit_image execute_code
search_memories add_memory replace_memory_content delete_memory list_memories search_notes view_note write_note
replace_note_content search_chats view_chat search_channels search_channel_messages view_channel_message
view_channel_thread list_knowledge_bases search_knowledge_bases query_knowledge_bases search_knowledge_files
query_knowledge_files view_knowledge_file view_file view_skill create_tasks update_task create_automation
list_automations search_calendar_events"""  # as many tools as Open WebUI sends, of its kinds


class Verdict(BaseModel):
    size: Literal["big", "small"]


def get_weather(city: Literal["Oslo"]) -> str:
    """Gets the weather."""
    return "Rain."


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    folder, tokenizer = tmp_path_factory.mktemp("served"), byte_tokenizer(chat=True)
    model = in_letters(byte_teacher(), tokenizer)
    model.generation_config.sequence_bias += [
        [[tokenizer.convert_tokens_to_ids("[")], 60.0],
        [[tokenizer.eos_token_id], 55.0],
    ]
    model.save_pretrained(folder), tokenizer.save_pretrained(folder)
    with serving(folder, "--slots", 1024) as client:
        yield client


def test_small_talk_beside_a_chat_programs_tools_gets_words(client):
    query = {"type": "object", "properties": {"query": {"type": "string"}, "count": {"type": "integer", "default": 5}}}
    functions = [
        {"name": name, "description": f"{name.replace('_', ' ')} for the user.", "parameters": query}
        for name in BUILT_IN.split()
    ]
    tools = [{"type": "function", "function": function} for function in functions]
    for text in ("Hi!", "How are you today?", "Tell me a joke."):
        answer = chat(client, text, tools=tools, stream=True)
        assert (answer.calls, answer.ours["tools_shown"], answer.text) == ([], [], chat(client, text).text)
    assert chat(client, "Search the web for owls", tools=tools).ours["tools_shown"] == ["search_web"]


def test_the_openai_package_parses_structured_output(client):
    reply = client.chat.completions.parse(model=client.model, messages=said("Hi"), response_format=Verdict)
    assert isinstance(reply.choices[0].message.parsed, Verdict)


def test_langchain(client):
    library = pytest.importorskip("langchain_openai")
    options = {"model": client.model, "base_url": str(client.base_url), "api_key": "-", "max_tokens": 40}
    model, expected = library.ChatOpenAI(**options), chat(client, "Hi", max_tokens=40).text
    assert model.invoke("Hi").content == "".join(chunk.content for chunk in model.stream("Hi")) == expected
    assert isinstance(library.OpenAI(**options).invoke("Hi"), str)
    for method in ("json_schema", "function_calling"):
        assert isinstance(model.with_structured_output(Verdict, method=method).invoke("Hi"), Verdict)
    agent = pytest.importorskip("langchain.agents").create_agent(model, [get_weather], name="helper")
    messages = agent.invoke({"messages": said("The weather?")})["messages"]
    assert ([message.type for message in messages], messages[2].content) == (["human", "ai", "tool", "ai"], "Rain.")


def test_llamaindex(client):
    library = pytest.importorskip("llama_index.llms.openai_like")
    from llama_index.core import PromptTemplate
    from llama_index.core.llms import ChatMessage
    from llama_index.core.tools import FunctionTool

    options = {"model": client.model, "api_base": str(client.base_url), "api_key": "-", "max_tokens": 40}
    model = library.OpenAILike(**options, is_chat_model=True, is_function_calling_model=True, temperature=0)
    hello, expected = [ChatMessage(content="Hi")], chat(client, "Hi", max_tokens=40).text
    assert model.chat(hello).message.content == list(model.stream_chat(hello))[-1].message.content == expected
    assert str(model.predict_and_call([FunctionTool.from_defaults(get_weather)], "The weather?")) == "Rain."
    assert isinstance(model.structured_predict(Verdict, PromptTemplate("Hi")), Verdict)


def test_litellm(client, monkeypatch):
    monkeypatch.setenv("LITELLM_LOCAL_MODEL_COST_MAP", "True")  # or it fetches a table of prices
    library = pytest.importorskip("litellm")
    options = {"model": f"openai/{client.model}", "api_base": str(client.base_url), "api_key": "-", "max_tokens": 40}
    streamed = library.completion(**options, messages=said("Hi"), stream=True)
    assert "".join(chunk.choices[0].delta.content or "" for chunk in streamed) == chat(client, "Hi", max_tokens=40).text
    Verdict.model_validate_json(
        library.completion(**options, messages=said("Hi"), response_format=Verdict).choices[0].message.content
    )
    city = {"type": "object", "properties": {"city": {"enum": ["Oslo"]}}, "required": ["city"]}
    options["tools"] = [{"type": "function", "function": {"name": "get_weather", "parameters": city}}]
    message = library.completion(**options, messages=said("The weather?")).choices[0].message
    assert json.loads(message.tool_calls[0].function.arguments) == {"city": "Oslo"}
    result = {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": "Rain."}
    assert (
        not library.completion(**options, messages=[*said("The weather?"), message, result])
        .choices[0]
        .message.tool_calls
    )
