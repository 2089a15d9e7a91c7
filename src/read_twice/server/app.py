"""The routes, and the process that serves them. Each checks its request, and hands the work to the engine."""

import asyncio
import base64
import functools
import json
import socket
import threading
from collections.abc import AsyncIterator, Sequence
from contextlib import suppress
from dataclasses import replace
from types import FrameType
from typing import Any

import torch
import uvicorn
from fastapi import APIRouter, Depends, FastAPI, Request
from fastapi.middleware.cors import CORSMiddleware
from fastapi.responses import JSONResponse, Response, StreamingResponse
from starlette.requests import ClientDisconnect

from read_twice.server.access import (
    is_loopback,
    key_number,
    owner_of,
    require_closed,
    require_json,
    require_known_sender,
)
from read_twice.server.engine import Engine, Task, Waiting
from read_twice.server.items import RecentItems
from read_twice.server.job import Channel, Delta, Job, Refusal
from read_twice.server.replies import ChatReply, CompletionReply, Reply, ResponsesReply, error_body, status_of
from read_twice.server.requests import (
    ChatRequest,
    CompletionRequest,
    EmbeddingsRequest,
    Json,
    ResponsesRequest,
    Writing,
)
from read_twice.server.service import Pause, Service
from read_twice.server.settings import MAX_BODY, ServerSettings, say
from read_twice.support.checks import require

EMBEDDED_TOGETHER = 32


def embed(texts: list[str], as_base64: bool, service: Service, pause: Pause) -> Json:
    """The library would cut a long text in silence."""
    assert service.embedder is not None
    embedder = service.embedder.model
    tokens = 0
    vectors = []
    for number, text in enumerate(texts):
        found = embedder.tokenizer.encode(text)
        require(
            len(found) <= (embedder.max_seq_length or len(found)),
            f"Text {number} of `input` has {len(found):,} tokens, and the embedder reads {embedder.max_seq_length}. "
            "Split it.",
        )
        tokens += len(found)
    for start in range(0, len(texts), EMBEDDED_TOGETHER):
        pause()
        batch = embedder.encode(
            texts[start : start + EMBEDDED_TOGETHER], convert_to_tensor=True, show_progress_bar=False
        )
        vectors += list(batch.to("cpu", torch.float32).numpy())
    written = [base64.b64encode(vector.tobytes()).decode() if as_base64 else vector.tolist() for vector in vectors]
    return {
        "object": "list",
        "model": service.settings.embedder_name,
        "data": [{"object": "embedding", "index": n, "embedding": vector} for n, vector in enumerate(written)],
        "usage": {"prompt_tokens": tokens, "total_tokens": tokens},
    }


CLIENT_LEFT = 499  # a status that nobody receives
EVENTS = "text/event-stream"


class PendingRequest:
    """One request's work, from the event loop's side. If the client leaves, the work is given up."""

    def __init__(self, request: Request, works: Sequence[Job | Task]) -> None:
        self._loop = asyncio.get_running_loop()
        self._queues = [asyncio.Queue[Any]() for _ in works]
        self._channels = [Channel(functools.partial(self._send, queue)) for queue in self._queues]
        _engine(request).submit([Waiting(*pair) for pair in zip(works, self._channels, strict=True)])
        self._watcher = asyncio.create_task(self._watch(request))

    def _send(self, queue: "asyncio.Queue[Any]", item: Any) -> None:
        with suppress(RuntimeError):  # the loop has closed
            self._loop.call_soon_threadsafe(queue.put_nowait, item)

    async def _watch(self, request: Request) -> None:
        """The server also reports a disconnection once the reply has been sent."""
        try:
            while (await request.receive())["type"] != "http.disconnect":
                pass
        finally:
            for channel in self._channels:
                channel.finish(Refusal(CLIENT_LEFT, "The client has left."))

    async def next(self, index: int = 0) -> Any:
        """A delta, or the outcome."""
        if isinstance(item := await self._queues[index].get(), Exception):
            raise item
        return item

    async def outcome(self, index: int = 0) -> Any:
        while isinstance(item := await self.next(index), Delta):
            pass
        return item


def _engine(request: Request) -> Engine:
    return request.app.state.engine


async def _content(request: Request) -> bytes:
    require_json(request)
    too_large = Refusal(413, f"A request may have at most {MAX_BODY >> 20} MiB.")
    content = bytearray()
    if int(request.headers.get("content-length", 0)) > MAX_BODY:
        raise too_large
    try:
        async for part in request.stream():
            content += part
            if len(content) > MAX_BODY:
                raise too_large
    except ClientDisconnect:
        raise Refusal(CLIENT_LEFT, "The client has left.") from None
    return bytes(content)


async def _require_sender(request: Request) -> None:
    require_known_sender(request)


async def _require_key(request: Request) -> None:
    key_number(request)


def _require_among(names: Sequence[str], name: Any) -> None:
    require(name in (None, *names), f"`model` must be {' or '.join(map(json.dumps, names))}, not {name!r:.200}.")


routes = APIRouter(dependencies=[Depends(_require_key)])


