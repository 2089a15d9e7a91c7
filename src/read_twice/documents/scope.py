"""What a question says about how much to read: which files it names, and whether it is about all of their text."""

import re
from collections.abc import Sequence
from pathlib import PurePath

TEXTS = r"(text|file|doc|document|log|report|paper|notebook|script|table|sheet|page|book|mail|email|this|it|these)s?"
PARTS = r"(rows|lines|words|characters|entries|records|pages|paragraphs|sentences|cells|sections|chapters|slides)"
POLITE = r"(^\W*|[.?!,:]\s+|\b(please|pls|you|and|now|then)\s+)"
ABOUT_EVERYTHING = re.compile(
    rf"{POLITE}(summari[sz]e|sum up|recap|translate|proofread|rewrite|paraphrase|count|enumerate|tl;?dr)\b"
    r"|(^\W*|\b(a|an|short|brief|quick|me the)\s+)(summary|overview|synopsis|outline|translation|gist)\b"
    r"|\b(main|key) (points|ideas|takeaways|themes|topics|findings)\b"
    r"|\b(list|name|show|give|extract|find|what are|which are)( me| out)? (all|every)\b"
    rf"|\b(list of all|full list|complete list|how many times (is|are|does|do|did|was|were)\b.{{0,60}}"
    r"\b(appear|occur|mention|used|logged|show))"
    rf"|\b(how many|number of) {PARTS}( (are|is|does|do|in|has|have)\b|\W*$)"
    r"|\bhow many\b.{0,60}\b(are there|listed|mentioned|altogether)\b"
    rf"|\bwhat('s| is| are)( the| this)?( {TEXTS})?( all)? about\W*$",
    re.IGNORECASE,
)
OVER_RECORDS = re.compile(
    r"\b(how many|how often|number of|total|sum|average|mean|median|most|least|fewest|list|all|every"
    r"|(high|low|larg|small|bigg|cheap|long|short|old|new|earli|lat|slow|fast)est)\b",
    re.IGNORECASE,
)
NAME = re.compile(r"[\w./\\~+-]+")
LEADS_TO_A_FILE = ("in", "of", "from", "the", "summarise", "summarize", "translate")
MOST_WORDS = 6  # of a file's name


def is_about_everything(question: str) -> bool:
    """A summary, a translation, a count or a full list. The cues are English."""
    return bool(ABOUT_EVERYTHING.search(" ".join(question.split())))


def may_span_records(question: str) -> bool:
    """Whether it needs every row of a table or a log that matches, if several do."""
    return bool(OVER_RECORDS.search(question))


class FileNames:
    """Finds documents by any end of their paths, such as `app.log`, `logs/app.log`, or "app log"."""

    def __init__(self, names: Sequence[str]) -> None:
        self._owners: dict[str, list[int]] = {}
        for index, name in enumerate(names):
            parts = PurePath(name.lower()).parts if any(map(str.isalpha, name)) else ()
            for start in range(len(parts)):
                self._owners.setdefault(" ".join(NAME.findall("/".join(parts[start:]))), []).append(index)

    def named_in(self, question: str) -> tuple[list[int], str]:
        """The documents that a question names, and the question without their names."""
        words = list(NAME.finditer(question))
        spelled = [word[0].lower().replace("\\", "/").removeprefix("./").rstrip(".") for word in words]
        found: set[int] = set()
        rest = []
        done = place = 0
        while place < len(words):
            is_introduced = place > 0 and spelled[place - 1] in LEADS_TO_A_FILE
            count, owners = self._longest(spelled[place : place + MOST_WORDS], words[place][0], is_introduced)
            if owners:
                found.update(owners)
                rest.append(question[done : words[place].start()])
                done = words[place + count - 1].end()
            place += count
        return sorted(found), "".join([*rest, question[done:]])

    def _longest(self, words: Sequence[str], as_typed: str, is_introduced: bool) -> tuple[int, list[int]]:
        """How many first words are a name, and whose. One without a suffix, such as "license", may be a word."""
        for count in range(len(words), 0, -1):
            name = " ".join(words[:count])
            stands_out = "." in name or "/" in name or name.endswith("file") or as_typed.isupper()
            if name in self._owners and stands_out:
                return count, self._owners[name]
            if count == 2 and is_introduced and (dotted := ".".join(words[:2])) in self._owners:
                return count, self._owners[dotted]
        return 1, []
