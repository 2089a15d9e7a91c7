"""The JRT paper's six recall tasks: where their data is, and how a row is cut and worded, quirks included."""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from transformers import PreTrainedTokenizerBase

from read_twice.studies.recall.prompts import Item
from read_twice.text.encoding import plain_ids
from read_twice.text.questions import Question
from read_twice.text.records import read_records

ANSWER_LENGTH = 50  # tokens of a context length that are kept free


class Column(NamedTuple):
    task: str
    source: str
    context_length: int


LENGTHS = (512, 1024, 2048)
COLUMNS = {
    **{f"fda-{n}": Column("fda", "hazyresearch/based-fda", n) for n in LENGTHS},
    **{f"swde-{n}": Column("swde", "hazyresearch/based-swde-v2", n) for n in LENGTHS},
    **{f"nq-{n}": Column("nq", f"hazyresearch/based_nq_{n}", 2000) for n in LENGTHS},
    "squad": Column("squad", "hazyresearch/based-squad", 2048),
    "triviaqa": Column("triviaqa", "hazyresearch/based_triviaqa", 2048),
    "drop": Column("drop", "hazyresearch/based_drop", 2048),
}
TASK_NAMES = (*COLUMNS, "fda", "swde", "nq")  # all that a user may ask for
AVERAGED = tuple(name for name in COLUMNS if not name.endswith("-2048"))  # the paper's nine


def read_column(column: Column, tokenizer: PreTrainedTokenizerBase) -> Iterator[Item]:
    for number, (place, row) in enumerate(read_records(column.source, (), split="validation")):
        try:
            item = build_item(column.task, str(number), row, tokenizer, column.context_length)
        except (KeyError, IndexError, TypeError, AttributeError) as error:
            raise ValueError(f"{place}: not a row of the paper's {column.task} task ({error!r}).") from None
        if item is not None:
            yield item


def build_item(
    task: str, name: str, row: dict[str, Any], tokenizer: PreTrainedTokenizerBase, context_length: int | None
) -> Item | None:
    """None for a row that the paper leaves out."""
    has_value = task in ("fda", "swde", "squad")
    text, answers = (row["text"], [row["value"]]) if has_value else (row["context"], list(row["answers"]))
    if context_length is not None:
        sought = {"fda": ("key", "value"), "swde": ("key", "value"), "squad": ("value",)}.get(task, ())
        anchors = answers[:1] if task == "nq" else [row[field] for field in sought]
        if any(len(anchor) < 2 for anchor in anchors):
            return None
        text = _cut(text.strip(), anchors, row, tokenizer, context_length - ANSWER_LENGTH)
    if task == "squad":
        passage = row["context"].partition("Question:")[0]
        return Item(name, row["question"], passage, text.strip(), text.strip(), answers)
    lead, once, twice, cue = _extraction(task, text, row["key"]) if has_value else _completion(task, text, row)
    return Item(name, lead, twice, f"{once} {cue}", f"{twice} {cue}", answers)


def around_answer(question: Question, tokenizer: PreTrainedTokenizerBase, context_length: int) -> Question:
    """Cuts a user's document as the paper cuts NQ's, unless it fits."""
    budget = context_length - ANSWER_LENGTH
    row = {"alt_answers": question.answers[1:]}
    if len(plain_ids(tokenizer, question.context)) <= budget:
        return question
    return question._replace(context=_cut(question.context, question.answers[:1], row, tokenizer, budget).strip())


def _cut(text: str, anchors: list[str], row: dict[str, Any], tokenizer: PreTrainedTokenizerBase, budget: int) -> str:
    """`budget` tokens, from half of that before the first anchor. It knows the answer, so it is for benchmarks only."""

    def places(strings: list[str]) -> list[int]:
        return [match.start() for string in strings if (match := re.search(re.escape(string), text, re.IGNORECASE))]

    ids = plain_ids(tokenizer, text)
    before = 0
    if anchors:
        found = places(anchors) or places(row.get("alt_answers") or [])[:1]
        before = len(plain_ids(tokenizer, text[: min(found, default=-1)]))
        if not found and row.get("tok_pos") is not None and len(ids) > budget:
            before = row["tok_pos"]
    start = max(0, before - budget // 2)
    return tokenizer.decode(ids[start : start + budget], clean_up_tokenization_spaces=False)


def _without_ending(text: str, ending: str) -> str:
    while ending and text.lower().endswith(ending.lower()):
        text = text[: -len(ending)]
    return text


def _extraction(task: str, text: str, key: str) -> tuple[str, str, str, str]:
    """The question, the document as the default and the JRT prompt show it, and the cue."""
    shown = key[:1].upper() + key[1:]
    if task == "fda":
        once = twice = _without_ending(text, f"{key}:").strip("\n").strip(".") + "."
    else:
        text = _without_ending(text.partition("Summary of information above...")[0], f"{key}:")
        once = text.strip().strip(".") + "."
        twice = text.strip("\n").strip(".").strip().removesuffix(".") + "."
    return f"Information about {shown}.", once, twice, f"{shown}:"


def _completion(task: str, text: str, row: dict[str, Any]) -> tuple[str, str, str, str]:
    text = text.strip()
    stem = row["question"].strip()
    question = row["orig_question"]
    if task == "triviaqa":
        text = re.sub(r"\[(DOC|TLE|PAR)\]", "", text)
    else:
        question = question.strip(":")
    bare = _without_ending(text, stem)
    once = text.removesuffix(stem) if task == "nq" else bare
    return question, once.strip().strip(".") + ".", bare.strip().strip(".").strip() + ".", stem
