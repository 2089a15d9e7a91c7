"""Corrects what transformers' handlers reply: the counts of tokens, stop texts, and why an answer ended."""

import json
from collections.abc import Iterator
from typing import Any

from read_twice.server.job import Job, RequestStatus
from read_twice.server.settings import say

Json = dict[str, Any]
STREAM_ERROR = '{"error": '


def error_body(message: str) -> Json:
    """OpenAI's clients read `error`, and transformers' own replies have `detail`."""
    return {"error": {"message": message, "type": "invalid_request_error"}, "detail": message}


class StopFilter:
    """Passes a text on in parts, up to the first of the stop texts. It holds back what may be the start of one."""

    def __init__(self, texts: list[str]) -> None:
        self.texts, self.held, self.has_stopped = texts, "", False

    def feed(self, part: str) -> str:
        if self.has_stopped:
            return ""
        text, self.held = self.held + part, ""
        if places := [text.index(stop) for stop in self.texts if stop in text]:
            self.has_stopped = True
            return text[: min(places)]
        starts = (at for at in range(len(text)) if any(stop.startswith(text[at:]) for stop in self.texts))
        safe = next(starts, len(text))
        self.held = text[safe:]
        return text[:safe]


class Reply:
    """One request's reply, whole or streamed, on any of the three endpoints.

    Args:
        job: what the model was told.
        stop: the client's stop texts, which are no part of the answer.
        has_usage_chunk: whether a stream's usage comes in a chunk of its own, or else in the one that ends it.
    """

    def __init__(self, job: Job, stop: list[str], has_usage_chunk: bool) -> None:
        self.job, self.filter, self.has_usage_chunk = job, StopFilter(stop), has_usage_chunk
        self.ending: Json = {}  # a stream's last chunk, with its usage

    def whole(self, body: Json) -> Json:
        if "choices" not in body:
            return self._response(body)
        self._count(body["usage"], "prompt_tokens", "completion_tokens")
        self._finish(body["choices"][0], body["usage"]["completion_tokens"])
        return self._named(body)

    def events(self, text: str) -> Iterator[str]:
        """The corrected form of some of a stream's events. Those that end it wait for `last_events`."""
        for data in (event.removeprefix("data: ") for event in text.split("\n\ndata: ")):
            if data.startswith(STREAM_ERROR):
                yield _event(error_body(_message_of(data)))
            elif (chunk := self._chunk(json.loads(data))) is not None:
                yield _event(chunk)

    def last_events(self) -> Iterator[str]:
        if "usage" not in self.ending:  # a stream that failed, or one of /v1/responses
            return
        last = self.whole(self.ending)
        if self.has_usage_chunk:
            yield _event({name: value for name, value in last.items() if name != "usage"})
            last = last | {"choices": []}
        yield _event(last)
        yield "data: [DONE]\n\n"

    def _chunk(self, chunk: Json) -> Json | None:
        if "choices" not in chunk:
            return chunk | {"response": self._response(chunk["response"])} if "response" in chunk else chunk
        if not chunk["choices"] or chunk["choices"][0].get("finish_reason"):
            self.ending = chunk | self.ending
            return None
        holder, name = _place_of_text(chunk["choices"][0])
        if name in holder:
            holder[name] = self.filter.feed(holder[name])
        return self._named(chunk)

    def _response(self, response: Json) -> Json:
        if response.get("usage"):
            self._count(response["usage"], "input_tokens", "output_tokens")
            if response["usage"]["output_tokens"] >= self.job.options["max_new_tokens"]:
                response |= {"status": "incomplete", "incomplete_details": {"reason": "max_output_tokens"}}
        return self._named(response)

    def _finish(self, choice: Json, written: int) -> None:
        holder, name = _place_of_text(choice)
        if (text := self.filter.feed(holder.get(name, "")) + self.filter.held) or name in holder:
            holder[name] = text
        if self.filter.has_stopped and choice["finish_reason"] == "length":
            choice["finish_reason"] = "stop"
        elif choice["finish_reason"] == "tool_calls" and written >= self.job.options["max_new_tokens"]:
            choice["finish_reason"] = "length"  # the last call may be cut short

    def _count(self, usage: Json, read: str, written: str) -> None:
        """`read` and `written` are the endpoint's names for the two counts."""
        prompt_tokens, cached_tokens = RequestStatus(self.job.status).counts()
        usage |= {read: prompt_tokens, "total_tokens": prompt_tokens + usage[written]}
        usage.setdefault(f"{read}_details", {})["cached_tokens"] = cached_tokens
        say(f"Reused {cached_tokens:,} of {prompt_tokens:,} prompt tokens, and wrote {usage[written]:,}.")

    def _named(self, body: Json) -> Json:
        return body | {"model": self.job.document} if self.job.document else body


def _place_of_text(choice: Json) -> tuple[Json, str]:
    holder = choice.get("message", choice.get("delta"))
    return (choice, "text") if holder is None else (holder, "content")


def _message_of(data: str) -> str:
    try:
        return json.loads(data)["error"]
    except ValueError:  # transformers 5.17 does not escape it
        return data.removeprefix(STREAM_ERROR).strip().strip('"}')


def _event(data: Json) -> str:
    return f"data: {json.dumps(data)}\n\n"
