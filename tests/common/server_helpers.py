"""`read-twice serve` in this process, on a loopback port, with the real `openai` client."""

import pickle
import queue
import signal
import socket
import subprocess
import sys
import threading
import time
from contextlib import ExitStack, contextmanager, suppress
from types import SimpleNamespace
from unittest import mock

import pytest

from read_twice.cli.main import main
from read_twice.server import stand_in


class _Queue(queue.Queue):
    def put(self, item):
        super().put(pickle.loads(pickle.dumps(item)))

    def cancel_join_thread(self):
        pass


def _pipe(duplex):
    messages = _Queue()
    return SimpleNamespace(recv=messages.get), SimpleNamespace(send=messages.put, close=lambda: None)


class _Process:
    """A thread in place of the model's process, which would spend seconds on importing torch."""

    def __init__(self, target, args, **_):
        run_engine, load, *rest = args
        self.start = threading.Thread(
            target=run_engine, args=(pickle.loads(pickle.dumps(load)), *rest), daemon=True
        ).start
        self.is_running = True

    def is_alive(self):
        return self.is_running

    def terminate(self):
        self.is_running = False

    def join(self, timeout=None):
        pass


@contextmanager
def _without_processes():
    from transformers.cli.serving import model_manager, utils

    context = SimpleNamespace(Queue=_Queue, Process=_Process, Pipe=_pipe)
    with ExitStack() as patches:
        for owner, name, value in [
            (model_manager, "multiprocessing", SimpleNamespace(get_context=lambda _: context)),
            (model_manager, "freeze_garbage_collector", lambda: None),
            (utils, "freeze_garbage_collector", lambda: None),
            (getattr(utils, "GenerateRunner", utils), "log_stats", lambda _: None),  # it would outlive the test
            (sys.modules["gc"], "unfreeze", lambda: None),
            (signal, "signal", lambda *_: None),
            # The command changes these for good, since it has a process to itself.
            (sys, "argv", sys.argv),
            (sys, "excepthook", sys.excepthook),
            *((loader, "from_pretrained", vars(loader)["from_pretrained"]) for loader in stand_in.LOADERS),
        ]:
            patches.enter_context(mock.patch.object(owner, name, value, create=True))
        yield


def start(*arguments):
    """Runs the command up to where it would listen. Gives the application, or else the command's exit status."""
    uvicorn = pytest.importorskip("uvicorn")
    with _without_processes(), mock.patch.object(uvicorn, "Config") as config, mock.patch.object(uvicorn, "Server"):
        try:
            return main(["serve", *map(str, arguments), "--device", "cpu"])
        except SystemExit as ended:
            return ended.code or config.call_args.args[0]


@contextmanager
def serving(model, *flags):
    """Gives a client. Its `model` is the model's name."""
    uvicorn = pytest.importorskip("uvicorn")
    app = start(model, *flags)
    assert not isinstance(app, int), "the server did not start"
    server = uvicorn.Server(uvicorn.Config(app, log_config=None, lifespan="off", ws="none"))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        try:
            with _client(model, listener.getsockname()[1]) as client:
                yield client
        finally:
            server.should_exit = True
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
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [sys.executable, "-m", "read_twice", "serve", model, "--port", port, "--device", "cpu", *flags]
    with subprocess.Popen(list(map(str, command))) as process:
        try:
            for _ in range(1200):
                assert process.poll() is None, "the server did not start"
                with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
                    break
                time.sleep(0.1)
            with _client(model, port) as client:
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
