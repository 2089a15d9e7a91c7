"""What `read-twice ask` does: streamed answers, a file of questions, or a conversation."""

import contextlib
import importlib
import sys
import textwrap
from collections.abc import Iterator, Sequence
from typing import Any, Protocol

from transformers import PreTrainedTokenizerBase, TextStreamer

from read_twice.data.documents import printable
from read_twice.data.questions import contains
from read_twice.reader.reader import Answer
from read_twice.reader.stores import Passage


class Asker(Protocol):
    def __call__(self, questions: list[str], **options: Any) -> list[Answer]: ...


def print_sources(sources: Sequence[Passage]) -> None:
    for source in sources:
        place = f"{source.document}, page {source.page}" if source.page else f"{source.document}:{source.line}"
        words = printable(" ".join(source.text.split()))
        print(f"  [{printable(place)}]\n{textwrap.indent(textwrap.fill(words, 96), '    ')}")


def stream_answer(ask: Asker, tokenizer: PreTrainedTokenizerBase, question: str, **options: Any) -> Answer:
    streamer = TextStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True, clean_up_tokenization_spaces=False)
    return ask([question], streamer=streamer, **options)[0]


def answer_records(ask: Asker, records: Sequence[dict[str, Any]], batch_size: int) -> Iterator[dict[str, Any]]:
    """Each record with its `output` and `sources`, and with `correct` if it has `answers`."""
    for first in range(0, len(records), batch_size):
        batch = records[first : first + batch_size]
        for record, answer in zip(batch, ask([record["question"] for record in batch]), strict=True):
            verdict = {"correct": contains(answer.text, record["answers"])} if "answers" in record else {}
            yield record | {"output": answer.text} | verdict | _source_fields(answer.sources)


def _source_fields(sources: Sequence[Passage]) -> dict[str, list[Any]]:
    if not sources:
        return {"sources": []}
    columns = map(list, zip(*sources, strict=True))
    return dict(zip(("sources", "source_files", "source_lines", "source_pages"), columns, strict=True))


def converse(ask: Asker, tokenizer: PreTrainedTokenizerBase, shows_sources: bool) -> None:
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
            history.append(stream_answer(ask, tokenizer, question, history=history))
        except ValueError as error:
            print(f"error: {error}", file=sys.stderr)
        except KeyboardInterrupt:
            print()
        else:
            print_sources(history[-1].sources if shows_sources else ())
