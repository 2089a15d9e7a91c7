"""`read-twice lm-eval`, with the real lm-evaluation-harness."""

import json
import sys
from functools import partialmethod

import pytest
from training_helpers import saved_text_model, write_jsonl

from read_twice.cli.main import main


@pytest.mark.slow
def test_the_harnesss_command_runs_local_tasks(tmp_path, monkeypatch):
    manager = pytest.importorskip("lm_eval.tasks").TaskManager
    # Indexing the harness's own thousands of tasks would take nearly all of the time.
    monkeypatch.setattr(manager, "__init__", partialmethod(manager.__init__, include_defaults=False))
    monkeypatch.setattr(sys, "argv", [])
    data = write_jsonl(tmp_path / "rows.jsonl", [{"q": "Is it?", "options": ["yes", "no"], "gold": n} for n in (0, 1)])
    common = {"dataset_path": "json", "test_split": "test", "doc_to_text": "q", "doc_to_target": "gold"}
    common["dataset_kwargs"] = {"data_files": {"test": data}, "cache_dir": str(tmp_path / "cache")}
    tasks = {
        "choose": {"output_type": "multiple_choice", "doc_to_choice": "options"},
        "write": {"doc_to_target": "q", "generation_kwargs": {"until": ["\n"], "max_gen_toks": 3}},
    }
    for name, fields in tasks.items():
        (tmp_path / f"{name}.yaml").write_text(json.dumps({"task": name} | common | fields))
    model = f"pretrained={saved_text_model('jrt', tmp_path / 'model')},repeats=2"
    options = ["--tasks", *(str(tmp_path / f"{name}.yaml") for name in tasks), "--output_path", str(tmp_path / "out")]
    assert main(["lm-eval", "--model", "read-twice", "--model_args", model, "--device", "cpu", *options]) == 0
    results = json.loads(next((tmp_path / "out").rglob("results*.json")).read_text())["results"]
    assert results["choose"]["acc,none"] == 0.5
    assert results["write"]["exact_match,none"] == 0
