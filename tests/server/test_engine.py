"""Requests at the same time: they share steps, and none can change, hang or starve another."""

import json
import random
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from unittest import mock

import pytest
from helpers import byte_tokenizer, text_model
from selection_helpers import chat_ids, selecting
from server_helpers import chat, generated, in_letters, said, serving

from read_twice.runtime.decoding import Decoder

openai = pytest.importorskip("openai")
pytest.importorskip("uvicorn")
from read_twice.server import engine  # noqa: E402
from read_twice.server.job import Channel, Refusal  # noqa: E402
from read_twice.server.settings import MAX_BODY  # noqa: E402

TOKENIZER = byte_tokenizer(chat=True)


def save(model, folder):
    in_letters(model, TOKENIZER).save_pretrained(folder)
    TOKENIZER.save_pretrained(folder)
    return model


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    save(text_model("ssm"), folder := tmp_path_factory.mktemp("served"))
    with serving(folder) as client:
        yield client


@contextmanager
def held(client):
    """Keeps the engine busy, so that requests wait."""
    is_free, has_begun = threading.Event(), threading.Event()
    client.engine.submit([engine.Waiting(lambda *_: has_begun.set() or is_free.wait(30), Channel(lambda _: None))])
    has_begun.wait(30)
    try:
        yield
    finally:
        is_free.set()


def together(client, requests):
    with ThreadPoolExecutor(len(requests)) as pool:
        with held(client):
            answers = [pool.submit(chat, client, text, **fields) for text, fields in requests]
            while len(client.engine._waiting) < len(requests):
                time.sleep(0.01)
        return [answer.exception() or answer.result() for answer in answers]


@pytest.mark.parametrize("build", [selecting, lambda: text_model("jrt"), lambda: text_model("ssm")])
def test_waiting_requests_share_their_steps_and_get_their_own_answers(build, tmp_path):
    model, lengths = save(build(), tmp_path), [1, 3, 9, 4, 12, 7, 2, 6, 5, 8]
    requests = [("Hi " * length, {"max_tokens": length}) for length in lengths]
    with serving(tmp_path) as client:
        sizes = []
        client.engine._service.model.lm_head.register_forward_pre_hook(lambda _, given: sizes.append(len(given[0])))
        answers = together(client, requests)
    assert [a.text for a in answers] == [generated(model, TOKENIZER, chat_ids("Hi " * n), n) for n in lengths]
    assert 6 <= max(sizes) <= engine.MAX_BATCH
    assert len(sizes) < sum(lengths) / 2


def test_a_seed_is_its_own_requests_alone(client):
    seeded, free = {"temperature": 5, "seed": 3, "max_tokens": 12}, {"temperature": 5, "max_tokens": 12}
    beams = seeded | {"extra_body": {"generation_config": {"num_beams": 2}}}
    alone, after = chat(client, "Hi", **seeded).text, chat(client, "Hi", **free).text
    mixed = together(client, [("Hi", fields) for fields in (free, seeded, beams, {"logit_bias": {"999": 1}}, seeded)])
    assert (mixed[1].text, mixed[4].text, mixed[2].text) == (alone, alone, chat(client, "Hi", **beams).text)
    assert isinstance(mixed[3], openai.BadRequestError)
    chat(client, "Hi", **seeded)
    assert chat(client, "Hi", **free).text != after


@pytest.mark.parametrize("limit", [8, 60])
def test_alone_an_answer_reads_its_forced_tokens_in_one_pass_and_is_the_same(client, limit):
    schema = {"type": "object", "properties": {"letter": {"enum": list("abcdef")}}, "required": ["letter"]}
    form = {"type": "json_schema", "json_schema": {"name": "choice", "schema": schema}}
    fields = {"response_format": form, "max_tokens": limit, "temperature": 5, "seed": 1}
    stepped, _ = together(client, [("Hi", fields), ("Ho", {"max_tokens": limit})])
    with mock.patch.object(Decoder, "read", autospec=True, side_effect=Decoder.read) as read:
        alone = chat(client, "Hi", **fields)
    assert (alone.text, alone.finish) == (stepped.text, stepped.finish)
    assert read.call_count < len(alone.text) - 2


