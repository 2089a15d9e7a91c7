"""Tells which format a record is in, and reads it as a conversation."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from read_twice.support.checks import require
from read_twice.text.messages import Message, lists_tools, read_messages, split_calls, split_results, split_tools
from read_twice.text.questions import read_question
from read_twice.text.tables import decoded, require_object, require_writable
from read_twice.text.tool_definitions import Tool, as_declared, read_calls, read_tools

CHAT_COLUMNS = ("messages", "conversations", "conversation")
COLUMNS = (
    "prompt",
    "completion",
    *CHAT_COLUMNS,
    "instruction",
    "query",
    "question",
    "chat",
    "api_name",
)  # a header has one
QUESTION_FIELDS = ("context", "question", "answers", "answer")
MEDIA_COLUMNS = ("image", "images", "audio", "audios", "video", "videos")
MAX_MESSAGES = 2000  # each answer repeats the conversation before it, so the work grows with the square
NO_COLUMNS = (
    "Trainer hides columns that the model does not take: set `remove_unused_columns=False` in its arguments, and with "
    "TRL also `dataset_kwargs={'skip_prepare_dataset': True}`."
)
GLAIVE_ROLES = {"USER": "human", "ASSISTANT": "gpt", "FUNCTION RESPONSE": "observation"}

Fields = dict[str, Any]  # those of a record that have not been read yet


@dataclass(frozen=True)
class Conversation:
    """What a record says.

    Args:
        messages: in order. An assistant's is an answer to learn, unless it has a `weight`, which is then 0.
        tools: those that the record offers.
        options: for the chat template.
        unread: the names of the record's other fields.
        is_plain: it is a prompt and a completion that take no chat template.
    """

    messages: list[Message]
    tools: list[Tool] = field(default_factory=list)
    options: dict[str, Any] = field(default_factory=dict)
    unread: tuple[str, ...] = ()
    is_plain: bool = False

    @property
    def lists_its_tools(self) -> bool:
        """Whether its own system message shows the tools, and so says how calls are to be written."""
        return any(message["role"] == "system" and lists_tools(message["content"]) for message in self.messages)

    def with_tags_read(self) -> "Conversation":
        """Takes tools, calls and results out of the messages' text."""
        messages = list[Message]()
        tools = list(self.tools)
        for message in self.messages:
            text = message["content"]
            if message["role"] == "system":
                text, listed = split_tools(text)
                tools += [tool for tool in listed if all(tool["name"] != other["name"] for other in self.tools)]
            elif message["role"] == "assistant" and "tool_calls" not in message:
                text, calls = split_calls(text)
                message = message | {"tool_calls": calls} if calls else message
            texts = split_results(text) if message["role"] == "tool" else [text]
            messages += [message | {"content": text} for text in texts]
        require_writable([messages, tools[len(self.tools) :]])
        return replace(self, messages=messages, tools=tools)


def is_tool_record(record: Mapping[str, Any]) -> bool:
    """Seal-Tools keeps its definitions in a file of their own."""
    return bool(record.get("api_name")) and not any(_is_given(record.get(name)) for name in COLUMNS[:-1])


def is_question_record(record: Mapping[str, Any]) -> bool:
    """One of `read-twice recall`'s, unless it is in a format of conversations too."""
    is_asked = all(_is_given(record.get(name)) for name in ("context", "question"))
    has_another = any(_is_given(record.get(name)) for name in (*CHAT_COLUMNS, "completion", "instruction", "query"))
    return is_asked and not has_another and any(_is_given(record.get(name)) for name in ("answers", "answer"))


def read_conversation(record: Mapping[str, Any]) -> Conversation:
    """The record's keys are in lower case. A null or blank field counts as absent, as it must in a table."""
    fields = {name: value for name, value in record.items() if _is_given(value)}
    for name in MEDIA_COLUMNS:
        require(fields.pop(name, []) in ([], "[]"), f"The record has `{name}`, and these models read only text.")
    has_chat = "chat" in fields
    conversation = _in_its_format(fields, record)
    is_glaive = has_chat and "chat" not in fields  # whose tags are its format, and not its text
    messages = _with_context(conversation.messages, fields)
    require(len(messages) <= MAX_MESSAGES, f"The record has more than {MAX_MESSAGES} messages; split the conversation.")

    tools = [tool for name in ("tools", "functions") for tool in read_tools(fields.pop(name, None), f"`{name}`")]
    for message in messages:
        if "tool_calls" in message:
            message["tool_calls"] = [as_declared(call, tools) for call in message["tool_calls"]]
    for name in ("label", "kto_tag"):  # preference data marks a bad last answer as false
        if (verdict := str(fields.get(name)).lower()) in ("true", "false"):
            del fields[name]
            messages[-1] |= {"weight": 0} if verdict == "false" else {}
    options = decoded(fields.pop("chat_template_kwargs", None), "`chat_template_kwargs`") or {}
    require_object(options, "`chat_template_kwargs`")
    require_writable([messages, tools, options])

    is_plain = conversation.is_plain and len(messages) == 2 and not tools and not options
    conversation = Conversation(messages, tools, dict(options), tuple(fields), is_plain)
    return conversation.with_tags_read() if is_glaive else conversation


def _is_given(value: Any) -> bool:
    if isinstance(value, str):
        return bool(value.strip())
    return value is not None and not (isinstance(value, float) and value != value)  # pandas' mark for a gap is NaN


