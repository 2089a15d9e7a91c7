"""`read-twice serve` in this process, on a loopback port, with the real `openai` client."""

import socket
import subprocess
import sys
import threading
import time
from contextlib import contextmanager, suppress
from types import SimpleNamespace
from unittest import mock

import pytest

from read_twice.cli.main import main


def _free_port():
    with socket.create_server(("127.0.0.1", 0)) as free:
        return free.getsockname()[1]


def start(*arguments):
    """Runs the command up to where it would listen. Gives its engine, or else the command's exit status."""
    pytest.importorskip("uvicorn")
    from read_twice.server import app

    with mock.patch.object(app, "Server") as server, mock.patch.object(app.Engine, "stop"):
        status = main(["serve", *map(str, arguments), "--device", "cpu", "--port", str(_free_port())])
    return status or server.call_args.args[0]


@contextmanager
def serving(model, *flags):
    """Gives a client. Its `model` is the model's name, and its `engine` the server's."""
    engine = start(model, *flags)
    assert not isinstance(engine, int), "the server did not start"
    from read_twice.server.app import Server

    server = Server(engine)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        try:
            with _client(model, listener.getsockname()[1]) as client:
                client.engine = engine
                yield client
        finally:
            server.should_exit = True
            engine.stop(10)
            thread.join(10)


def _client(model, port):
    openai = pytest.importorskip("openai")
    direct = openai.DefaultHttpxClient(trust_env=False, verify=False)
    client = openai.OpenAI(
        base_url=f"http://127.0.0.1:{port}/v1", api_key="-", max_retries=0, timeout=60, http_client=direct
    )
    client.model = str(model)
    return client


@contextmanager
def served_by_a_process(model, *flags):
    """As `serving`, with the command as users start it."""
    port = _free_port()
    command = [sys.executable, "-m", "read_twice", "serve", model, "--port", port, "--device", "cpu", *flags]
    with subprocess.Popen(list(map(str, command))) as process:
        try:
            for _ in range(1200):
                assert process.poll() is None, "the server did not start"
                with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
                    break
                time.sleep(0.1)
            with _client(model, port) as client:
                client.process = process
                yield client
        finally:
            process.terminate()


def said(*texts):
    """The user's and the assistant's messages in turn."""
    return [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(texts)]


def chat(client, *texts, **fields):
    """The answer's `text`, `calls`, `finish`, and its counts of `prompt` and `cached` tokens, streamed or not."""
    usual = {"model": client.model, "messages": said(*texts), "max_tokens": 6, "temperature": 0}
    reply = client.chat.completions.create(**usual | fields)
    chunks = list(reply) if fields.get("stream") else [reply]
    choices = [choice for chunk in chunks for choice in chunk.choices]
    parts, usage = [choice.delta if fields.get("stream") else choice.message for choice in choices], chunks[-1].usage
    return SimpleNamespace(
        text="".join(part.content or "" for part in parts),
        calls=[(call.function.name, call.function.arguments) for part in parts for call in part.tool_calls or ()],
        reasoning="".join(getattr(part, "reasoning_content", "") for part in parts),
        ours=chunks[-1].read_twice,
        finish=choices[-1].finish_reason,
        prompt=usage.prompt_tokens,
        cached=usage.prompt_tokens_details.cached_tokens,
    )


def generated(model, tokenizer, ids, count=6, **options):
    """What plain `generate` writes."""
    written = model.generate(ids, max_new_tokens=count, **options)[0, ids.shape[1] :]
    return tokenizer.decode(written, skip_special_tokens=True)


def in_letters(model, tokenizer):
    """Lets a random model write lower-case letters, so that its answers survive as text."""
    letters = {tokenizer.convert_tokens_to_ids(letter) for letter in "abcdefghijklmnopqrstuvwxyz"}
    model.generation_config.sequence_bias = [[[token], 50.0] for token in letters]
    return model


@contextmanager
def writing(tokenizer, text):
    """Makes the served model write this, as far as any grammar allows."""
    from read_twice.server.service import Service

    ids, steering = tokenizer.encode(text, add_special_tokens=False), Service._steering

    def steered(service, answer, width):
        def favour(input_ids, scores):
            scores = scores.clone()
            scores[:, ids[input_ids.shape[1] - width :][:1]] += 1000
            return scores

        options = steering(service, answer, width)
        options["logits_processor"].insert(0, favour)
        return options

    with mock.patch.object(Service, "_steering", steered):
        yield
