"""The bodies of requests, and the jobs that they ask for. A field is honoured, or refused by name."""

import base64
import functools
import itertools
import json
import mimetypes
from dataclasses import replace
from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError
from transformers import GenerationConfig

from read_twice.server.job import Attachment, Job, require_short
from read_twice.server.settings import (
    MAX_BEAMS,
    MAX_BIASES,
    MAX_FILES,
    MAX_LOGPROBS,
    MAX_MESSAGES,
    MAX_NEW_TOKENS,
    MAX_OPTIONS,
    MAX_PROMPT,
    MAX_STOP_LENGTH,
    MAX_STOPS,
    MAX_WAITING,
)
from read_twice.support.checks import require
from read_twice.text.messages import Message, read_messages
from read_twice.text.tables import MAX_DEPTH, require_writable
from read_twice.text.tool_definitions import Schema
from read_twice.tools.caller import AUTO, NONE, REQUIRED, checked_tools, require_strict
from read_twice.tools.grammar import REPLY

COLDEST = 1e-5  # a lower temperature is greedy
HOTTEST = 100
LARGEST_NUMBER = 2**31
OUR_OPTIONS = ("prompt_repeats", "prefix_strategy")
NOT_OPTIONS = ("transformers_version", "_from_model_config")  # a saved config has them
REFUSED_OPTIONS = ("max_length", "stop_strings", "token_healing", "is_assistant", "return_dict_in_generate")
STRUCTURED_OPTIONS = (  # they take text, a list or an object; all others take a number or a flag
    "bad_words_ids", "begin_suppress_tokens", "cache_config", "cache_implementation",
    "compile_config", "continuous_batching_config", "decoder_start_token_id", "dola_layers", "early_stopping",
    "eos_token_id", "exponential_decay_length_penalty", "force_words_ids", "forced_eos_token_id", "prefix_strategy",
    "sequence_bias", "stop_strings", "suppress_tokens", "watermarking_config",
)  # fmt: skip
LARGEST = {"num_beams": MAX_BEAMS, "max_new_tokens": MAX_NEW_TOKENS, "prompt_lookup_num_tokens": 256}


@functools.cache
def _known() -> set[str]:
    return {*GenerationConfig().to_dict(), *OUR_OPTIONS}


def is_option(name: str) -> bool:
    return name in _known() and name not in REFUSED_OPTIONS


def generation_options(given: dict[str, Any]) -> dict[str, Any]:
    """The options that a request sets, after checking them."""
    options = {name: value for name, value in given.items() if value is not None and name not in NOT_OPTIONS}
    require(len(json.dumps(options)) <= MAX_OPTIONS, f"`generation_config` may have {MAX_OPTIONS:,} characters.")
    for name, value in options.items():
        require(name in _known(), f"`generation_config` has `{name:.40}`, which is no option of `generate`.")
        is_structured = name in STRUCTURED_OPTIONS
        require(is_structured or isinstance(value, int | float), f"`{name}` must be a number, true or false.")
        largest = HOTTEST if name == "temperature" else LARGEST_NUMBER
        require(not isinstance(value, int | float) or abs(value) <= largest, f"`{name}` may be at most {largest:,}.")
        asks_for_more = name.startswith("output_") or (name == "num_return_sequences" and value != 1)
        is_refused = value and (name in REFUSED_OPTIONS or asks_for_more)
        require(not is_refused, f"This server does not support `{name}` in `generation_config`. Leave it out.")
        if most := LARGEST.get(name):
            require(type(value) is int and 1 <= value <= most, f"`{name}` must be a whole number from 1 to {most:,}.")
    if 0 <= options.get("temperature", 1) < COLDEST:
        return {name: value for name, value in options.items() if name != "temperature"} | {"do_sample": False}
    return options


NO_BEARING = (
    "user", "safety_identifier", "metadata", "store", "service_tier",
    "prompt_cache_options", "prompt_cache_retention",
)  # fmt: skip
# Fields that are not supported, and the one value of each that asks for nothing.
IDLE_VALUES = {
    "n": 1, "best_of": 1, "logprobs": False, "top_logprobs": 0, "echo": False, "suffix": "", "modalities": ["text"],
    "response_format": {"type": "text"}, "text": {"format": {"type": "text"}}, "include": [], "background": False,
    "truncation": "disabled",
}  # fmt: skip
LIMITS = ("max_tokens", "max_completion_tokens", "max_output_tokens")
SPACE = {"type": "text", "text": " "}
MAX_EMBEDDED = 2048  # texts in one request

