"""Checks and tokenizes every conversation before fine-tuning starts."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from read_twice.chat.conversations import Conversation, is_tool_record, read_conversation
from read_twice.chat.tools import Tool, read_tool
from read_twice.data.cells import require_writable
from read_twice.support.checks import require
from read_twice.training.chats import AnswerEncoder, Encoded
from read_twice.training.corpus import Records, TokenizedSet
from read_twice.training.tally import Tally


def answers(
    records: Records, encode: AnswerEncoder, max_length: int, tally: Tally, base_stops: Sequence[int] = ()
) -> TokenizedSet:
    """The examples that fit in `max_length`. An answer that holds none of `base_stops` gets the first of them."""
    result = TokenizedSet()
    too_long = f"an answer that --max-length {max_length} would cut off; those answers are left out"
    for place, conversation in _conversations(records, tally):
        examples, remarks = Encoded([], [])
        with tally.reading(place):
            examples, remarks = encode(conversation)
        for example in examples:
            ids = example.input_ids.tolist()
            ids += base_stops[:1] if set(base_stops).isdisjoint(ids[example.prefix :]) else []
            if len(ids) <= max_length:
                result.add(ids, example.prefix)
            else:
                remarks.append(too_long)
        tally.count(place, remarks, conversation.unread)
    require(
        len(result) or too_long not in tally.remarks,
        f"Every answer ends after {max_length} tokens; raise --max-length.",
    )
    require(len(result) or tally.warnings(), "The data holds no records.")
    require(len(result), " ".join(["No example is left.", *tally.warnings()]))
    return result


def _conversations(records: Records, tally: Tally) -> Iterator[tuple[str, Conversation]]:
    """Seal-Tools' requests come last, since the file of their tools may follow them."""
    defined, waiting = dict[str, Tool](), list[tuple[str, Conversation]]()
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
