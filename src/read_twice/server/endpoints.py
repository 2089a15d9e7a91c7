"""The endpoints that write text. Each checks a request, passes it to transformers' handler, and corrects the reply."""

import asyncio
import dataclasses
import json
import tempfile
from collections.abc import AsyncIterator
from contextlib import ExitStack
from contextvars import ContextVar
from typing import Any, NamedTuple

from fastapi.responses import JSONResponse, Response, StreamingResponse
from transformers import BatchEncoding, PreTrainedTokenizerBase

from read_twice.chat.messages import Message
from read_twice.chat.renderer import ASK
from read_twice.server.fields import Fields, read_job, read_stop
from read_twice.server.job import JOB, Job
from read_twice.server.prompts import Prompter, read_chat, require_text, turns_of
from read_twice.server.replies import Json, Reply, error_body
from read_twice.server.settings import ServerSettings
from read_twice.server.tools import CALL_END, ToolChoice, read_tool_choice
from read_twice.support.checks import require

# How transformers is to find calls in the answer to the request at hand, where it does not know by itself.
response_template: ContextVar[Json | None] = ContextVar("response_template", default=None)


class Tokenized(NamedTuple):
    """A finished prompt. It passes through a handler as the content of its only message."""

    ids: list[int]


def accept_tokenized(tokenizer: PreTrainedTokenizerBase) -> None:
    """For the tokenizer that the server loaded for itself. Any other conversation is treated as before."""

    def apply_chat_template(conversation: Any, *args: Any, **options: Any) -> Any:
        content = conversation[0].get("content") if isinstance(conversation[0], dict) else None
        if not isinstance(content, Tokenized):
            return type(tokenizer).apply_chat_template(tokenizer, conversation, *args, **options)
        return BatchEncoding({"input_ids": [content.ids]}, tensor_type="pt")

    tokenizer.apply_chat_template = apply_chat_template


class Endpoint:
    """What the three endpoints that write text share. Each has its own `prompt_fields`."""

    takes_stop = True

    def __init__(self, handler: Any, prompter: Prompter, settings: ServerSettings) -> None:
        self.handler, self.prompter, self.settings = handler, prompter, settings
        handler.get_processor_inputs_from_messages = lambda messages, modality: messages

    def prompt_fields(self, fields: Fields, job: Job) -> Json:
        """Takes the fields that make up the prompt, and gives the handler's. It may add to the job."""
        raise NotImplementedError

    async def handle_request(self, body: Json, request_id: str) -> Response:
        with ExitStack() as waiting:
            try:
                request, reply = await asyncio.to_thread(self._prepare, Fields(body))
                job = reply.job
                job.status = waiting.enter_context(tempfile.TemporaryDirectory(prefix="read-twice-request-"))
                options = {"max_new_tokens": job.options["max_new_tokens"], JOB: dataclasses.asdict(job)}
                response_template.set(self.prompter.calls.response_template() if request.get("tools") else None)
                request["generation_config"] = json.dumps(options)
                response = await self.handler.handle_request(request, request_id)
            except ValueError as error:
                return JSONResponse(error_body(str(error)), status_code=400)
            if not isinstance(response, StreamingResponse):
                return JSONResponse(reply.whole(json.loads(response.body)))
            response.body_iterator = _corrected(response.body_iterator, reply, waiting.pop_all())
            return response

    def _prepare(self, fields: Fields) -> tuple[Json, Reply]:
        """The request that the handler gets, and what will correct its reply."""
        names = [self.settings.model, *self.settings.documents]
        name = fields.take("model", self.settings.model)
        require(name in names, f"`model` must be {' or '.join(map(json.dumps, names))}, not {name!r:.200}.")
        is_streamed, stream_options = fields.flag("stream", False), fields.object("stream_options")
        job, stop = read_job(fields, self.settings.max_tokens), read_stop(fields) if self.takes_stop else []
        job.stop, job.document = list(stop), None if name == self.settings.model else name
        require(not is_streamed or job.options.get("num_beams", 1) == 1, "Beam search cannot stream. Drop one.")
        request = {"model": self.settings.model, "stream": is_streamed} | self.prompt_fields(fields, job)
        fields.require_all_taken()
        return request, Reply(job, stop, has_usage_chunk=bool(stream_options.get("include_usage")))

    def _chat(self, messages: list[Message], fields: Fields, job: Job) -> tuple[list[Json], Json]:
        """The handler's one message, and its `tools`, by which it reads the types of a call's arguments."""
        tool_choice, variables = read_tool_choice(fields), fields.object("chat_template_kwargs")
        if job.document:
            require(
                not tool_choice.tools and not variables, "A saved document takes no `tools` or `chat_template_kwargs`."
            )
            job.turns = turns_of(messages)
            # The model makes the prompt. Of this one, the handler needs only the end, to parse the answer.
            ids = self.prompter.ids([ASK], ToolChoice([], [], False), {}, job) if self.prompter.has_template else [0]
        else:
            ids = self.prompter.ids(messages, tool_choice, variables, job)
        job.openings = [
            self.prompter.guard.encode(self.prompter.calls.opening_of(name)) for name in tool_choice.must_call
        ]
        job.stop += [CALL_END] if tool_choice.is_single else []
        tools = [{"type": "function", "function": tool} for tool in tool_choice.tools]
        return [{"role": "user", "content": Tokenized(ids)}], {"tools": tools} if tools else {}


