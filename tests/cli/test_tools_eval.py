"""`read-twice tools eval`."""

import re

from tool_helpers import evaluate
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
