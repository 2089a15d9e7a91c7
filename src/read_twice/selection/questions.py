"""What a question's own words say about how to search for it. The cues are English; other questions count as one."""

import itertools
from collections.abc import Callable, Sequence

from read_twice.selection.text import Token
from read_twice.selection.words import FUNCTION_WORDS, Word, hashes_of, spelled_words, words_of

QUESTION_WORDS = hashes_of("what whats who whom whose when where why how which")
ASKING_WORDS = QUESTION_WORDS | hashes_of(
    """is are was were do does did can could should
    name list tell give find explain describe summarize summarise question q"""
)
PRONOUNS = hashes_of("he she it they him her them his its their")
POINTERS = hashes_of("that this those these one there then")  # which refer back where they end a question
CONTINUATIONS = hashes_of("and also but now go continue more why")
ABOUT = hashes_of("about")
FIRST_PERSON = hashes_of("i me my mine")
CONJUNCTIONS = hashes_of("and or vs versus")
MOST_PARTS, LONGEST_NAME = 4, 7  # of a question; words


def refers_back(question: Sequence[Token]) -> bool:
    words = words_of(question)
    goes_on = not CONTINUATIONS.isdisjoint(words[:1]) and (words[0] not in QUESTION_WORDS or len(words) <= 2)
    return goes_on or not (
        PRONOUNS.isdisjoint(words) and POINTERS.isdisjoint(words[-1:]) and ABOUT.isdisjoint(words[1:2])
    )


def referred_to(latest: int, follows_up: Callable[[int], bool]) -> list[int]:
    """The numbers of the questions that the `latest` leans on: the last that stood alone, and the previous one."""
    first = latest
    while first and follows_up(first):
        first -= 1
    return sorted({first, latest - 1} - {latest}) if first < latest else []


def parts_of(ids: list[int], tokens: Sequence[Token]) -> list[list[int]]:
    """The questions inside a double one, or a comparison once with each of its sides. Empty for any other."""
    words = spelled_words(tokens)
    cuts = [
        place + 1 for place, token in enumerate(tokens) if token.ends_question and words and place < words[-1].start
    ]
    cuts = [cut for cut in cuts if _asks(tokens[cut:])]
    joints = [number for number, word in enumerate(words[1:-1], 1) if word.hash in CONJUNCTIONS]
    cuts += [words[number].start for number in joints if words[number + 1].hash in QUESTION_WORDS]
    if cuts:
        edges = [0, *sorted(set(cuts)), len(ids)]
        spans = [slice(start, end) for start, end in itertools.pairwise(edges)]
        return [ids[span] for span in spans if set(words_of(tokens[span])) - FUNCTION_WORDS][:MOST_PARTS]
    parts = []
    for number in joints[-2:]:
        left, right = (_side(side) for side in (words[number - 1 :: -1], words[number + 1 :]))
        parts += [ids[: words[number].start] + ids[right.end :], ids[: left.start] + ids[words[number].end :]]
    return [part for part in parts if part]


def _asks(tokens: Sequence[Token]) -> bool:
    return any(token.ends_question for token in tokens) or not ASKING_WORDS.isdisjoint(words_of(tokens)[:2])


def _side(outwards: Sequence[Word]) -> Word:
    """The far end of what a conjunction joins: a whole name, or else the nearest thing that has no space in it."""
    last = next((word for word in outwards[:3] if word.is_name or word.hash not in FUNCTION_WORDS), outwards[0])
    is_a_name = last.is_name
    for previous, word in itertools.pairwise(outwards[outwards.index(last) : LONGEST_NAME]):
        gap = max(previous, word, key=lambda each: each.start).gap
        goes_on = is_a_name and "," not in gap
        if " " not in gap or (goes_on and word.is_name and word.start):
            last = word
        elif not (goes_on and word.hash in FUNCTION_WORDS):
            break
    return last
