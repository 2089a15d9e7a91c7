"""A result in the shapes of OpenAI's three routes for text, whole or as a stream of events."""

import itertools
import json
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict
from typing import Any

from read_twice.server.job import Delta, Refusal, Result, TooLong
from read_twice.server.requests import Json, Writing
from read_twice.tools.fitting import NoRoom

OUR_FIELD = "read_twice"  # holds all that OpenAI's replies have no field for
ERROR_TYPES = {401: "authentication_error", 429: "rate_limit_error", 500: "server_error", 503: "server_error"}


def status_of(error: Exception) -> int:
    return error.status if isinstance(error, Refusal) else 400


def error_body(error: Exception) -> Json:
    kind = ERROR_TYPES.get(status_of(error), "invalid_request_error")
    code = "context_length_exceeded" if isinstance(error, TooLong | NoRoom) else None
    return {"error": {"message": str(error), "type": kind, "param": None, "code": code}}


def event(data: Json) -> str:
    return f"data: {json.dumps(data)}\n\n"


def _ours(result: Result) -> Json:
    sources = [asdict(source) for source in result.sources]
    tools = {"tools_shown": result.shown, "proposed": [call._asdict() for call in result.proposed]}
    return {OUR_FIELD: {"sources": sources, "found": result.found, **tools, "warnings": result.warnings}}


def _usage(results: Sequence[Result], read: str, written: str) -> Json:
    """`read` and `written` are the route's names for the two counts."""
    prompt = sum(result.prompt_tokens for result in results)
    new = sum(result.new_tokens for result in results)
    details = {"cached_tokens": sum(result.cached_tokens for result in results)}
    details["cache_write_tokens"] = sum(result.stored_tokens for result in results)
    thought = {"reasoning_tokens": sum(result.reasoning_tokens for result in results)}
    counts = {read: prompt, written: new, "total_tokens": prompt + new}
    return counts | {f"{read}_details": details, f"{written}_details": thought}


def _calls(result: Result) -> list[Json]:
    """Some chat templates insist on ids of nine characters."""
    written = [{"name": name, "arguments": json.dumps(given, ensure_ascii=False)} for name, given in result.calls]
    return [{"id": uuid.uuid4().hex[:9], "type": "function", "function": function} for function in written]


class Reply:
    """One request's. A stream is `opening`, then `part` for each delta, and then `ending` or `failure`.

    `keep` is given the items of a finished response.
    """

    prefix: str  # of its id

    def __init__(self, request: Writing, model: str, keep: Callable[[list[Json]], None]) -> None:
        self.request = request
        self.keep = keep
        self.model = model
        self.id = f"{self.prefix}{uuid.uuid4().hex}"
        self.created = int(time.time())

    def whole(self, results: Sequence[Result]) -> Json:
        raise NotImplementedError

    def opening(self) -> Iterator[str]:
        return iter(())

    def part(self, delta: Delta) -> Iterator[str]:
        raise NotImplementedError

    def ending(self, result: Result) -> Iterator[str]:
        raise NotImplementedError

    def failure(self, error: Exception) -> Iterator[str]:
        yield event(error_body(error))


class CompletionReply(Reply):
    prefix = "cmpl-"
    kind = "text_completion"
    chunk_kind = "text_completion"

    def _body(self, kind: str, choices: list[Json]) -> Json:
        listed = [{"index": n, "finish_reason": None, "logprobs": None} | choice for n, choice in enumerate(choices)]
        return {"id": self.id, "object": kind, "created": self.created, "model": self.model, "choices": listed}

    def _choice(self, result: Result) -> Json:
        return {"text": result.text, "logprobs": result.logprobs}

    def _piece(self, delta: Delta) -> Json:
        return {"text": delta.text}

    @staticmethod
    def _reason(result: Result) -> Json:
        return {"finish_reason": "length" if result.is_cut else "tool_calls" if result.calls else "stop"}

    def whole(self, results: Sequence[Result]) -> Json:
        choices = [self._choice(result) | self._reason(result) for result in results]
        if results[1:]:
            choices = [choice | _ours(result) for choice, result in zip(choices, results, strict=True)]
        usage = _usage(results, "prompt_tokens", "completion_tokens")
        return self._body(self.kind, choices) | {"usage": usage} | ({} if results[1:] else _ours(results[0]))

    def part(self, delta: Delta) -> Iterator[str]:
        if any(delta):
            yield event(self._body(self.chunk_kind, [self._piece(delta)]))

    def ending(self, result: Result) -> Iterator[str]:
        last = self._body(self.chunk_kind, [self._piece(Delta("", "")) | self._reason(result)]) | _ours(result)
        if self.request.stream_options.get("include_usage"):
            yield event(last)
            last = self._body(self.chunk_kind, [])
        yield event(last | {"usage": _usage([result], "prompt_tokens", "completion_tokens")})
        yield "data: [DONE]\n\n"