Json = dict[str, Any]
Limit = Annotated[int, Field(ge=1)] | None
Penalty = Annotated[float, Field(ge=-2, le=2)]
BodyT = TypeVar("BodyT", bound="Body")


def read_json(content: bytes) -> Json:
    """A null counts as absent."""

    def refuse(name: str) -> None:
        raise ValueError(f"{name} is no number")

    try:
        body = json.loads(content, parse_constant=refuse)
    except RecursionError:
        raise ValueError(f"Lists and objects are nested more than {MAX_DEPTH} deep. Flatten them.") from None
    except ValueError as error:
        raise ValueError(f"The body is not valid JSON ({error}).") from None
    require(isinstance(body, dict), "The body must be a JSON object.")
    require_writable(body)
    return {name: value for name, value in body.items() if value is not None}


class Body(BaseModel):
    model_config = ConfigDict(strict=True, extra="allow")

    model: str | None = None

    @classmethod
    def read(cls: type[BodyT], content: bytes) -> BodyT:
        try:
            body = cls.model_validate(read_json(content))
        except ValidationError as error:
            first = error.errors()[0]
            raise ValueError(f"`{first['loc'][0]}` is not valid. {first['msg']}.") from None
        for name, value in (body.model_extra or {}).items():
            if name in IDLE_VALUES:
                idle = json.dumps(IDLE_VALUES[name])
                require(json.dumps(value) == idle, f"This server supports `{name}` only as {idle}. Leave it out.")
            elif name not in NO_BEARING:
                cure = "Put it inside `generation_config`" if is_option(name) else "Leave it out"
                raise ValueError(f"This server does not support `{name:.40}` here. {cure}.")
        return body


class Writing(Body):
    """The fields that say how to write an answer."""

    stream: bool = False
    stream_options: Json = {}
    max_tokens: Limit = None
    max_completion_tokens: Limit = None
    max_output_tokens: Limit = None
    temperature: Annotated[float, Field(ge=0, le=HOTTEST)] | None = None
    top_p: Annotated[float, Field(ge=0, le=1)] | None = None
    seed: Annotated[int, Field(gt=-(2**63), lt=2**63)] | None = None
    stop: str | list[str] = []
    logit_bias: dict[str, Annotated[float, Field(ge=-100, le=100)]] = {}
    frequency_penalty: Penalty = 0.0
    presence_penalty: Penalty = 0.0
    generation_config: Json = {}
    prompt_cache_key: str | None = None

    def jobs(self) -> list[Job]:
        raise NotImplementedError

    def _job(self) -> Job:
        options = generation_options(self.generation_config) | self._limit() | self._sampling()
        require(not self.stream or options.get("num_beams", 1) == 1, "Beam search cannot stream. Drop one.")
        stop = [self.stop] if isinstance(self.stop, str) else self.stop
        require(
            len(stop) <= MAX_STOPS and all(0 < len(text) <= MAX_STOP_LENGTH for text in stop),
            f"`stop` takes at most {MAX_STOPS} strings, each of 1 to {MAX_STOP_LENGTH:,} characters.",
        )
        require(len(self.logit_bias) <= MAX_BIASES, f"`logit_bias` may name at most {MAX_BIASES:,} tokens.")
        for token in self.logit_bias:
            require(token.isdecimal(), f"The keys of `logit_bias` must be token ids, not {token!r:.40}.")
        return Job(
            options=options,
            seed=self.seed,
            stop=stop,
            biases={int(token): bias for token, bias in self.logit_bias.items()},
            frequency_penalty=self.frequency_penalty,
            presence_penalty=self.presence_penalty,
        )

    def _limit(self) -> dict[str, int]:
        limits = {name: value for name in LIMITS if (value := getattr(self, name)) is not None}
        require(len(set(limits.values())) <= 1, f"`{'` and `'.join(limits)}` disagree. Give one.")
        for name, value in limits.items():
            require(value <= MAX_NEW_TOKENS, f"`{name}` may be at most {MAX_NEW_TOKENS:,}.")
        return {"max_new_tokens": max(limits.values())} if limits else {}

    def _sampling(self) -> Json:
        """`generate` ignores both fields unless it is also told to sample."""
        if self.temperature is not None and self.temperature < COLDEST:
            return {"do_sample": False}
        given = {name: value for name in ("temperature", "top_p") if (value := getattr(self, name)) is not None}
        return given | {"do_sample": True} if self.temperature is not None or self.top_p not in (None, 1) else given


