"""`read-twice train-examples`, on a recipe that takes seconds."""

import json
from dataclasses import replace

import pytest
from helpers import close
from record_helpers import PROSE
from safetensors.torch import load_file
from tool_helpers import study_inputs
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer

from read_twice.cli import train_examples
from read_twice.cli.main import main
from read_twice.studies.records.recipe import RECIPE
from read_twice.studies.tools.recipes import RECIPES
from read_twice.tools.prompts import tuned_style


@pytest.fixture
def command(tmp_path, monkeypatch):
    def brief(course):
        return replace(course, curriculum=replace(course.curriculum, steps=3, tokens_per_step=64))

    compared = {name: brief(RECIPE.compared[name]) for name in ("transformer", "gated-ssm")}
    shipped = {"gated-ssm": brief(RECIPE.shipped["gated-ssm"])}
    sizes = {"seeds": 2, "vocab_size": 400, "questions": 1, "field_counts": (2, 3), "questions_per_length": 1}
    monkeypatch.setattr(train_examples, "RECIPE", replace(RECIPE, compared=compared, shipped=shipped, **sizes))
    monkeypatch.setattr("read_twice.studies.records.tokenizer.SAMPLES", 100)
    monkeypatch.setattr("read_twice.studies.records.evaluation.MAX_ANSWER", 1)
    sweep = replace(RECIPES["small"]["gates"], scales=(), seeds=1, pool_sizes=(1,), limit=1, max_new_tokens=2)
    monkeypatch.setitem(RECIPES["small"], "gates", sweep)
    (tmp_path / "prose.txt").write_bytes(PROSE.read_bytes())
    shared = ["--text", tmp_path / "prose.txt", "--save_steps", 2, "--disable_tqdm", 1]
    return lambda out, *extra: ["train-examples", *map(str, ["--out", tmp_path / out, *shared, *extra])]


def test_one_command_trains_reports_exports_and_sweeps(command, tmp_path):
    assert main(command("out", *study_inputs(tmp_path))) == 0
    folder = tmp_path / "out"
    report = (folder / "report.md").read_text()
    assert "| transformer | once |" in report
    assert "| gated-ssm | twice |" in report
    example = folder / "examples" / "gated-ssm"
    assert AutoModelForCausalLM.from_pretrained(example).config.model_type == "gated_ssm"
    assert tuned_style(AutoTokenizer.from_pretrained(example)).style == "brief"
    assert "knows no language" in (example / "README.md").read_text()
    assert "| gated-s1 | 1 | 1 |" in (folder / "gates" / "report.md").read_text()
    seeds = [json.loads((folder / f"compared/gated-ssm/seed-{seed}/settings.json").read_text()) for seed in (0, 1)]
    assert seeds[0]["start"] != seeds[1]["start"]


def test_a_resumed_run_has_the_weights_of_an_unbroken_one(command, tmp_path, monkeypatch, capsys):
    run = "compared/gated-ssm/seed-1"
    save = Trainer._save_checkpoint

    def killed(*args, **kwargs):
        save(*args, **kwargs)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(Trainer, "_save_checkpoint", killed)
        assert main(command("resumed", "--only", run)) == 130
    assert [main(command(out, "--only", run)) for out in ("resumed", "unbroken")] == [0, 0]
    resumed, unbroken = (load_file(tmp_path / out / run / "model/model.safetensors") for out in ("resumed", "unbroken"))
    for name, weight in unbroken.items():
        close(resumed[name], weight)
    capsys.readouterr()
    assert main(command("resumed", "--only", run, "--set", "compared.gated-ssm.hint_layer=2")) == 1
    assert "hint_layer was 3" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        (["--only", "nobody"], "--only takes: compared/transformer/seed-0,"),
        (["--set", "seeds=0"], "at least 1"),
        (["--set", 'shipped.gated-ssm.start="nobody"'], "must be one of transformer, gated-ssm"),
        (["--set", "compared.gated-ssm.hint_layer=9"], "`hint_layer`"),
        (["--set", 'compared.gated-ssm.second_loss="masked"'], "needs an encoder"),
        (["--set", 'compared.transformer.second_loss="hint"'], "no second loss"),
        (["--bfcl", "somewhere"], "Give --data too"),
    ],
)
def test_bad_settings_are_refused_before_any_work(extra, message, command, tmp_path, capsys):
    assert main(command("out", *extra)) == 1
    assert message in capsys.readouterr().err
    assert not (tmp_path / "out").exists()
