"""Turns conversations into examples: drops what overlaps the evaluation, and pads each pool with distractors."""

import random
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any

from read_twice.configuration.base import require
from read_twice.prompting.encoding import TextGuard
from read_twice.studies.tools.bfcl import Entry, Tool
from read_twice.studies.tools.calls import is_writable, write_calls
from read_twice.studies.tools.conversations import Turn
from read_twice.studies.tools.prompts import Prompting
from read_twice.training.corpus import TokenizedSet

SIMILAR = 0.7  # the Jaccard similarity of two questions' words from which they count as one


def _bare(name: str) -> str:
    return re.sub(r"[\W_]", "", name.lower())


def _words(text: str) -> set[str]:
    return set(re.findall(r"\w+", text.lower()))


class Overlap:
    """What the evaluation's entries share with training data."""

    def __init__(self, entries: Sequence[Entry]) -> None:
        self.names = {_bare(tool["name"]) for entry in entries for tool in entry.tools}
        self.questions: defaultdict[str, list[frozenset[str]]] = defaultdict(list)  # by each of their words
        for words in {frozenset(_words(entry.request)) for entry in entries}:
            for word in words:
                self.questions[word].append(words)

    def has_name(self, name: str) -> bool:
        """Ignoring case and punctuation."""
        return _bare(name) in self.names

    def has_question(self, text: str) -> bool:
        words = _words(text)
        # A similar question lacks few of these words, so it holds one of the rarest.
        rarest = sorted(words, key=lambda word: len(self.questions.get(word, ())))[
            : int((1 - SIMILAR) * len(words)) + 1
        ]
        others = (other for word in rarest for other in self.questions.get(word, ()))
        return any(len(words & other) >= SIMILAR * len(words | other) for other in others)


def _flaw(turn: Turn, known: dict[str, Tool], overlap: Overlap, max_tools: int) -> str | None:
    names = {call.name for call in turn.calls}
    if any(map(overlap.has_question, turn.asked)):
        return "a question of the evaluation"
    if any(map(overlap.has_name, names)):
        return "a function of the evaluation"
    if not all(name in known or any(tool["name"] == name for tool in turn.tools) for name in names):
        return "a call to a function that has no definition"
    if not all(map(is_writable, turn.calls)):
        return "a name that is not Python's"
    if re.search(r"'API_call_\d+'", write_calls(turn.calls)):  # Seal-Tools' name for a result
        return "a call that needs another's result"
    return "more functions than a pool holds" if len(names) > max_tools else None


def training_set(
    turns: Sequence[Turn],
    listed: Sequence[Tool],
    overlap: Overlap,
    tokenizer: Any,
    prompting: Prompting,
    max_tools: int,
    max_length: int,
    seed: int,
) -> tuple[TokenizedSet, Counter[str]]:
    """The examples, and how many turns were dropped for each reason.

    A pool has a random size up to `max_tools` and a random order. It holds the called tools, then the others that the
    conversation offered, then any others; none is named like a tool of the evaluation.
    """
    known = {tool["name"]: tool for tool in listed}
    everything = {tool["name"]: tool for turn in turns for tool in turn.tools} | known
    distractors = [tool for name, tool in everything.items() if not overlap.has_name(name)]
    examples, dropped, rng, guard = TokenizedSet(), Counter[str](), random.Random(seed), TextGuard(tokenizer)
    for turn in turns:
        if flaw := _flaw(turn, known, overlap, max_tools):
            dropped[flaw] += 1
            continue
        offered = {tool["name"]: tool for tool in turn.tools if not overlap.has_name(tool["name"])}
        pool = {call.name: offered.get(call.name) or known[call.name] for call in turn.calls}
        size = rng.randint(max(1, len(pool)), max_tools)
        for tool in (*offered.values(), *rng.sample(distractors, min(len(distractors), size))):
            if len(pool) < size:
                pool.setdefault(tool["name"], tool)
        shown = rng.sample(list(pool.values()), len(pool))
        prompt = prompting.encode(tokenizer, [shown], [turn.request])["input_ids"][0].tolist()
        answer = guard.encode(guard.hide(" " * (not tokenizer.chat_template) + write_calls(turn.calls)))
        if len(ids := [*prompt, *answer, tokenizer.eos_token_id]) > max_length:
            dropped["more tokens than --max-length"] += 1
        else:
            examples.add(ids, len(prompt))
    reasons = "; ".join(f"{count} for {reason}" for reason, count in dropped.items())
    require(len(examples), f"No example is left. Dropped: {reasons}." if dropped else "The data holds no tool calls.")
    return examples, dropped