class CompletionRequest(Writing):
    prompt: str | list[Any]
    max_tokens: Annotated[int, Field(ge=0)] | None = None
    echo: bool = False
    logprobs: Annotated[int, Field(ge=0, le=MAX_LOGPROBS)] | Literal[False] = False

    def jobs(self) -> list[Job]:
        prompts: list[Any] = [self.prompt] if _is_one_prompt(self.prompt) else list(self.prompt)
        job = replace(self._job(), echoes=self.echo, logprobs=None if self.logprobs is False else self.logprobs)
        require(
            prompts and all(prompt and _is_one_prompt(prompt) for prompt in prompts),
            "`prompt` must be a string that is not empty, a list of token ids, or a list of either.",
        )
        require(len(prompts) <= MAX_WAITING, f"`prompt` may list at most {MAX_WAITING} prompts.")
        require(len(prompts) == 1 or not self.stream, "A stream has one `prompt`. Send a request for each.")
        require(job.logprobs is None or not self.stream, "`logprobs` are not streamed. Drop `stream`.")
        require(self.max_tokens != 0 or self.echo, "`max_tokens` must be at least 1, unless `echo` is true.")
        _require_short(sum(map(len, prompts)))
        return [replace(job, prompt=prompt) for prompt in prompts]


def _is_one_prompt(given: Any) -> bool:
    return isinstance(given, str) or (isinstance(given, list) and all(type(token) is int for token in given))


class Conversing(Writing):
    """The fields of both routes that take a conversation."""

    tools: list[Json] = []
    tool_choice: Literal["auto", "none", "required"] | Json = "auto"
    parallel_tool_calls: bool = True
    show_all_tools: bool = False
    chat_template_kwargs: Json = {}
    decline: bool = True
    whole: bool | None = None

    def _chat_job(self, messages: list[Message], files: list[Attachment], schema: Schema | None) -> Job:
        _require_few(len(messages) + sum(len(message.get("tool_calls", ())) for message in messages))
        _require_short(sum(len(message["content"]) for message in messages))
        require(
            all(tool.get("type") == "function" for tool in self.tools),
            '`tools` must be a list of objects whose `type` is "function". This server runs no tool itself.',
        )
        tools = checked_tools(self.tools)
        choice = self.tool_choice
        named = None
        require(tools or choice in (AUTO, NONE), "`tool_choice` asks for a call, but there are no `tools`.")
        if isinstance(choice, dict):
            function = choice.get("function", choice) if choice.get("type") == "function" else None
            named = function.get("name") if isinstance(function, dict) else None
            require(
                any(tool["name"] == named for tool in tools),
                '`tool_choice` must be "none", "auto", "required", or a function that is among `tools`.',
            )
        return replace(
            self._job(),
            messages=messages,
            files=files,
            declines=self.decline,
            whole=self.whole,
            variables=self.chat_template_kwargs,
            tools=tools,
            choice=REQUIRED if isinstance(choice, dict) else choice,
            named=named,
            is_single=named is not None or not self.parallel_tool_calls,
            shows_all=self.show_all_tools,
            schema=schema,
        )


class ChatRequest(Conversing):
    messages: list[Any]
    response_format: Json = {"type": "text"}

    def jobs(self) -> list[Job]:
        form = self.response_format
        schema = _schema_of("response_format", form.get("type"), form.get("json_schema"))
        return [self._chat_job(*_read_chat(self.messages, "messages"), schema)]


class ResponsesRequest(Conversing):
    input: str | list[Json]
    instructions: str = ""
    store: bool = True
    text: Json = {}

    def jobs(self) -> list[Job]:
        form = self.text.get("format") or {"type": "text"}
        require(self.text.keys() <= {"format"} and isinstance(form, dict), "`text` takes only a `format` object.")
        try:
            messages, files = _read_chat(_as_messages(self.input), "input")
        except (KeyError, TypeError) as error:
            raise ValueError(f"An item of `input` is malformed ({error!r}).") from None
        if self.instructions and messages[0]["role"] == "system":
            messages[0]["content"] = f"{self.instructions}\n\n{messages[0]['content']}"
        elif self.instructions:
            messages.insert(0, {"role": "system", "content": self.instructions})
        return [self._chat_job(messages, files, _schema_of("text.format", form.get("type"), form))]