def _in_its_format(fields: Fields, record: Mapping[str, Any]) -> Conversation:
    """Takes the fields that it reads out of `fields`."""
    if name := next((name for name in CHAT_COLUMNS if name in fields), None):
        return Conversation(read_messages(fields.pop(name), name))
    if "prompt" in fields and "completion" in fields:
        return _prompt_and_completion(fields.pop("prompt"), fields.pop("completion"))
    if "query" in fields and (name := next((name for name in ("answers", "calling") if name in fields), None)):
        calls = read_calls(fields.pop(name), f"`{name}`")
        reply = _said("assistant", "", name) | ({"tool_calls": calls} if calls else {})
        return Conversation([_said("user", fields.pop("query"), "query"), reply])
    if is_question_record(fields):
        question = read_question({name: fields.pop(name) for name in QUESTION_FIELDS if name in fields}, "It")
        message = f"{question.context}\n\n{question.question}"
        return Conversation([_said("user", message, "question"), _said("assistant", question.answers[0], "answers")])
    if "question" in fields and "answer" in fields and "context" not in record:
        request = _said("user", fields.pop("question"), "question")
        return Conversation([request, _said("assistant", fields.pop("answer"), "answer")])
    answer = next((name for name in ("output", "response") if record.get(name) is not None), None)
    if answer and ("instruction" in fields or ("instruction" in record and "input" in fields)):
        asked = [_text(fields.pop(name), name) for name in ("instruction", "input", "context") if name in fields]
        reply = _said("assistant", fields.pop(answer, ""), answer)
        return Conversation([_said("user", "\n".join(asked), "instruction"), reply])
    if isinstance(fields.get("chat"), str) and fields["chat"].lstrip().startswith("USER:"):
        return Conversation(_glaive(fields))
    raise ValueError(_no_format(fields, record))


def _no_format(fields: Fields, record: Mapping[str, Any]) -> str:
    empty = [name for name in (*COLUMNS, "output", "answers", "calling") if name in record and name not in fields]
    needs = (
        "A record needs `messages` or `conversations`, `prompt` and `completion`, `instruction` and `output`, "
        "`query` and `answers`, `question` and `answer`, or `context`, `question` and `answers`"
    )
    if not record:
        return f"{needs}. {NO_COLUMNS}"
    if "chosen" in fields:
        return (
            "The record is a pair of preferences. Rename `chosen` to `completion`, or train it with TRL's DPOTrainer."
        )
    if is_tool_record(record):
        return "The record only defines a tool. Put the definitions into the `tools` of the records that call them."
    if empty:
        return f"`{'` and `'.join(empty)}` must not be null or empty here. {needs}."
    return f"{needs}, but has {', '.join(fields) or 'only empty fields'}."


def _prompt_and_completion(prompt: Any, completion: Any) -> Conversation:
    before = _as_messages(prompt, "prompt")
    after = _as_messages(completion, "completion")
    if before is None and not isinstance(completion, list):
        said = [_said("user", prompt, "prompt"), _said("assistant", completion, "completion")]
        return Conversation(said, is_plain=True)
    context = [message | {"weight": 0} if message["role"] == "assistant" else message for message in before or ()]
    replies = after or [_said("assistant", completion, "completion")]
    return Conversation((context or [_said("user", prompt, "prompt")]) + replies)


def _as_messages(value: Any, name: str) -> list[Message] | None:
    """A list of messages, which in a table is text. None for any other text."""
    if isinstance(value, str) and re.match(r"""\s*\[\s*\{\s*["']""", value):
        try:
            return read_messages(value, name)
        except ValueError:
            return None
    return read_messages(value, name) if isinstance(value, list) else None


def _glaive(fields: Fields) -> list[Message]:
    _, *pieces = re.split(r"(?:\A|\n|(?<=<\|endoftext\|>)) *(USER|ASSISTANT|FUNCTION RESPONSE): ?", fields.pop("chat"))
    if isinstance(fields.get("system"), str):
        fields["system"] = fields["system"].removeprefix("SYSTEM:").strip()
    turns = zip(pieces[::2], pieces[1::2], strict=True)
    return read_messages([{"from": GLAIVE_ROLES[speaker], "value": text.strip()} for speaker, text in turns], "chat")


def _with_context(messages: list[Message], fields: Fields) -> list[Message]:
    """Puts a record's `system` text and its `history` of earlier exchanges before its messages."""
    history = decoded(fields.pop("history", None), "`history`") or []
    are_pairs = isinstance(history, list) and all(isinstance(pair, list | tuple) and len(pair) == 2 for pair in history)
    require(are_pairs, "`history` must be a list of [instruction, answer] pairs.")
    earlier = [_said(*said, "history") for pair in history for said in zip(("user", "assistant"), pair, strict=True)]
    own = messages[:1] if messages[0]["role"] == "system" else []
    texts = [_text(fields.pop(name), name) for name in ("system", "system_prompt") if name in fields]
    texts = [text for text in texts if not (own and text.strip() in own[0]["content"])]
    system = [_said("system", "\n\n".join(texts + [m["content"] for m in own]), "system")] if texts else own
    return system + earlier + messages[len(own) :]


def _said(role: str, text: Any, name: str) -> Message:
    return {"role": role, "content": _text(text, name)}


def _text(value: Any, name: str) -> str:
    if not isinstance(value, str):
        raise ValueError(f"`{name}` must be text, not {value!r:.40}.")
    return value
