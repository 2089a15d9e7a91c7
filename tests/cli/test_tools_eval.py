"""`read-twice tools eval`."""

import re

from selection_helpers import saved_selecting
from tool_helpers import THINGS, evaluate, predictions
from training_helpers import read_jsonl, saved_text_model, write_jsonl

from read_twice.cli.main import main
from read_twice.studies.tools import evaluation


def test_eval_reports_what_the_model_wrote(tmp_path, monkeypatch, capsys):
    def first_tool(model, tokenizer, rows, *args, **kwargs):
        prompts = tokenizer.batch_decode(rows)
        return [f"[{re.search(r'n[.][a-z]+', text)[0]}(x={re.search(r'Count (.)', text)[1]})]" for text in prompts]

    monkeypatch.setattr(evaluation, "continuations", first_tool)
    model = saved_text_model("jrt", tmp_path / "model")
    for order, accuracy in (("best_first", "100 (61 to 100)"), ("best_last", "0 (0 to 39)")):
        assert main(evaluate(tmp_path, model, order, "--order", order, "--pool-sizes", "3", "--beta", "1e6")) == 0
        assert f"| simple_python | 3 | 6 | {accuracy} | {accuracy} | 0 (0 to 39) |" in capsys.readouterr().out
        assert (tmp_path / order / "report.png").read_bytes().startswith(b"\x89PNG")
    assert main(evaluate(tmp_path, model, "best_last")) == 1
    assert "retrieval was" in capsys.readouterr().err

    stored = tmp_path / "best_first" / "predictions.jsonl"
    older = {"correct": False, "reason": "malformed", "malformed": True}
    write_jsonl(stored, [row | older | {"output": f"Sure: {row['output']}"} for row in read_jsonl(stored)])
    assert main(evaluate(tmp_path, model, "best_first", "--pool-sizes", "3", "--beta", "1e6")) == 0
    printed = capsys.readouterr()
    assert "| 6 | 100 (61 to 100) |" in printed.out
    assert "an earlier rule" in printed.err


def test_a_model_with_slots_selects_from_a_large_pool_and_calls_under_the_grammar(tmp_path):
    model = saved_selecting(tmp_path / "model")
    large = ["--style", "json", "--pool-sizes", "6"]
    served = ["--select", "--grammar", "--tool-choice", "required", "--max-new-tokens", "40"]
    assert main(evaluate(tmp_path, model, "served", *large, *served)) == 0
    rows = predictions(tmp_path / "served").values()
    assert [row["shown"] for row in sorted(rows, key=lambda row: row["id"])] == [[f"n.{thing}"] for thing in THINGS]
    assert not any(row["hallucinated"] for row in rows)


def test_a_users_own_calls_are_scored_and_a_request_may_have_no_words(tmp_path):
    only = {"type": "object", "properties": {"at": {"const": {"x": [1.5]}, "type": "object"}}, "required": ["at"]}
    tools = [{"name": "go", "parameters": only}]
    records = [
        {"query": query, "tools": tools, "answers": [{"name": "go", "arguments": {"at": {"x": [x]}}}]}
        for query, x in (("Go there", 1.5), ("?!", 2.5))
    ]
    write_jsonl(tmp_path / "calls.jsonl", records)
    command = ["tools", "eval", saved_selecting(tmp_path / "model"), "--held-out", str(tmp_path / "calls.jsonl")]
    served = ["--select", "--grammar", "--tool-choice", "required", "--max-new-tokens", "40"]
    for name, pools in (("own", ["--as-offered"]), ("pooled", ["--pool-sizes", "2"])):
        assert main([*command, *served, *pools, "--out", str(tmp_path / name)]) == 0
        assert {row["id"]: row["correct"] for row in predictions(tmp_path / name).values()} == {"1": True, "2": False}
