"""Our float32, int8 and int4 models through `generate`, beside llama.cpp's types on the same weights."""

import itertools
import math
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from transformers.generation import BaseStreamer

from benchmarks.harness import Harness, Phases, in_turns
from benchmarks.speed.neighbour import busy_neighbour
from benchmarks.speed.subjects import NARROW, SmolLM2, Subject
from read_twice.kernels.extension import new_floats

ROUNDS = 5  # the range of five ratios holds their true median with a chance of 94%
THEIRS = ("F32", "F16", "Q8_0", "Q4_0")
PROMPT, BATCH_PROMPT, SHORT_PROMPT, LONG_CONTEXT, NEW_TOKENS = 512, 128, 32, 4096, 32


class Clock(BaseStreamer):
    """Notes when `generate` hands over the prompt, and then each new token."""

    def __init__(self) -> None:
        self.start, self.times = time.perf_counter(), []

    def put(self, value: torch.Tensor) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        pass

    def phases(self, new: int) -> Phases:
        """Up to the first new token, and from there to the last."""
        if len(self.times) != 1 + new:
            raise SystemExit(f"`generate` wrote {len(self.times) - 1} tokens instead of {new}.")
        return Phases(self.times[1] - self.start, self.times[-1] - self.times[1])


def timed_generate(model: Any, ids: torch.Tensor, new: int) -> Phases:
    clock = Clock()
    model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=new, do_sample=False, streamer=clock)
    return clock.phases(new)


def contenders(
    subject: Subject, ours: tuple[str, ...], theirs: tuple[str, ...], batch: int, prompt: int
) -> dict[str, Callable[[], Phases]]:
    """Each reads a prompt and takes NEW_TOKENS steps. Our first token comes with the prompt, so it is one more."""
    peer = subject.peer  # first, while no model of ours takes memory
    ids, calls = torch.randint(subject.ours("float32").config.vocab_size, (batch, prompt)), {}
    for kind in ours:
        timed_generate(subject.ours(kind), ids[:, :16], 2)  # llama.cpp's warm-up is 16 tokens too
        calls[f"ours, {kind}"] = partial(timed_generate, subject.ours(kind), ids, NEW_TOKENS + 1)
    for kind, settings in itertools.product(theirs, peer.settings(prompt * batch)):
        calls[f"llama.cpp, {kind}, {settings}"] = partial(peer.time, kind, settings, batch, prompt, NEW_TOKENS)
    return calls


def case(subject: Subject, work: str, batch: int, length: int, tokens: int) -> dict[str, Any]:
    """`length` is the prompt's, and `tokens` is how many a time is for."""
    return {"model": subject.name, "work": work, "batch": batch, "length": length, "tokens": tokens}


def record(bench: Harness, cases: list[dict[str, Any] | None], times: dict[str, list[Phases]]) -> None:
    """One case for each phase, or None to leave that out."""
    for phase, wanted in enumerate(cases):
        if wanted and bench.wants(**wanted):
            bench.record({name: [turn[phase] for turn in turns] for name, turns in times.items()})


def memory_alone(model: Any, prompt: int) -> Callable[[], Phases]:
    """Times a plain sum over the bytes that the steps must read: the weights, and the state."""
    cache = model(torch.zeros(1, prompt + NEW_TOKENS // 2, dtype=torch.long), logits_to_keep=1).cache
    block = new_floats([int(sum(weight.nbytes for weight in model.parameters()) + cache.nbytes) // 4], zeroed=True)

    def read() -> Phases:
        start = time.perf_counter()
        for _ in range(NEW_TOKENS // 4):
            block.sum()
        return Phases(math.inf, 4 * (time.perf_counter() - start))

    return read


def prefill_and_decode(bench: Harness, subject: Subject) -> None:
    prompt = SHORT_PROMPT if subject.is_large else PROMPT
    prefill, decode = case(subject, "prefill", 1, prompt, prompt), case(subject, "decode", 1, prompt, NEW_TOKENS)
    if bench.wants(**decode):
        calls = contenders(subject, subject.kinds, ("Q8_0",) if subject.is_large else THEIRS, 1, prompt)
        times = in_turns(calls | {"memory alone": memory_alone(subject.ours("int8"), prompt)}, ROUNDS, budget=200)
        record(bench, [None if subject.is_large else prefill], {name: times[name] for name in calls})
        record(bench, [None, decode], times)


def batch_decode(bench: Harness, subject: Subject) -> None:
    if bench.wants(**(wanted := case(subject, "decode", 8, BATCH_PROMPT, 8 * NEW_TOKENS))):
        calls = contenders(subject, ("int8",), ("Q8_0",), 8, BATCH_PROMPT)
        record(bench, [None, wanted], in_turns(calls, ROUNDS, budget=20))


def beside_a_neighbour(bench: Harness, subject: Subject) -> None:
    """One thread and two take turns beside the same process."""
    wanted, calls = case(subject, "decode beside a busy process", 1, SHORT_PROMPT, NEW_TOKENS), {}

    def on(threads: int, call: Callable[[], Phases]) -> Phases:
        torch.set_num_threads(threads)
        return call()

    for threads in (1, 2):
        torch.set_num_threads(threads)
        if bench.wants(**wanted):
            for name, call in contenders(subject, ("int8",), ("Q8_0",), 1, SHORT_PROMPT).items():
                calls[threads, name] = partial(on, threads, call)
    with busy_neighbour():
        times = in_turns(calls, ROUNDS, budget=20)
    for threads in (1, 2):
        torch.set_num_threads(threads)
        record(bench, [None, wanted], {name: turns for (count, name), turns in times.items() if count == threads})


def decode_in_long_context(bench: Harness, subject: SmolLM2) -> None:
    """Each contender reads the context once, and then takes all its rounds, so they do not alternate."""
    wanted = case(subject, "decode", 1, LONG_CONTEXT, NEW_TOKENS)
    if not bench.wants(**wanted):
        return
    times = {}
    for kind in ("int8", NARROW):
        model = subject.ours(kind)
        ids = torch.randint(model.config.vocab_size, (1, LONG_CONTEXT))
        clock = Clock()
        model.generate(ids, max_new_tokens=1 + ROUNDS * NEW_TOKENS, do_sample=False, streamer=clock)
        times[f"ours, {kind}"] = [end - start for start, end in itertools.pairwise(clock.times[1::NEW_TOKENS])]
    for settings in subject.peer.settings(LONG_CONTEXT):
        rounds = subject.peer.decode_at_depth("Q8_0", settings, LONG_CONTEXT, NEW_TOKENS, ROUNDS)
        times[f"llama.cpp, Q8_0, {settings}"] = rounds
    bench.record(times)
