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


def test_a_preset_is_changed_from_a_file_and_from_flags(tmp_path, capsys):
    (changes := tmp_path / "changes.json").write_text('{"steps": 7}', "utf-8-sig")
    start = ["experiment", "toy-gating", "--out", str(tmp_path / "out"), "--show", "--changes", str(changes)]
    assert main(start) == 0
    assert "steps=7" in capsys.readouterr().out.split()
    assert main([*start, "--set", "steps=9"]) == 0
    assert "steps=9" in capsys.readouterr().out.split()
    for setting, words in (("stepz=1", "names no setting"), ('steps="many"', "takes a value like")):
        assert main([*start, "--set", setting]) == 1
        assert words in capsys.readouterr().err
    assert not (tmp_path / "out").exists()


def test_a_sweep_has_a_folder_for_each_value(tmp_path, monkeypatch):
    monkeypatch.setitem(command.EXPERIMENTS, "toy-gating", {"small": shortened("toy-gating", "small")})
    assert main(["experiment", "toy-gating", "--out", str(tmp_path), "--sweep", "steps=[2,4]"]) == 0
    first, second = (json.loads((tmp_path / f"steps={steps}" / "results.json").read_text()) for steps in (2, 4))
    assert first["runs"] != second["runs"]
    assert "## steps=4" in (tmp_path / "sweep.md").read_text()
