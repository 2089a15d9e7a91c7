"""Training examples from conversations, and their batches."""

import re

import pytest
from helpers import byte_tokenizer, close, text_model, tiny_teacher
from tool_helpers import THINGS, tool

from read_twice import DataCollatorForSFT
from read_twice.studies.tools.bfcl import Entry
from read_twice.studies.tools.conversations import read_turns
from read_twice.studies.tools.overlap import Overlap
from read_twice.studies.tools.training_set import Sampling, TrainingData
from read_twice.tools.calls import parse_calls
from read_twice.tools.prompts import Prompting
from read_twice.training.fine_tuning import answer_collator

SCHEMA = {"type": "object", "properties": {"side": {"type": "number"}}, "required": ["side"]}
AREA, CALL = (
    {"name": "area", "description": "Of a square.", "parameters": SCHEMA},
    {"name": "area", "arguments": {"side": 3}},
)


def test_overlap_is_dropped_and_pools_are_padded():
    overlap = Overlap([Entry("a", "what is the area of a big red square", [tool("math.Sum_up")], [])])
    listed = [tool(f"other{number}") for number in range(30)] + [tool("mathSumUp"), AREA]

    def turn(query, name):
        return {"query": query, "calling": [{"api": name, "parameters": {}}]}

    records = [turn("What is the area of a red square?", "area"), turn("Add", "mathSumUp"), turn("Hm", "unknown")]
    turns, _ = read_turns(("here", record) for record in records + [turn("Is <|end|> a square?", "area")] * 60)
    tokenizer, sizes = byte_tokenizer(chat=True), set()
    examples, dropped = TrainingData(turns, listed, overlap).examples(tokenizer, Sampling(Prompting("compact"), 5), 0)
    assert len(examples) == 60
    assert dropped.count("Dropped 1 of 63 turns") == 3
    for example in map(examples.__getitem__, range(60)):
        text = tokenizer.decode(example["input_ids"])
        names = re.findall(r"^(\w+)\(", text, re.MULTILINE)
        assert "area" in names
        assert "mathSumUp" not in names
        assert len(set(names)) == len(names)
        assert tokenizer.decode(example["labels"][example["labels"] >= 0]) == "[area()]<|end|>"
        assert example["input_ids"].tolist().count(257) == 2
        sizes.add(len(names))
    assert sizes == {1, 2, 3, 4, 5}


def test_retrieved_pools_are_ordered_and_renamed_with_their_calls():
    listed = [tool(f"get{thing.title()}", f"Counts every {thing} nearby.", x="int", y="str") for thing in THINGS]
    calls = [{"api": "getElm", "parameters": {"x": "1", "y": "2"}}]
    turns, _ = read_turns(("here", {"query": "An elm?", "calling": calls * count}) for count in (1, 2))
    data, tokenizer = TrainingData(turns, listed, Overlap([Entry("a", "z", [tool("every_elm")], [])])), byte_tokenizer()
    sampling = Sampling(Prompting("compact"), 4, order="best_last", single_calls=True, renamed=0.5, draws=80)
    examples, dropped = data.examples(tokenizer, sampling, 0)
    assert len(examples) == 80
    assert "1 of 2 turns, for not making" in dropped
    called = []
    for example in map(examples.__getitem__, range(80)):
        prompt, answer = tokenizer.decode(example["input_ids"], skip_special_tokens=True).split("Calls: ")
        called.append(parse_calls(answer)[0].name)
        assert f"\n{called[-1]}(x: integer, y: string) Counts every elm nearby.\n\nAn elm?" in prompt
        assert answer.endswith("(x=1, y='2')]")
    assert 25 < called.count("getElm") < 55
    assert len(set(called)) > 15
    assert not {"every_elm", "every.elm", "everyElm"} & set(called)


@pytest.mark.parametrize("kind", ["jrt", "llama"])
def test_skipping_the_prompts_logits_changes_no_loss(kind):
    model, tokenizer = tiny_teacher(kind, vocab_size=259) if kind == "llama" else text_model(kind), byte_tokenizer()
    features = [
        {"prompt": "Which tool is it?", "completion": " Go"},
        {"prompt": "And which now?", "completion": " No!"},
    ]
    batch, whole = answer_collator(model, tokenizer)(features), DataCollatorForSFT(tokenizer)(features)
    output = model(**batch)
    assert output.logits.shape[1] < 10
    close(output.loss, model(**{name: whole[name] for name in ("input_ids", "attention_mask", "labels")}).loss)
