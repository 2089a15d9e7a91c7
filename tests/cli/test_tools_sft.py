"""`read-twice tools sft`."""

import pytest
from helpers import byte_tokenizer, tiny_teacher
from tool_helpers import evaluate, predictions, tool, write_bfcl
from training_helpers import saved_text_model, write_jsonl

from read_twice.cli.main import main
from read_twice.tools.prompts import recorded_style


@pytest.mark.parametrize("kind", ["ssm", "llama"])
def test_a_fine_tuned_model_writes_the_call_that_it_was_taught(kind, tmp_path, capsys):
    model, out = str(tmp_path / "model"), str(tmp_path / "tuned")
    if kind == "llama":
        tiny_teacher(kind, vocab_size=259, hidden_size=64, num_hidden_layers=1).save_pretrained(model)
        byte_tokenizer().save_pretrained(model)
    else:
        saved_text_model(kind, model)
    records = [{"query": text, "tools": [tool("go")], "answers": [{"name": "go", "arguments": {}}]} for text in "abc"]
    data = write_jsonl(tmp_path / "calls.jsonl", [*records, records[0] | {"query": "Count 1 elm."}])
    options = ["--lora", "8"] if kind == "llama" else ["--decay-scale", "0.5"]
    options += ["--style", "json", "--max_steps", "60", "--learning_rate", "2e-2", "--use_cpu"]
    command = ["tools", "sft", model, "--data", data, "--bfcl", write_bfcl(tmp_path / "bfcl"), "--output_dir", out]
    assert main([*command, *options]) == 0
    assert "Dropped 1 of 4 turns, for a question of the evaluation" in capsys.readouterr().out
    assert main(evaluate(tmp_path, out, "free", "--pool-sizes", "1")) == 0
    assert main(evaluate(tmp_path, out, "bound", "--pool-sizes", "1", "--grammar")) == 0
    free, bound = ([row["hallucinated"] for row in predictions(tmp_path / name).values()] for name in ("free", "bound"))
    assert sum(free) >= 4
    assert not any(bound)


def test_a_model_that_was_tuned_to_read_twice_is_tuned_further_so(tmp_path):
    record = {"query": "a", "tools": [tool("go")], "answers": [{"name": "go", "arguments": {}}]}
    flags = ["--data", write_jsonl(tmp_path / "calls.jsonl", [record]), "--bfcl", write_bfcl(tmp_path / "bfcl")]
    flags += ["--max_steps", "1", "--use_cpu", "--output_dir"]
    base = saved_text_model("ssm", tmp_path / "base")
    assert main(["tools", "sft", base, "--repeats", "2", *flags, str(tmp_path / "first")]) == 0
    assert main(["tools", "sft", str(tmp_path / "first"), *flags, str(tmp_path / "second")]) == 0
    assert recorded_style(tmp_path / "second").repeats == 2