class ChatReply(CompletionReply):
    prefix = "chatcmpl-"
    kind = "chat.completion"
    chunk_kind = "chat.completion.chunk"

    def _choice(self, result: Result) -> Json:
        message = {"role": "assistant", "content": result.text or (None if result.calls else "")}
        more = {"reasoning_content": result.reasoning, "tool_calls": _calls(result)}
        return {"message": message | {name: value for name, value in more.items() if value}}

    def _piece(self, delta: Delta) -> Json:
        parts = {"reasoning_content": delta.reasoning, "content": delta.text}
        return {"delta": {name: text for name, text in parts.items() if text}}

    def opening(self) -> Iterator[str]:
        yield event(self._body(self.chunk_kind, [{"delta": {"role": "assistant", "content": ""}}]))

    def ending(self, result: Result) -> Iterator[str]:
        for index, call in enumerate(_calls(result)):
            yield event(self._body(self.chunk_kind, [{"delta": {"tool_calls": [{"index": index} | call]}}]))
        yield from super().ending(result)


class ResponsesReply(Reply):
    prefix = "resp_"

    def __init__(self, request: Writing, model: str, keep: Callable[[list[Json]], None]) -> None:
        super().__init__(request, model, keep)
        self._numbers, self._done = itertools.count(), list[Json]()  # of events; the items that a stream has ended
        self._open_kind = ""
        self._text = ""

    def _item(self, kind: str, text: str | None, status: str = "completed") -> Json:
        """`kind` is that of its text. Without text, it has only just begun."""
        content = [] if text is None else [_content(kind, text)]
        if kind == "reasoning_text":
            return {"id": f"rs_{self.id}", "type": "reasoning", "summary": [], "content": content, "status": status}
        return {"id": f"msg_{self.id}", "type": "message", "role": "assistant", "content": content, "status": status}

    @staticmethod
    def _call_items(result: Result) -> list[Json]:
        fixed = {"type": "function_call", "status": "completed"}
        return [{"id": f"fc_{c['id']}", "call_id": c["id"]} | fixed | c["function"] for c in _calls(result)]

    def _response(self, output: list[Json], result: Result | None = None) -> Json:
        body = {"id": self.id, "object": "response", "created_at": self.created, "model": self.model, "output": output}
        body |= {name: getattr(self.request, name) for name in ("tools", "tool_choice", "parallel_tool_calls")}
        if result is None:
            return body | {"status": "in_progress"}
        if getattr(self.request, "store", False):
            self.keep(output)
        usage = _usage([result], "input_tokens", "output_tokens")
        cut = {"status": "incomplete", "incomplete_details": {"reason": "max_output_tokens"}}
        return body | {"usage": usage} | (cut if result.is_cut else {"status": "completed"}) | _ours(result)

    def whole(self, results: Sequence[Result]) -> Json:
        (result,) = results
        items = [self._item("reasoning_text", result.reasoning)] if result.reasoning else []
        items += [self._item("output_text", result.text)] if result.text or not result.calls else []
        return self._response(items + self._call_items(result), result)

    def _event(self, name: str, /, **fields: Any) -> str:
        data = {"type": f"response.{name}", "sequence_number": next(self._numbers)} | fields
        return f"event: response.{name}\n{event(data)}"

    def _of_open_item(self, name: str, **fields: Any) -> str:
        place = {
            "item_id": self._item(self._open_kind, None)["id"],
            "output_index": len(self._done),
            "content_index": 0,
        }
        return self._event(name, **place, **fields, **({"logprobs": []} if name.startswith("output_text") else {}))

    def opening(self) -> Iterator[str]:
        for name in ("created", "in_progress"):
            yield self._event(name, response=self._response([]))

    def part(self, delta: Delta) -> Iterator[str]:
        for kind, text in zip(("reasoning_text", "output_text"), delta, strict=True):
            if text:
                yield from self._begin(kind)
                self._text += text
                yield self._of_open_item(f"{kind}.delta", delta=text)

    def _begin(self, kind: str) -> Iterator[str]:
        if kind != self._open_kind:
            yield from self._end_item()
            self._open_kind = kind
            yield self._event(
                "output_item.added", output_index=len(self._done), item=self._item(kind, None, "in_progress")
            )
            yield self._of_open_item("content_part.added", part=_content(kind, ""))

    def _end_item(self) -> Iterator[str]:
        if kind := self._open_kind:
            yield self._of_open_item(f"{kind}.done", text=self._text)
            yield self._of_open_item("content_part.done", part=_content(kind, self._text))
            yield self._add(self._item(kind, self._text))
        self._open_kind = ""
        self._text = ""

    def _add(self, item: Json) -> str:
        self._done.append(item)
        return self._event("output_item.done", output_index=len(self._done) - 1, item=item)

    def ending(self, result: Result) -> Iterator[str]:
        if not result.calls:
            yield from self._begin("output_text")
        yield from self._end_item()
        for item in self._call_items(result):
            begun = item | {"arguments": "", "status": "in_progress"}
            place = {"output_index": len(self._done)}
            yield self._event("output_item.added", item=begun, **place)
            place |= {"item_id": item["id"]}
            yield self._event("function_call_arguments.delta", delta=item["arguments"], **place)
            yield self._event("function_call_arguments.done", name=item["name"], arguments=item["arguments"], **place)
            yield self._add(item)
        yield self._event("incomplete" if result.is_cut else "completed", response=self._response(self._done, result))

    def failure(self, error: Exception) -> Iterator[str]:
        """OpenAI's SDK raises for the field `error`, and other clients read the event's own."""
        body = error_body(error)
        yield "event: error\n" + event(body["error"] | body | {"type": "error", "sequence_number": next(self._numbers)})


def _content(kind: str, text: str) -> Json:
    return {"type": kind, "text": text} | ({"annotations": []} if kind == "output_text" else {})
