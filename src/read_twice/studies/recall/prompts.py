"""The ways to present a document and a question, which separate what the paper's prompt changes at once."""

import random
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from transformers import PreTrainedTokenizerBase

from read_twice.support.checks import require
from read_twice.text.encoding import plain_ids
from read_twice.text.questions import Question, contains


class Item(NamedTuple):
    """`plain` is the default prompt. The JRT prompt is `question`, `document`, and then `last`, which has the cue."""

    id: str
    question: str
    document: str
    plain: str
    last: str
    answers: list[str]

    @classmethod
    def asking(cls, given: Question, chat: bool) -> "Item":
        ending = given.question if chat else f"Question: {given.question}\nAnswer:"
        prompt = f"{given.context}\n\n{ending}"
        return cls(given.id, given.question, given.context, prompt, prompt, given.answers)


class Way(NamedTuple):
    """`strategy` is `generate`'s. With `saved`, the document is read alone, and its state is continued."""

    question_first: bool = False
    passes: int = 1
    filler: bool = False
    shots: int = 0
    strategy: str | None = None
    saved: bool = False


WAYS = {
    "default": Way(),
    "question_first": Way(question_first=True),
    "repeated": Way(passes=2),
    "jrt": Way(question_first=True, passes=2),
    "filler": Way(passes=2, filler=True),
    "few_shot": Way(shots=2),
    "three_passes": Way(question_first=True, passes=3),
    "four_passes": Way(question_first=True, passes=4),
    "left_pad": Way(strategy="left_pad"),
    "read_twice": Way(strategy="read_twice"),
    "iterative": Way(strategy="iterative"),
    "saved": Way(saved=True),
    "saved_twice": Way(passes=2, saved=True),
}


def _strangers(item: Item, others: Sequence[Item]) -> Iterator[Item]:
    """Items that mention no answer of this one, in an order of its own."""
    rng = random.Random(item.id)
    while True:
        drawn = (rng.choice(others) for _ in range(1000))
        other = next((x for x in drawn if not contains(f"{x.plain} {x.answers[0]}", item.answers)), None)
        require(other, f"Filler and examples need documents that lack the answer to {item.id}; give more of them.")
        yield other  # type: ignore[misc]


def prompt(item: Item, way: Way, others: Sequence[Item], tokenizer: PreTrainedTokenizerBase) -> str:
    """Filler has as many tokens as the copy that it stands for. It and the examples come from `others`."""
    earlier = item.document
    strangers = _strangers(item, others)
    if way.saved:
        return item.plain + f"\n\n{item.plain}" * (way.passes - 1)
    if way.filler:
        ids = list[int]()
        wanted = len(plain_ids(tokenizer, earlier))
        while len(ids) < wanted:
            ids += plain_ids(tokenizer, f"{next(strangers).document}\n")
        earlier = tokenizer.decode(ids[:wanted], clean_up_tokenization_spaces=False)
    shots = "".join(f"{(other := next(strangers)).plain} {other.answers[0]}\n\n" for _ in range(way.shots))
    start = shots + f"{item.question} " * way.question_first + f"{earlier}\n" * (way.passes - 1)
    return start + (item.last if way.passes > 1 else item.plain)


ANSWER_TOKENS = 48  # that a model may write


def at_distance(questions: Sequence[Question], tokenizer: PreTrainedTokenizerBase, distance: int) -> Iterator[Question]:
    """Each question with a context that ends `distance` tokens after the last mention of an answer.

    Other passages, which mention no answer, are added to reach that. A question is left out if it gives its own answer
    away, if its passage has none, or if no other passage is free of it.
    """
    passages = list(dict.fromkeys(question.context for question in questions))
    for question in questions:
        pattern = "|".join(map(re.escape, sorted(question.answers, key=len, reverse=True)))
        end = max((match.end() for match in re.finditer(pattern, question.context, re.IGNORECASE)), default=0)
        if not end or contains(question.question, question.answers):
            continue
        rng = random.Random(question.id)
        ids = plain_ids(tokenizer, question.context[end:])
        for _ in range(distance + 100):
            if len(ids) >= distance:
                yield question._replace(context=question.context[:end] + tokenizer.decode(ids[:distance]))
                break
            if not contains(other := rng.choice(passages), question.answers):
                ids += plain_ids(tokenizer, f"\n\n{other}")
