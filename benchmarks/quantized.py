"""Our float32, int8 and int4 models through `generate`, beside llama.cpp's types on the same weights."""

import itertools
import math
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from harness import Harness, Phases, in_turns
from llama_cpp import Settings
from neighbour import busy_neighbour
from subjects import SmolLM2, Subject
from transformers.generation import BaseStreamer

from read_twice import Reader, jrt_prompt
from read_twice.conversion.selection.probes import invent_probes
from read_twice.kernels.extension import new_floats

ROUNDS = 5  # the range of five ratios holds their true median with a chance of 94%
THEIRS = ("F32", "F16", "Q8_0", "Q4_0")
PROMPT, BATCH_PROMPT, SHORT_PROMPT, DOCUMENT, NEW_TOKENS = 512, 128, 32, 8192, 32
LATER_QUESTIONS = 3
DOCUMENT_SEED = 1000  # `convert` chooses the skimming heads on documents of other seeds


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
    """Times a plain sum over the bytes that the steps must read: the weights, and the state as far as it is filled."""
    model(torch.zeros(1, 1, dtype=torch.long), cache=(cache := model.cache_class()))
    filled = (prompt + NEW_TOKENS / 2) / model.config.slots if model.config.slots else 1
    block = new_floats(
        [int(sum(weight.nbytes for weight in model.parameters()) + filled * cache.nbytes) // 4], zeroed=True
    )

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


def invented_document(tokenizer: Any) -> tuple[str, list[str]]:
    """DOCUMENT tokens of invented facts, and questions about the first part."""
    text, probes = invent_probes(DOCUMENT_SEED, 1 + LATER_QUESTIONS)
    seeds = itertools.count(DOCUMENT_SEED + 1)
    while len(ids := tokenizer.encode(text, add_special_tokens=False, verbose=False)) < DOCUMENT:
        text += "\n\n" + invent_probes(next(seeds), 0)[0]
    return tokenizer.decode(ids[:DOCUMENT]), [probe.question for probe in probes]


def long_document(bench: Harness, subject: SmolLM2) -> None:
    """We skim and read what the question picks. llama.cpp's teacher reads all of it, and keeps that in its cache."""
    first, later = (case(subject, f"{which} answer", 1, DOCUMENT, NEW_TOKENS) for which in ("first", "later"))
    if not (bench.wants(**first) or bench.wants(**later)):
        return
    model, tokenizer, peer = subject.ours("int8"), subject.tokenizer, subject.peer
    document, questions = invented_document(tokenizer)
    prompts = [jrt_prompt(tokenizer, document, question, repeats=1)["input_ids"] for question in questions]
    columns = zip(*(ids[0].tolist() for ids in prompts), strict=False)
    shared = next(place for place, tokens in enumerate(columns) if len(set(tokens)) > 1)
    asked = round(sum(ids.shape[1] - shared for ids in prompts[1:]) / LATER_QUESTIONS)
    reader = Reader(model, tokenizer, document)

    def ask(question: str) -> float:
        clock = Clock()
        reader.ask(question, max_new_tokens=NEW_TOKENS, eos_token_id=None, streamer=clock)
        return sum(clock.phases(NEW_TOKENS))

    def ours() -> Phases:
        """What a question costs depends on the passages that it picks, so the later time is a mean."""
        whole = sum(timed_generate(model, prompts[0], NEW_TOKENS))
        return Phases(whole, sum(map(ask, questions[1:])) / LATER_QUESTIONS)

    def name(settings: Settings) -> str:
        return f"llama.cpp, Q8_0, {settings}"

    trials = {each: peer.answers("Q8_0", each, shared // 4, asked, NEW_TOKENS) for each in peer.settings(DOCUMENT)}
    for_first, for_later = (min(trials, key=lambda each: trials[each][phase]) for phase in range(2))
    before, theirs, after = ours(), peer.answers("Q8_0", for_first, shared, asked, NEW_TOKENS), ours()
    record(bench, [first], {"ours, int8": [before, after], name(for_first): [theirs]})
    if bench.wants(**later):
        times = {"ours, int8": [before.second, after.second], name(for_first): [theirs.second]}
        if for_later != for_first:
            times[name(for_later)] = [peer.later_answer("Q8_0", for_later, shared, asked, NEW_TOKENS)]
        bench.record(times)