def test_a_long_answer_that_is_written_alone_lets_others_in(client, monkeypatch):
    monkeypatch.setattr(engine, "PATIENCE", 0)
    expected, lookup = chat(client, "Hi").text, {"generation_config": {"prompt_lookup_num_tokens": 1}}
    endless = {"model": client.model, "messages": said("Ho"), "max_tokens": 100_000, "extra_body": lookup}
    with client.chat.completions.create(**endless, stream=True):
        assert chat(client, "Hi").text == expected


def test_a_full_queue_and_a_large_body_are_refused_at_once(client, monkeypatch):
    monkeypatch.setattr(engine, "MAX_WAITING", 1)
    with held(client), pytest.raises(openai.RateLimitError, match="queue is full"):
        client.completions.create(model=client.model, prompt=["a", "b"])
    assert raw(client, "/v1/chat/completions", b"", length=MAX_BODY + 1) == 413


def test_a_failure_of_the_model_ends_its_requests_and_not_the_server(client):
    chat(client, "Hi")
    with mock.patch("read_twice.server.batch.Batch._regroup", side_effect=RuntimeError("no memory")):
        assert isinstance(together(client, [("Hi", {})])[0], openai.InternalServerError)
    assert chat(client, "Hi").finish == "length"


def raw(client, path, body, length=None, waits=True):
    """The status of a request that no client library has checked."""
    with socket.create_connection((client.base_url.host, client.base_url.port), timeout=60) as connection:
        head = f"POST {path} HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\nContent-Type: application/json\r\n"
        head += f"Content-Length: {length or len(body)}\r\n\r\n"
        connection.sendall(head.encode() + body)
        if not waits:
            return None
        reply = connection.makefile("rb")
        status = int(reply.readline().split()[1])
        assert status != 200 or b'"error"' not in reply.read()
        return status


def test_a_hundred_mixed_requests_each_get_their_due(client):
    route, good = "/v1/chat/completions", {"messages": said("Hi"), "max_tokens": 3}
    expected, rng = chat(client, "Hi", max_tokens=3).text, random.Random(0)
    bad = [b"", b"[1]", b"{", b"[" * 10**5, b"\xff\xfe\x00", b'{"messages": NaN}', b'{"messages": [["\\ud800"]]}']
    bad += [json.dumps(good | {name: [{}]}).encode() for name in ("tools", "stop", "seed", "messages", "tool_choice")]
    endless = [json.dumps(good | {"max_tokens": 10**5, "stream": stream}).encode() for stream in (True, False)]
    kinds = {
        lambda: chat(client, "Hi", max_tokens=3, stream=rng.random() < 0.5).text == expected: 40,
        lambda: raw(client, route, rng.choice(bad)) == 400: 35,
        lambda: raw(client, route, rng.choice(endless), waits=False) is None: 15,
        lambda: raw(client, route, b"{", length=9, waits=False) is None: 7,
    }
    with ThreadPoolExecutor(8) as pool:
        assert all(pool.map(lambda kind: kind(), rng.choices(list(kinds), list(kinds.values()), k=100)))
    deadline = time.monotonic() + 30
    while client.engine._decoding and time.monotonic() < deadline:
        time.sleep(0.01)
    assert not client.engine._decoding


def test_a_key_is_asked_for(tmp_path):
    save(text_model("ssm"), tmp_path)
    with serving(tmp_path, "--api-key", "s3cret") as client:
        with pytest.raises(openai.AuthenticationError):
            client.models.list()
        assert raw(client, "/v1/completions", b"{}") == 401
        assert client.with_options(api_key="s3cret").models.list().data
    with pytest.raises(Refusal, match="stopping"):
        client.engine.submit([])