class EmbeddingsRequest(Body):
    input: str | list[Any]
    encoding_format: Literal["float", "base64"] = "float"

    def texts(self) -> list[str]:
        texts = [self.input] if isinstance(self.input, str) else self.input
        require(
            texts and all(isinstance(text, str) and text for text in texts),
            "`input` must be text, or a list of texts. For LangChain, pass check_embedding_ctx_length=False.",
        )
        require(len(texts) <= MAX_EMBEDDED, f"`input` may list at most {MAX_EMBEDDED:,} texts.")
        _require_short(sum(map(len, texts)))
        return texts


def _require_few(messages: int) -> None:
    require_short(
        messages <= MAX_MESSAGES, f"A chat may have {MAX_MESSAGES:,} messages and calls. Leave out early ones."
    )


def _require_short(characters: int) -> None:
    require_short(
        characters <= MAX_PROMPT,
        f"A prompt may have at most {MAX_PROMPT:,} characters. Save a longer document with `read-twice ask "
        "--save-state`, and start the server with --state.",
    )


def _schema_of(name: str, kind: Any, holder: Any) -> Schema | None:
    if kind in ("text", "json_object"):
        return None if kind == "text" else {"type": "object"}
    require(kind == "json_schema", f'The `type` of `{name}` must be "text", "json_object" or "json_schema".')
    require(isinstance(holder, dict) and isinstance(holder.get("schema"), dict), f"`{name}` needs its `schema`.")
    if holder.get("strict"):
        require_strict(holder["schema"], REPLY)
    return holder["schema"]


def _read_chat(given: list[Any], name: str) -> tuple[list[Message], list[Attachment]]:
    """A space stands between a message's parts. The user's files are taken out, and a message of files alone goes."""
    _require_few(len(given))
    spaced = []
    files = []
    for message in given:
        parts = message.get("content") if isinstance(message, dict) else None
        if isinstance(parts, list):
            are_files = [message.get("role") == "user" and _is_file(part) for part in parts]
            files += [_attachment(part) for part in itertools.compress(parts, are_files)]
            require(len(files) <= MAX_FILES, f"A request may carry at most {MAX_FILES} files.")
            others = [part for part, is_file in zip(parts, are_files, strict=True) if not is_file]
            if parts and not others:
                continue
            message = message | {"content": [item for part in others for item in (SPACE, part)][1:]}
        spaced.append(message)
    require(spaced or not files, "The question is empty. Send text beside the file.")
    return read_messages(spaced, name), list(dict.fromkeys(files))


def _is_file(part: Any) -> bool:
    return isinstance(part, dict) and part.get("type") in ("file", "input_file")


def _attachment(part: Json) -> Attachment:
    file = part.get("file", part)
    require(
        isinstance(file, dict) and isinstance(file.get("file_data"), str),
        "A file needs its `file_data`. This server stores and fetches none, so it takes no `file_id` or `file_url`.",
    )
    header, _, data = file["file_data"].rpartition(",")
    name = str(file.get("filename") or "document")[-255:]
    if "." not in name:
        name += mimetypes.guess_extension(header.removeprefix("data:").partition(";")[0]) or ""
    try:
        return Attachment(name, base64.b64decode("".join(data.split()), validate=True))
    except ValueError:
        raise ValueError(f"The `file_data` of {name!r} must be base64, or a data URL with base64.") from None


def _as_messages(given: str | list[Json]) -> list[Json]:
    """The items of /v1/responses, or the parts of one message, as a chat."""
    if isinstance(given, str) or (given and str(given[0].get("type")).startswith("input_")):
        return [{"role": "user", "content": given}]
    messages: list[Json] = []
    reasoning: Json = {}  # for the assistant's next message
    for item in given:
        kind = "message" if "role" in item else item.get("type")
        if kind == "reasoning":
            reasoning = {"reasoning_content": "".join(part["text"] for part in item.get("content") or ())}
            continue
        if kind == "message":
            messages.append({"role": item["role"], "content": item.get("content", "")})
        elif kind == "function_call":
            if not messages or messages[-1]["role"] != "assistant":
                messages.append({"role": "assistant"})
            call = {"id": item["call_id"], "function": {"name": item["name"], "arguments": item["arguments"]}}
            messages[-1].setdefault("tool_calls", []).append(call)
        else:
            require(kind == "function_call_output", f"This server does not support items of type {kind!r:.40}.")
            messages.append({"role": "tool", "tool_call_id": item["call_id"], "content": item["output"]})
        messages[-1] |= reasoning if messages[-1]["role"] == "assistant" else {}
        reasoning = {}
    return messages
