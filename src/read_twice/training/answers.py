"""Checks and tokenizes every conversation or question before fine-tuning starts."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

from read_twice.support.checks import require
from read_twice.text.conversations import (
    QUESTION_FIELDS,
    Conversation,
    is_question_record,
    is_tool_record,
    read_conversation,
)
from read_twice.text.questions import Question, read_question
from read_twice.text.tables import require_writable
from read_twice.text.tool_definitions import Tool, read_tool
from read_twice.training.chats import AnswerEncoder
from read_twice.training.corpus import Records, TokenizedSet
from read_twice.training.tally import Tally

LOST = "an answer that selection did not keep, which teaches the model to invent"
# For some questions, each one's prompt and those of its answers that the prompt still holds.
QuestionPrompts = Callable[[Sequence[Question]], Sequence[tuple[list[int], list[str]]]]


@dataclass(frozen=True)
class Reading:
    """`questions` puts the records that have a `context`. With `keeps_lost`, no example is left out."""

    questions: QuestionPrompts
    keeps_lost: bool = False


def answers(
    records: Records,
    encode: AnswerEncoder,
    max_length: int,
    tally: Tally,
    base_stops: Sequence[int] = (),
    reading: Reading | None = None,
) -> TokenizedSet:
    """The examples that fit in `max_length`. An answer that holds none of `base_stops` gets the first of them."""
    result = TokenizedSet()
    questions = list[tuple[str, Question]]()
    too_long = f"an answer that --max-length {max_length} would cut off; those answers are left out"

    def add(prompt: list[int], answer: list[int], is_lost: bool) -> list[str]:
        """Returns the remarks."""
        if base_stops and set(base_stops).isdisjoint(answer):
            answer = [*answer, base_stops[0]]
        if is_lost and reading is not None and not reading.keeps_lost:
            return [f"{LOST}; they are left out, unless you pass --keep-lost"]
        if len(prompt) + len(answer) > max_length:
            return [too_long]
        result.add(prompt + answer, len(prompt))
        return [LOST] if is_lost else []

    def without_questions() -> Records:
        for place, record in records:
            if reading is None or not is_question_record(record):
                yield place, record
                continue
            with tally.reading(place):
                questions.append((place, read_question(record, "It")))
                tally.count(place, [], record.keys() - {"id", *QUESTION_FIELDS})

    for place, conversation in _conversations(without_questions(), tally):
        remarks: list[str] = []
        with tally.reading(place):
            examples, remarks = encode(conversation)
            for example in examples:
                prompt, answer = (part.tolist() for part in example.input_ids.tensor_split([example.prefix]))
                remarks += add(prompt, answer, is_lost=False)
        tally.count(place, remarks, conversation.unread)
    if reading is not None:
        prompts = reading.questions([question for _, question in questions])
        for (place, question), (prompt, kept) in zip(questions, prompts, strict=True):
            tally.count(place, add(prompt, encode.reply((kept or question.answers)[0]), not kept))
    require(
        len(result) or too_long not in tally.remarks,
        f"Every answer ends after {max_length} tokens; raise --max-length.",
    )
    require(len(result) or tally.warnings(), "The data holds no records.")
    require(len(result), " ".join(["No example is left.", *tally.warnings()]))
    return result


def _conversations(records: Records, tally: Tally) -> Iterator[tuple[str, Conversation]]:
    """Seal-Tools' requests come last, since the file of their tools may follow them."""
    defined = dict[str, Tool]()
    waiting = list[tuple[str, Conversation]]()
    for place, record in records:
        with tally.reading(place):
            if is_tool_record(record):
                require_writable(tool := read_tool(record))
                defined[tool["name"]] = tool
            elif not (conversation := read_conversation(record)).tools and record.get("calling"):
                waiting.append((place, conversation))
            else:
                yield place, conversation
    for place, conversation in waiting:
        # In the order of their names: that of the calls would give the answer away.
        names = sorted({call["function"]["name"] for m in conversation.messages for call in m.get("tool_calls", ())})
        with tally.reading(place):
            unknown = ", ".join(name for name in names if name not in defined)
            require(not unknown, f"No record defines {unknown}. Add Seal-Tools' file of tools to the data.")
            yield place, replace(conversation, tools=[defined[name] for name in names])