async def _write(request: Request, body_class: type[Writing], reply_class: type[Reply]) -> Response:
    settings = _engine(request).settings
    body = await asyncio.to_thread(body_class.read, await _content(request))
    _require_among(settings.names, body.model)
    document = None if body.model == settings.model else body.model
    require(
        document is None or body_class is not CompletionRequest,
        "Ask about a saved document at /v1/chat/completions or /v1/responses.",
    )
    owner = owner_of(request, body.prompt_cache_key)
    items = request.app.state.items
    if isinstance(body, ResponsesRequest) and isinstance(body.input, list):
        body.input = await asyncio.to_thread(items.resolved, owner, body.input)
    jobs = [replace(job, owner=owner, document=document) for job in await asyncio.to_thread(body.jobs)]
    exchange = PendingRequest(request, jobs)
    reply = reply_class(body, body.model or settings.model, functools.partial(items.keep, owner))
    if not body.stream:
        return JSONResponse(reply.whole([await exchange.outcome(index) for index in range(len(jobs))]))
    return StreamingResponse(_events(exchange, await exchange.next(), reply), media_type=EVENTS)


async def _events(exchange: PendingRequest, item: Any, reply: Reply) -> AsyncIterator[str]:
    """The first `item` has come already, so a bad request has got its status."""
    yield "".join(reply.opening())
    try:
        while isinstance(item, Delta):
            yield "".join(reply.part(item))
            item = await exchange.next()
        yield "".join(reply.ending(item))
    except (ValueError, Refusal) as error:
        yield "".join(reply.failure(error))


@routes.post("/v1/chat/completions")
async def chat_completions(request: Request) -> Response:
    return await _write(request, ChatRequest, ChatReply)


@routes.post("/v1/completions")
async def completions(request: Request) -> Response:
    return await _write(request, CompletionRequest, CompletionReply)


@routes.post("/v1/responses")
async def responses(request: Request) -> Response:
    return await _write(request, ResponsesRequest, ResponsesReply)


@routes.post("/v1/embeddings")
async def embeddings(request: Request) -> Response:
    settings = _engine(request).settings
    require(settings.embedder, "This server has no embedder. Start it without --embedder none.")
    body = await asyncio.to_thread(EmbeddingsRequest.read, await _content(request))
    _require_among([settings.embedder_name, settings.model], body.model)
    task = functools.partial(embed, body.texts(), body.encoding_format == "base64")
    return JSONResponse(await PendingRequest(request, [task]).outcome())


def _described(name: str) -> Json:
    return {"id": name, "object": "model", "created": 0, "owned_by": "local"}


@routes.api_route("/v1/models", methods=["GET", "OPTIONS"])
async def models(request: Request) -> Response:
    return JSONResponse({"object": "list", "data": [*map(_described, _engine(request).settings.names)]})


@routes.get("/v1/models/{name:path}")
async def model(request: Request, name: str) -> Response:
    if name not in _engine(request).settings.names:
        raise Refusal(404, f"There is no model {name!r:.200}. /v1/models lists them.")
    return JSONResponse(_described(name))


async def _refuse(request: Request, error: Exception) -> Response:
    status = status_of(error)
    return JSONResponse(error_body(error), status, {"Retry-After": "1"} if status == 429 else None)


def build_app(engine: Engine) -> FastAPI:
    handlers: Any = {ValueError: _refuse, Refusal: _refuse}
    app = FastAPI(openapi_url=None, exception_handlers=handlers, dependencies=[Depends(_require_sender)])
    app.state.items = RecentItems()
    app.state.engine = engine
    app.include_router(routes)
    app.add_api_route("/health", lambda: {"status": "ok"})
    if engine.settings.allows_any_origin:
        app.add_middleware(
            CORSMiddleware, allow_origins=["*"], allow_methods=["*"], allow_headers=["*"], allow_credentials=True
        )
    return app


GRACE = 3  # seconds for replies to be sent, and then for the engine to pause


class Server(uvicorn.Server):
    """uvicorn would wait for every answer to be finished."""

    def __init__(self, engine: Engine) -> None:
        super().__init__(uvicorn.Config(build_app(engine), ws="none", timeout_graceful_shutdown=GRACE))
        self.engine = engine

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        threading.Thread(target=self.engine.stop).start()  # the signal may have come while this thread held its lock
        super().handle_exit(sig, frame)


def serve(settings: ServerSettings, host: str, port: int) -> None:
    """The port is taken before the model is loaded, and accepts connections only afterwards."""
    try:
        family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM, flags=socket.AI_PASSIVE)[0]
        listener = socket.socket(family, socket.SOCK_STREAM, socket.IPPROTO_TCP)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
    except OSError as error:
        raise OSError(f"{host}:{port} cannot be listened on ({error}). Choose another --host or --port.") from None
    with listener:
        require_closed(str(address[0]), settings)
        engine = Engine(replace(settings, is_local=is_loopback(str(address[0])), hosts=(*settings.hosts, host.lower())))
        say(f"Listening on http://{host}:{port}/v1")
        try:
            Server(engine).run([listener])
        finally:
            engine.stop(GRACE)
