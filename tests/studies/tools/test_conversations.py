"""Tool-calling data in its several formats."""

import itertools
import json

import pytest
from chat_helpers import ASK, USES_AREA, calling, said
from helpers import shared_file

from read_twice.studies.tools.bfcl import CATEGORIES, read_entries
from read_twice.studies.tools.conversations import read_turns, usable_turns
from read_twice.studies.tools.overlap import Overlap
from read_twice.text.records import Sources, read_records
from read_twice.tools.calls import Call
from read_twice.tools.prompts import describe
from read_twice.training.tally import Tally

SCHEMA = {"type": "object", "properties": {"side": {"type": "number"}}, "required": ["side"]}
AREA, CALL = (
    {"name": "area", "description": "Of a square.", "parameters": SCHEMA},
    {"name": "area", "arguments": {"side": 3}},
)


@pytest.mark.parametrize(
    "records",
    [
        [
            {
                "tools": [{"type": "function", "function": AREA}],
                "messages": [
                    {"role": "system", "content": ""},
                    {"role": "user", "content": "Side 3?"},
                    {"role": "assistant", "content": None, "tool_calls": [{"function": CALL}]},
                    {"role": "tool", "content": {"area": 9}},
                    {"role": "assistant", "content": "Nine.", "tool_calls": None, "reasoning_content": "Hm."},
                ],
            }
        ],
        [
            {
                "tools": json.dumps([AREA]),
                "conversations": [
                    {"from": "human", "value": "Side 3?"},
                    {"from": "function_call", "value": json.dumps(CALL)},
                ],
            }
        ],
        [
            {
                "query": "Side 3?",
                "tools": json.dumps([AREA | {"parameters": {"side": {"type": "float"}}}]),
                "answers": json.dumps([CALL]),
            }
        ],
        [
            {"query": "Side 3?", "calling": [{"api": "area", "parameters": {"side": 3}}]},
            {"api_name": "area", "api_description": "Of a square.", "parameters": {"side": {"type": "float"}}},
        ],
    ],
    ids=["messages", "sharegpt", "xlam", "seal"],
)
def test_every_format_gives_the_same_turn(records):
    (turn,), listed = read_turns(("here", record) for record in records)
    assert (turn.request, turn.calls) == ("Side 3?", [Call("area", {"side": 3})])
    assert [describe(found, "compact") for found in turn.tools + listed] == ["area(side: float) Of a square."]
    with pytest.raises(ValueError, match="there: not a tool-calling record"):
        read_turns([("there", {"text": "Hi"})])


def test_the_shared_training_data_is_read_and_its_known_overlap_found():
    folder = shared_file("tool-sft")
    overlap = Overlap([entry for name in CATEGORIES for entry in read_entries(name, str(shared_file("bfcl")))])
    files = ("seal-tools", "seal-tools-tools", "glaive", "messages-tools")
    turns, listed = read_turns(itertools.chain(*(read_records(f"{folder}/{name}.jsonl.gz", ()) for name in files)))
    assert len(listed) == 4076
    assert len(turns) > 2004 + 1920 + 2 * 153
    assert "calculate_bmi" in overlap
    assert "getHealthWorkforce" not in overlap
    assert 1 <= len({text for turn in turns for text in turn.asked if overlap.has_question(text)}) <= 3


@pytest.mark.parametrize(
    ("reply", "calls", "remark"),
    [
        (said("assistant", f"<tool_call>{json.dumps(CALL)}</tool_call>"), [[Call(**CALL)]], None),
        (said("assistant", "No tool fits."), [[]], None),
        (said("assistant", "[area(side=3)]"), [], "a call written as a reply's text"),
        (calling(CALL, weight=0), [], "only context"),
        (calling(CALL, reasoning="Hm."), [[Call(**CALL)]], "reasoning"),
        (said("user", "Hello?"), [], "no call, and no reply"),
    ],
)
def test_a_reply_is_learned_for_what_it_is_or_counted(reply, calls, remark):
    tally = Tally()
    turns, _ = read_turns([("here", {"tools": [AREA], "messages": [ASK, reply]})], tally)
    assert [turn.calls for turn in turns] == calls
    assert [remark in line for line in tally.warnings()] == ([True] if remark else [])


def test_odd_records_do_not_stop_a_study(tmp_path, capsys):
    lines = ["{", '{"messages": 3}', json.dumps(USES_AREA)]
    (tmp_path / "a.jsonl").write_text("\n".join(lines))
    sources = Sources([str(tmp_path / "a.jsonl")])
    assert len(usable_turns(sources, None, reports=True)[0]) == 1
    assert "2 bad record(s) were skipped" in capsys.readouterr().err
    with pytest.raises(ValueError, match=r"(?s)no tool calls.*a.jsonl:1: not valid JSON"):
        usable_turns(sources, 1, reports=True)
