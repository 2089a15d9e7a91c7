"""Finds what training data shares with the evaluation."""

import re
from collections import defaultdict
from collections.abc import Sequence

from read_twice.studies.tools.bfcl import Entry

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

    def __contains__(self, name: object) -> bool:
        """Whether a function is named like one of theirs, ignoring case and punctuation."""
        return _bare(str(name)) in self.names

    def has_question(self, text: str) -> bool:
        words = _words(text)
        # A similar question lacks few of these words, so it holds one of the rarest.
        rarest = sorted(words, key=lambda word: len(self.questions.get(word, ())))[
            : int((1 - SIMILAR) * len(words)) + 1
        ]
        others = (other for word in rarest for other in self.questions.get(word, ()))
        return any(len(words & other) >= SIMILAR * len(words | other) for other in others)
