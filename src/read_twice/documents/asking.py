"""What `read-twice ask` does with a reader: streamed answers, a file of questions, or a conversation."""

import contextlib
import importlib
import json
import sys
import textwrap
import time
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from torch import Tensor
from transformers.generation.streamers import BaseStreamer

from read_twice.documents.memory import Passage
from read_twice.documents.reader import Answer, Reader
from read_twice.support.files import append_line
from read_twice.support.statistics import proportion
from read_twice.text.detokenizer import Detokenizer
from read_twice.text.files import printable
from read_twice.text.frame import Framer
from read_twice.text.questions import contains
from read_twice.text.reasoning import may_open_reasoning

Record = dict[str, Any]
NEAREST = "The nearest passages are:"


class AnswerStreamer(BaseStreamer):
    """Prints an answer as it is written, without any reasoning before it."""

    def __init__(self, framer: Framer) -> None:
        self.framer = framer
        self.printed = 0
        self.has_seen_the_prompt = False
        self.marked = Detokenizer(framer.tokenizer)
        self.plain = Detokenizer(framer.tokenizer, skips_special_tokens=True)

    def not_found(self, reason: str, is_declined: bool) -> None:
        """`Reader.ask` calls this before any token."""
        if is_declined:
            print(reason, end="")
        else:
            print(f"{reason} The answer below may be invented.", file=sys.stderr, flush=True)

    def put(self, value: Tensor) -> None:
        if not self.has_seen_the_prompt:
            self.has_seen_the_prompt = True
            return
        reasoning, text = self._reply_after(value.flatten().tolist(), is_last=False)
        if reasoning is not None or not may_open_reasoning(text):
            self._print(text)

    def end(self) -> None:
        _, text = self._reply_after([], is_last=True)
        self._print(text + "\n")

    def _reply_after(self, ids: list[int], is_last: bool) -> tuple[str | None, str]:
        self.marked.add(ids, is_last)
        self.plain.add(ids, is_last)
        return self.framer.split_reply(self.marked.text, self.plain.text)

    def _print(self, text: str) -> None:
        print(text[self.printed :], end="", flush=True)
        self.printed = max(self.printed, len(text))


def print_sources(answer: Answer, are_wanted: bool) -> None:
    """Those of a declined question are always shown, in place of an answer."""
    is_declined = answer.found is False and not answer.text
    if answer.sources and (is_declined or are_wanted):
        print(f"{NEAREST}\n" * is_declined + described(answer.sources))


def described(sources: Sequence[Passage]) -> str:
    """Each under its place and its headings, for people to read."""
    lines = []
    for source in sources:
        place = f"{source.document}, page {source.page}" if source.page else f"{source.document}:{source.line}"
        place += f", whose file is {source.stale}" if source.stale else ""
        words = printable(" ".join(source.text.split()))
        above = [line for line in source.context.split("\n") if not source.document.endswith(line)]
        context = printable(" > ".join(" ".join(line.split()) for line in above))
        lines += [f"  [{printable(place)}] {context}".rstrip(), textwrap.indent(textwrap.fill(words, 96), "    ")]
    return "\n".join(lines)


def stream_answer(reader: Reader, question: str, **options: Any) -> Answer:
    """`options`, here and below, are `Reader.ask`'s."""
    return reader.ask(question, streamer=AnswerStreamer(reader.framer), **options)


def answer_all(reader: Reader, records: Sequence[Record], out: Path | None, start: float, **options: Any) -> None:
    """Writes each answer as a JSON line as soon as it is made, and then the time since `start` and any accuracy."""
    verdicts = []
    try:
        for record in _answered(reader, records, options):
            if out:
                append_line(out, json.dumps(record))
            else:
                print(json.dumps(record), flush=True)
            verdicts.append(record.get("correct"))
    except KeyboardInterrupt:
        if out and verdicts:
            print(f"Stopped. {out} holds the first {len(verdicts):,} of {len(records):,}.", file=sys.stderr)
        raise
    scored = [verdict for verdict in verdicts if verdict is not None]
    accuracy = f" Accuracy on {len(scored):,}, %: {proportion(scored).percent()}." if scored else ""
    print(f"Answered {len(records):,} in {time.perf_counter() - start:.1f} s.{accuracy}", file=sys.stderr)


def _answered(reader: Reader, records: Sequence[Record], options: dict[str, Any]) -> Iterator[Record]:
    """Each record with its `output`, `found` and `sources`, and any `reasoning`, `reason` and `correct`."""
    for first in range(0, len(records), options["batch_size"]):
        batch = records[first : first + options["batch_size"]]
        for record, answer in zip(batch, reader.ask([record["question"] for record in batch], **options), strict=True):
            remarks = {name: text for name in ("reasoning", "reason") if (text := getattr(answer, name))}
            verdict = {"correct": contains(answer.text, record["answers"])} if "answers" in record else {}
            sources = {"sources": [asdict(source) for source in answer.sources]}
            yield record | {"output": answer.text, "found": answer.found} | remarks | verdict | sources


def converse(reader: Reader, shows_sources: bool, **options: Any) -> None:
    """Until an empty line or the end of the input. A question that is refused or interrupted ends nothing."""
    with contextlib.suppress(ImportError):
        importlib.import_module("readline")  # gives `input` its editing keys; Windows' console has its own
    print("Ask your questions. Ctrl-C stops an answer, and an empty line ends the conversation.", file=sys.stderr)
    history: list[Answer] = []
    while True:
        try:
            question = input("> ").strip()
        except EOFError:
            question = ""
        if not question:
            return
        try:
            history.append(stream_answer(reader, question, history=history, **options))
        except ValueError as error:
            print(f"error: {error}", file=sys.stderr)
        except KeyboardInterrupt:
            print()
        else:
            print_sources(history[-1], shows_sources)