async def _corrected(events: Any, reply: Reply, waiting: ExitStack) -> AsyncIterator[str]:
    with waiting:
        try:
            async for text in events:
                yield "".join(reply.events(text))
            yield "".join(reply.last_events())
        finally:
            await events.aclose()


class ChatCompletions(Endpoint):
    def prompt_fields(self, fields: Fields, job: Job) -> Json:
        messages, tools = self._chat(read_chat(fields.take("messages"), "messages"), fields, job)
        return {"messages": messages, "stream_options": {"include_usage": True}} | tools


class Completions(Endpoint):
    """Its prompt has no template but the one that the client wrote, so special tokens in it are meant."""

    def prompt_fields(self, fields: Fields, job: Job) -> Json:
        prompt = fields.take("prompt")
        require(not job.document, "Ask about a saved document at /v1/chat/completions or /v1/responses.")
        require(isinstance(prompt, str) and prompt, "`prompt` must be one string that is not empty.")
        require_text(prompt)
        return {"prompt": self.prompter.matchable(prompt, job), "stream_options": {"include_usage": True}}


class Responses(Endpoint):
    takes_stop = False

    def prompt_fields(self, fields: Fields, job: Job) -> Json:
        given, instructions = fields.take("input"), fields.take("instructions", "")
        require(isinstance(given, str | list), "`input` must be a string or a list.")
        require(isinstance(instructions, str), "`instructions` must be a string.")
        try:
            messages = read_chat(self.handler._normalize_input({"input": given}), "input")
        except (AttributeError, KeyError, TypeError) as error:
            raise ValueError(f"An item of `input` is malformed ({error!r}).") from None
        if instructions and messages[0]["role"] == "system":
            messages[0]["content"] = f"{instructions}\n\n{messages[0]['content']}"
        elif instructions:
            messages.insert(0, {"role": "system", "content": instructions})
        stand_in, tools = self._chat(messages, fields, job)
        return {"input": stand_in} | tools


class Decisions:
    """/v1/systemone writes its own prompts in the model's process, where special-token text cannot be kept as text."""

    def __init__(self, handler: Any, prompter: Prompter, settings: ServerSettings) -> None:
        self.handler, self.guard, self.selects = handler, prompter.guard, bool(settings.slots or settings.own_slots)

    async def handle_request(self, body: Json, request_id: str) -> Response:
        if self.selects:
            return JSONResponse(error_body("This endpoint cannot select. Use /v1/chat/completions."), status_code=400)
        if self.guard.hide(body) != body:
            return JSONResponse(error_body("The request holds a special token's text. Remove it."), status_code=400)
        return await self.handler.handle_request(body, request_id)


class NoAudio:
    async def handle_request(self, request: Any) -> Response:
        return JSONResponse(error_body("This model reads only text."), status_code=400)
