"""`read-twice experiment`."""

import json

import pytest
from study_helpers import shortened

from read_twice.cli import experiment as command
from read_twice.cli.main import main

SIZES = [*((name, "small") for name in command.EXPERIMENTS), ("set-disjointness", "hard")]


@pytest.mark.parametrize(("name", "size"), SIZES)
def test_an_experiment_writes_its_results_and_figure(name, size, tmp_path, monkeypatch, capsys):
    assert name == "associative-recall" or "paper" in command.EXPERIMENTS[name]
    assert all(preset.runs(0) for preset in command.EXPERIMENTS[name].values())
    monkeypatch.setitem(command.EXPERIMENTS, name, {"small": (preset := shortened(name, size))})
    assert main(["experiment", name, "--out", str(tmp_path)]) == 0
    results = json.loads((tmp_path / "results.json").read_text())
    assert results["version"] == 1
    assert len(results["runs"]) == len(preset.runs(0))
    assert (tmp_path / "figure.png").read_bytes().startswith(b"\x89PNG")
    assert "| --- |" in capsys.readouterr().out
    assert main(["experiment", name, "--out", str(tmp_path), "--seed", "1"]) == 1
    assert main(["experiment", name, "--out", str(tmp_path), "--preset", "x"]) == 1
    assert "no preset 'x'; choose from small" in capsys.readouterr().err
