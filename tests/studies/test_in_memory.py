"""The studies from Python, on a model that was never saved."""

import pytest
from helpers import byte_tokenizer, text_model
from peft import LoraConfig, get_peft_model
from study_helpers import FACTS
from tool_helpers import evaluate, predictions, tool, write_bfcl

from read_twice.cli.main import main
from read_twice.studies import measure_recall, measure_tool_calls, tool_call_examples
from read_twice.tools.prompts import tuned_style

pytest.importorskip("bm25s")


def test_recall_follows_the_model_as_it_changes():
    model = get_peft_model(text_model("ssm"), LoraConfig(init_lora_weights=False)).train()
    tokenizer = byte_tokenizer()
    rows = measure_recall(model, tokenizer, FACTS, limit=2)
    assert [(row["task"], row["prompt"]) for row in rows] == [
        ("questions", way) for way in ["default"] * 2 + ["jrt"] * 2
    ]
    assert model.training
    with model.disable_adapter():
        plain = measure_recall(model, tokenizer, FACTS, limit=2, prompts=["default"])
    assert [row["output"] for row in plain] != [row["output"] for row in rows[:2]]
    with pytest.raises(ValueError, match="Several go in a list"):
        measure_recall(model, tokenizer, FACTS, prompts="jrt")
    with pytest.raises(ValueError, match="Record 2: no `answers`"):
        measure_recall(model, tokenizer, [FACTS[0], {"context": "a", "question": "b"}])


def test_tool_calls_are_those_of_the_command(tmp_path):
    model = text_model("ssm")
    tokenizer = byte_tokenizer(chat=True)
    bfcl = write_bfcl(tmp_path / "bfcl")
    records = [{"query": text, "tools": [tool("go")], "answers": [{"name": "go", "arguments": {}}]} for text in "ab"]
    records.append(records[0] | {"query": "Count 1 elm."})  # one of the evaluation's questions
    assert len(tool_call_examples(tokenizer, records, drop_bfcl=False)) == 3
    assert len(tool_call_examples(tokenizer, records, repeats=2, bfcl=bfcl)) == 2
    assert tuned_style(tokenizer).repeats == 2

    rows = measure_tool_calls(model, tokenizer, style="json", pool_sizes=[2], limit=2, max_new_tokens=4, bfcl=bfcl)
    for part in (model, tokenizer):
        part.save_pretrained(tmp_path / "model")
    flags = ["--pool-sizes", "2", "--limit", "2", "--max-new-tokens", "4"]
    assert main(evaluate(tmp_path, str(tmp_path / "model"), "out", *flags)) == 0
    assert {row["key"]: row["output"] for row in rows} == {
        row["key"]: row["output"] for row in predictions(tmp_path / "out").values()
    }
    assert {(row["category"], row["pool_size"]) for row in rows} == {("simple_python", 2)}
