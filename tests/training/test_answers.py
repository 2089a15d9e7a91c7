"""The examples that `sft` makes of records, and what it says about the rest."""

import csv
import itertools
import json

import pytest
from chat_helpers import AREA, ASK, CALL, USES_AREA, WITH_CALLS, calling, pairs, said, shared, tokenizer_with
from helpers import CHAT_TEMPLATE, shared_file
from training_helpers import write_jsonl

from read_twice import DataCollatorForSFT
from read_twice.text.conversations import COLUMNS
from read_twice.text.records import read_records
from read_twice.training.tally import Tally

YES = said("assistant", "Yes")
CLOCK = {"name": "clock", "description": "Tells the time.", "parameters": {"type": "object", "properties": {}}}
CLOCK["parameters"] |= {"properties": {"zone": {"type": "string"}, "hours": {"type": "integer"}}}
MIXED = [
    USES_AREA,
    {"tools": [CLOCK], "messages": [ASK, calling({"name": "clock", "arguments": {"zone": "é"}}, weight=0), ASK, YES]},
    {"tools": [CLOCK], "messages": [ASK, calling({"name": "clock", "arguments": {"hours": 12}})]},
    {"prompt": "007", "completion": ' "a",\nb'},
    {"instruction": "Add.", "output": "3", "history": [["Hi", "Yo"]]},
    shared("human", "Hi", "gpt", "Yo") | {"system": "Be brief."},
]


@pytest.mark.parametrize("kind", ["csv", "parquet", "csv from parquet", "collator"])
def test_every_kind_of_file_gives_the_same_examples(kind, tmp_path):
    tokenizer, names = tokenizer_with(WITH_CALLS), list(dict.fromkeys(itertools.chain(*MIXED)))
    expected = pairs(read_records(write_jsonl(tmp_path / "a.jsonl", MIXED), COLUMNS), tokenizer)
    assert [answer for _, answer in expected[:4]] == [
        'area{"side": 3}<|end|>', "Nine.<|end|>", "Yes<|end|>", 'clock{"hours": 12}<|end|>',
    ]  # fmt: skip
    path = tmp_path / f"a.{kind.split()[0]}"
    if kind == "csv":
        with path.open("w", newline="", encoding="utf-8") as file:
            rows = [[v if isinstance(v := r.get(name, ""), str) else json.dumps(v) for name in names] for r in MIXED]
            csv.writer(file).writerows([names, *rows])
    else:
        data = pytest.importorskip("datasets").Dataset.from_list([dict.fromkeys(names) | record for record in MIXED])
        if kind == "collator":
            batch = DataCollatorForSFT(tokenizer, packing=True)(list(data))
            assert tokenizer.decode(batch["input_ids"][0]) == "".join(itertools.chain(*expected))
            return
        data.to_parquet(path) if kind == "parquet" else data.to_pandas().to_csv(path)
    assert pairs(read_records(str(path), COLUMNS), tokenizer) == expected


@pytest.mark.parametrize("mark", [{"weight": 0}, {"weight": 0.0}, {"loss": False}, {"train": False}])
def test_an_answer_without_weight_is_only_context(mark):
    ((prompt, answer),) = pairs([{"messages": [ASK, said("assistant", "No", **mark), ASK, YES]}], tokenizer_with())
    assert "No<|end|>" in prompt
    assert answer == "Yes<|end|>\n"


@pytest.mark.parametrize(
    ("record", "remark"),
    [
        ({"prompt": "a", "completion": "b", "label": False}, "a false `label`"),
        ({"messages": [ASK, YES | {"reasoning": "Hm."}]}, "reasoning, which the chat template leaves out"),
        ({"messages": [ASK | {"name": "Ann"}, YES]}, "a speaker's `name`"),
        ({"messages": [ASK | {"mood": "calm"}, YES]}, "`mood`"),
        ({"messages": [ASK, YES], "chat_template_kwargs": {"enable_thinking": False}}, "`enable_thinking`"),
        ({"messages": [YES, ASK, YES]}, "an answer before any prompt"),
        ({"messages": [ASK, calling(CALL)]}, "a tool that they do not define"),
        ({"instruction": "a", "output": ""}, "an empty answer"),
        ({"query": "a", "answers": [CALL | {"arguments": {"side": "API_call_0"}}]}, "the result of another"),
    ],
)
def test_what_is_not_used_is_counted(record, remark):
    tally = Tally()
    pairs([{"messages": [ASK, YES], "id": 1}, record, record], tokenizer_with(WITH_CALLS), tally)
    (line,) = tally.warnings()
    assert line.startswith("2 record(s) have")
    assert remark in line
    assert line.endswith("here:2.")
    assert tally.unread_fields == {"id": 1}


def test_bad_lines_are_skipped_on_request_and_counted(tmp_path):
    good = json.dumps({"prompt": "a", "completion": "b"})
    lines = [good[:9], "[1]", '{"text": "a"}', good.replace("a", "é"), "\0", good]
    (tmp_path / "a.jsonl").write_text("\n".join(lines), "cp1252")
    tally = Tally(skips=True)
    records = read_records(str(tmp_path / "a.jsonl"), COLUMNS, refuse=tally.refuse)
    assert pairs(records, tokenizer_with(), tally) == [("a", "b<|end|>")]
    (report,) = tally.warnings()
    assert report.startswith("5 bad record(s)")
    assert all(f"a.jsonl:{line}" in report for line in range(1, 6))
    assert "a.jsonl:4 is not UTF-8" in report


def test_a_seal_tools_request_gets_its_tools_from_their_own_records():
    request = {"query": "Side 3?", "calling": [{"api": "area", "parameters": {"side": 3}, "responses": ["API_call_0"]}]}
    tool = {"api_name": "area", "api_description": "Of a square.", "parameters": {"side": {"type": "integer"}}}
    tokenizer = tokenizer_with(WITH_CALLS)
    assert pairs([request, tool], tokenizer) == pairs([USES_AREA], tokenizer)[:1]
    with pytest.raises(ValueError, match="here:1: No record defines area"):
        pairs([request], tokenizer)


def test_a_chat_that_lists_its_own_tools_is_learned_as_written():
    system, call = f"<tools>{json.dumps([AREA])}</tools>", f"<tool_call>{json.dumps(CALL)}</tool_call>"
    record = shared("system", system, "human", "Side 3?", "gpt", call) | {"tools": [AREA]}
    for template in (CHAT_TEMPLATE, WITH_CALLS):
        ((prompt, answer),) = pairs([record], tokenizer_with(template))
        assert prompt.count("Of a square.") == 1
        assert answer.startswith(call)
    del record["conversations"][0]
    assert pairs([record], tokenizer_with(WITH_CALLS))[0][1] == 'area{"side": 3}<|end|>'


def test_glaive_gives_the_same_examples_in_both_of_its_forms():
    folder, tokenizer = shared_file("tool-sft"), tokenizer_with(WITH_CALLS)
    originals = [record for _, record in itertools.islice(read_records(f"{folder}/glaive.jsonl.gz", ()), 4)]
    converted = {record["uuid"]: record for _, record in read_records(f"{folder}/messages-tools.jsonl.gz", ())}
    found = pairs(originals, tokenizer)
    assert found == pairs([converted[f"glaive-{number}"] for number in range(4)], tokenizer)
    assert found[1][1].startswith('search_recipes{"ingredients": ["chicken"')
