"""Guesses, from ids alone, which parts of a long prompt are its question, its documents, and what must be kept.

Only `generate` and the server need this. `Reader` is told its question.
"""

import itertools
import warnings
from collections.abc import Sequence
from typing import NamedTuple

from read_twice.configuration.selection import PromptFormat
from read_twice.selection.budget import Budget
from read_twice.selection.questions import ASKING_WORDS, FIRST_PERSON, referred_to, refers_back
from read_twice.selection.text import Token, Unit, ends_paragraph, hash_of, split_sentences, stripped, wording_of
from read_twice.selection.words import words_of

JSON_TYPES_IN_WORDS = ("object", "string", "integer", "number", "boolean", "array", "dict")
OPENS_PARAMETERS = {(hash_of("parameters"), hash_of(word)) for word in ("type", "properties")}  # pairs of words
NAMES_A_TYPE = {(hash_of("type"), hash_of(kind)) for kind in JSON_TYPES_IN_WORDS}
RESULT_MARK = "<tool_response>"  # with which Qwen's template, among others, writes a tool's result as a user's message
TEMPLATE_TOKENS = 8  # at the edge of a part that is cut, where the template's marks stand

Spans = list[range | None]  # spans of the prompt; None is a separator


class PromptParts(NamedTuple):
    """The passages will stand between `before` and `after`, in the last user message.

    Attributes:
        before: the system message, recent exchanges, and the start of the last message.
        after: the end of that message, and whatever follows it.
        documents: all the rest, in order.
        questions: what to score the documents against.
        earlier: for a follow-up, the questions that it refers to.
    """

    before: Spans
    after: Spans
    documents: list[range]
    questions: list[range]
    earlier: list[range]


class _Turn(NamedTuple):
    """A user message: the template's announcement, the text, and all up to the next message, such as the reply."""

    announcement: range
    text: range
    rest: range


def size_of(kept: Spans, prompt_format: PromptFormat) -> int:
    return sum(len(prompt_format.separator if span is None else span) for span in kept)


def split_prompt(ids: list[int], tokens: Sequence[Token], prompt_format: PromptFormat, budget: Budget) -> PromptParts:
    *earlier, turn = _find_turns(ids, tokens, prompt_format)
    asked = [
        _split_message(tokens, each.text, budget).questions[-1] for each in earlier if not _is_result(tokens, each)
    ]
    if asked and _is_result(tokens, turn):
        message = _as_result(tokens, turn.text, asked.pop(), budget)
    else:
        message = _split_message(tokens, turn.text, budget)
    start: Spans = [turn.announcement, *([message.first, None] if message.first else [])]
    ending, long_ending = _ends_of(tokens, turn.rest, budget.whole_part, first=TEMPLATE_TOKENS, last=budget.cut_part)
    after: Spans = [message.last, *ending]

    room = budget.frame - size_of(start + after, prompt_format)
    preamble = range((earlier[0] if earlier else turn).announcement.start)
    system, long_system = _ends_of(
        tokens, preamble, max(room, budget.whole_part), first=budget.cut_part, last=TEMPLATE_TOKENS
    )
    if long_system:
        warnings.warn(
            f"The system message does not fit the {budget.slots:,} slots, so it is read as a document: only its "
            "start and the parts that the question picks are kept. To keep it whole, use more --slots.",
            stacklevel=2,
        )
    room -= size_of(system, prompt_format)
    questions = [span for span in message.questions if span]
    is_about_the_user = any(FIRST_PERSON.intersection(words_of(tokens[s.start : s.stop])) for s in questions)
    introduction = _introduction(tokens, earlier, min(budget.cut_part, room // 2)) if is_about_the_user else []
    recent, older = _recent_exchanges(tokens, earlier, budget, room - size_of(introduction, prompt_format))
    if introduction and earlier[0].announcement not in recent:
        start[1:1] = introduction

    def follows_up(number: int) -> bool:
        return any(refers_back(tokens[span.start : span.stop]) for span in asked[number : number + 1] or questions)

    leaned_on = [asked[number] for number in referred_to(len(asked), follows_up)]
    documents = [long_system, *older, message.document, long_ending]
    plain = [part for span in documents for part in _between_control_tokens(tokens, span)]
    if _has_pair(tokens, OPENS_PARAMETERS) and any(_has_pair(tokens[s.start : s.stop], NAMES_A_TYPE) for s in plain):
        warnings.warn(
            f"This prompt seems to define tools, and is longer than the {budget.slots:,} slots, so some may be "
            "left out or cut. `read_twice.Toolbox`, and `tools` on the server, choose whole tools.",
            stacklevel=2,
        )
    return PromptParts(system + recent + start, after, plain, questions, leaned_on)


def _introduction(tokens: Sequence[Token], turns: Sequence[_Turn], limit: int) -> Spans:
    """A short first message in which users speak of themselves, in words that no later question need share."""
    text = stripped(tokens, turns[0].text) if turns else range(0)
    return (
        [text, None]
        if len(text) <= limit and FIRST_PERSON.intersection(words_of(tokens[text.start : text.stop]))
        else []
    )


def _mark_of_result(tokens: Sequence[Token], text: range) -> range:
    """Empty if the text does not open with it."""
    start = stripped(tokens, text).start
    ends = range(start + 1, min(start + len(RESULT_MARK), text.stop) + 1)
    return range(start, next((end for end in ends if wording_of(tokens[start:end])[0] == hash_of(RESULT_MARK)), start))


def _is_result(tokens: Sequence[Token], turn: _Turn) -> bool:
    return bool(_mark_of_result(tokens, turn.text))


def _as_result(tokens: Sequence[Token], text: range, question: range, budget: Budget) -> "_MessageParts":
    """A document between its marks, for the question that led to the call."""
    first, text = _mark_of_result(tokens, text), stripped(tokens, text)
    if len(text) <= budget.question:
        return _MessageParts(range(text.start, text.start), range(0), text, [question])
    closing = hash_of(RESULT_MARK.replace("<", "</"))
    starts = range(text.stop - 1, text.stop - len(RESULT_MARK) - 2, -1)
    end = next((start for start in starts if wording_of(tokens[start : text.stop])[0] == closing), text.stop)
    return _MessageParts(first, range(first.stop, end), range(end, text.stop), [question])


def _has_pair(tokens: Sequence[Token], pairs: set[tuple[int, int]]) -> bool:
    return not pairs.isdisjoint(itertools.pairwise(words_of(tokens)))


def _occurrences(ids: list[int], marker: list[int]) -> list[int]:
    starts = (place for place, token in enumerate(ids) if marker and token == marker[0])
    return [place for place in starts if ids[place : place + len(marker)] == marker]


def _find_turns(ids: list[int], tokens: Sequence[Token], prompt_format: PromptFormat) -> list[_Turn]:
    """A prompt that is no chat is one message, after any start tokens."""
    starts = _occurrences(ids, prompt_format.turn_start)
    if not starts:
        begin = next((place for place, token in enumerate(tokens) if not token.is_control), 0)
        closing = [place for place in _occurrences(ids, prompt_format.turn_end) if place > begin]
        end = max(closing, default=stripped(tokens, range(begin, len(ids))).stop)
        return [_Turn(range(begin, begin), range(begin, end), range(end, len(ids)))]
    turns = []
    for start, stop in zip(starts, [*starts[1:], len(ids)], strict=True):
        begin = start + len(prompt_format.turn_start)
        ends = [begin + place for place in _occurrences(ids[begin:stop], prompt_format.turn_end)]
        # A document may quote the mark, but the template's own is followed by the next speaker's.
        followed = [end for end in ends if any(token.is_control for token in tokens[end + 1 : end + 3])]
        end = min(followed or ends, default=stop)
        if begin < end and tokens[begin].is_blank:  # the template's own line break
            begin += 1
        turns.append(_Turn(range(start, begin), range(begin, end), range(end, stop)))
    return turns


def _ends_of(tokens: Sequence[Token], span: range, limit: int, first: int, last: int) -> tuple[Spans, range]:
    """A span that is too long to keep, as its two ends and its middle. A short one is kept whole."""
    if len(span) <= max(limit, first + last):
        return [span], range(0)
    breaks = [place for place in span[1 : first + 1] if tokens[place].starts_with_space]
    start = max(breaks, default=span.start + first)
    return [range(span.start, start), span[-last:]], range(start, span.stop - last)


def _recent_exchanges(
    tokens: Sequence[Token], turns: list[_Turn], budget: Budget, room: int
) -> tuple[Spans, list[range]]:
    """The latest questions and replies that fit `room`, and the text of the turns that is not among them."""
    kept: Spans = []
    documents: list[range] = []
    size = 0
    for turn in reversed(turns):
        message = _split_message(tokens, turn.text, budget)
        question = message.questions[-1]
        size += len(turn.announcement) + len(question) + len(turn.rest)
        if size <= min(room, budget.last_exchange if turn is turns[-1] else budget.history):
            kept[:0] = turn.announcement, question, turn.rest
            spans = [range(turn.text.start, question.start), range(question.stop, turn.text.stop)]
        else:
            spans = [turn.text, turn.rest]
        # A document starts where it did in its own turn, so that it is skimmed in the same chunks.
        documents[:0] = [part for span in spans for part in _cut_at(span, message.first.stop)]
    return kept, documents


def _cut_at(span: range, place: int) -> list[range]:
    return [range(span.start, place), range(place, span.stop)] if place in span else [span]


def _between_control_tokens(tokens: Sequence[Token], span: range) -> list[range]:
    """A passage with one of the template's tokens in it would end its message."""
    cuts = [place for place in span if tokens[place].is_control]
    parts = (range(start + 1, stop) for start, stop in zip([span.start - 1, *cuts], [*cuts, span.stop], strict=True))
    return [bare for part in parts if (bare := stripped(tokens, part))]


class _MessageParts(NamedTuple):
    """`first` and `last` are always kept, and may be empty. `questions` lie in one, or in both if either may ask."""

    first: range
    document: range
    last: range
    questions: list[range]


def _split_message(tokens: Sequence[Token], span: range, budget: Budget) -> _MessageParts:
    span = stripped(tokens, span)
    nothing = range(span.start, span.start)
    if len(span) <= budget.question:
        return _MessageParts(nothing, nothing, span, [span])
    sentences = split_sentences(tokens, span, budget.longest_unit)
    ending = _ending(tokens, sentences, limit=budget.message_end)
    opening, stands_alone = _opening(tokens, sentences[: -len(ending)], budget)
    first_likeness, last_likeness = (_likeness(tokens, part) for part in (opening, ending))
    may_be_first = first_likeness >= last_likeness and (first_likeness > 0 or stands_alone)
    may_be_last = last_likeness > 0 or first_likeness == 0
    if not may_be_last:  # the ending is the document's, or a cue
        ending = ending[-1:]

    first = _span_of(tokens, opening) if may_be_first or stands_alone else nothing
    last = _span_of(tokens, ending)
    questions = [_span_of(tokens, _through_the_question(tokens, opening) or opening)] if may_be_first else []
    questions += [last] if may_be_last else []
    return _MessageParts(first, range(first.stop, last.start), last, questions)


def _span_of(tokens: Sequence[Token], sentences: Sequence[Unit]) -> range:
    return stripped(tokens, range(sentences[0].start, sentences[-1].end))


def _has_question_mark(tokens: Sequence[Token], sentence: Unit) -> bool:
    return any(token.ends_question for token in tokens[sentence.start : sentence.end])


def _likeness(tokens: Sequence[Token], sentences: Sequence[Unit]) -> int:
    """2 for a question mark, 1 for a first word that asks, and otherwise 0."""
    if any(_has_question_mark(tokens, sentence) for sentence in sentences):
        return 2
    ends = sentences[0], sentences[-1]
    first_words = [words_of(tokens[sentence.start : sentence.end])[:1] for sentence in ends]
    return int(any(word in ASKING_WORDS for words in first_words for word in words))


def _ending(tokens: Sequence[Token], sentences: list[Unit], limit: int) -> list[Unit]:
    """From the last question mark, or else the last sentence, to the end, within `limit` tokens.

    It starts with its paragraph if that is near enough, or else with its line, or else with its sentence.
    """
    end = sentences[-1].end
    near = [index for index, sentence in enumerate(sentences) if index and end - sentence.start <= limit]
    anchor = max((index for index in near if _has_question_mark(tokens, sentences[index])), default=near[-1])
    before = {index: sentences[index - 1] for index in near if index <= anchor}
    paragraphs = [index for index, earlier in before.items() if ends_paragraph(tokens, earlier)]
    lines = [index for index, earlier in before.items() if not earlier.runs_on]
    whole_sentences = [index for index, earlier in before.items() if tokens[earlier.end - 1].ends_sentence]
    return sentences[max(paragraphs or lines or whole_sentences or [near[0]]) :]


def _opening(tokens: Sequence[Token], sentences: list[Unit], budget: Budget) -> tuple[list[Unit], bool]:
    """The start up to an early question, or a short first paragraph, or the first sentence.

    Also whether it ends a paragraph, and so stands apart from the document.
    """
    start = sentences[0].start
    near = [sentence for sentence in sentences if sentence.end - start <= budget.message_end]
    asking = _through_the_question(tokens, near)
    longest = budget.message_end if asking else budget.instruction
    for count, sentence in enumerate(near, 1):
        if count >= len(asking) and sentence.end - start <= longest and ends_paragraph(tokens, sentence):
            return near[:count], True
    return asking or sentences[:1], False


def _through_the_question(tokens: Sequence[Token], sentences: list[Unit]) -> list[Unit]:
    """Up to the last that has a question mark. Empty if none has."""
    asking = [count for count, sentence in enumerate(sentences, 1) if _has_question_mark(tokens, sentence)]
    return sentences[: max(asking, default=0)]
