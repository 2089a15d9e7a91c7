"""`read-twice tools study`, on a recipe that takes seconds."""

import dataclasses
import json

import pytest
import torch
from helpers import byte_tokenizer, close, tiny_teacher
from safetensors.torch import load_file
from tool_helpers import study
from training_helpers import saved_text_model
from transformers import Trainer

from read_twice import example_model
from read_twice.cli.main import main
from read_twice.conversion.branch_file import teacher_digest, write_branches
from read_twice.conversion.loading import load_model
from read_twice.conversion.teacher import PRESETS, build_hybrid, hybrid_config
from read_twice.studies.tools.recipes import RECIPES


def test_the_study_sweeps_resumes_and_refuses_other_settings(tmp_path, monkeypatch, capsys):
    changes = {"seeds": 2, "reads_twice": True, "constrained_sizes": (2,), "max_new_tokens": 3}
    monkeypatch.setitem(RECIPES["small"], "gates", dataclasses.replace(RECIPES["small"]["gates"], **changes))
    options, save = ["--part", "gates", "--decay-scales", "0.1", "--betas", "0"], Trainer._save_checkpoint

    def killed(trainer, *args, **kwargs):
        save(trainer, *args, **kwargs)
        if trainer.state.global_step == 1:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(Trainer, "_save_checkpoint", killed)
        assert main(study(tmp_path, "a", *options, "--only", "gated-s0.1")) == 130
    assert main(study(tmp_path, "a", *options)) == 0
    assert main(study(tmp_path, "b", *options, "--only", "gated-s0.1", "--set", "seeds=1")) == 0
    resumed, unbroken, base = (
        load_file(tmp_path / folder / "model.safetensors")
        for folder in ("a/gates/gated-s0.1/model", "b/gates/gated-s0.1/model", example_model("gated-ssm"))
    )
    for name, weight in unbroken.items():
        close(resumed[name], weight)
        if "A_log" in name:
            close(weight, base[name] + torch.tensor(0.1).log(), 0.01)
    folder = tmp_path / "a" / "gates"
    for arm in ("gated-s1", "gated-s0.1", "gated-s1-twice"):
        assert f"| {arm} | 2 | 2 |" in (folder / "report.md").read_text()
        assert f"| {arm} | 2 | " in (folder / "report-seeds.md").read_text()
    second_seed = load_file(folder / "seed-1/gated-s0.1/model/model.safetensors")
    assert not all(torch.equal(second_seed[name], weight) for name, weight in resumed.items())
    assert "Retriever recall" in (folder / "report-beta-0.md").read_text()
    assert not list(folder.rglob("checkpoint-*"))
    assert json.loads((folder / "gated-s1-twice/free/settings.json").read_text())["prompting"]["repeats"] == 2
    capsys.readouterr()
    assert main(study(tmp_path, "a", *options, "--seed", "3")) == 1
    assert "flags was" in capsys.readouterr().err


def test_the_lora_part_converts_its_teacher(tmp_path, monkeypatch):
    teacher, part = tiny_teacher("llama", vocab_size=259), RECIPES["small"]["lora"]
    teacher.save_pretrained(tmp_path / "teacher")
    byte_tokenizer(chat=True).save_pretrained(tmp_path / "teacher")
    hybrid = build_hybrid(
        teacher, hybrid_config(teacher, PRESETS["compact"].layers(teacher.config.num_hidden_layers, ()), 64)
    )
    write_branches(tmp_path / "branches.safetensors", hybrid, teacher_digest(teacher), torch.float32)
    monkeypatch.setattr(
        "read_twice.conversion.convert.ready_branches", lambda preset: tmp_path / "branches.safetensors"
    )
    arms = tuple(arm._replace(source=str(tmp_path / "teacher")) for arm in part.baselines)
    monkeypatch.setitem(RECIPES["small"], "lora", dataclasses.replace(part, baselines=arms, max_new_tokens=2))
    assert main(study(tmp_path, "out", "--part", "lora")) == 0
    assert "| Lead over teacher |" in (tmp_path / "out/lora/report.md").read_text()
    assert load_model(str(tmp_path / "out/lora/converted/model")).config.model_type == "jrt"


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        (["--decay-scales", "0"], "--decay-scales"),
        (["--only", "nobody"], "--only takes these arms: gated-s1,"),
        (["--recipe", "paper", "--part", "lora"], "has no part lora"),
        (["--baseline", "a/m", "b/m"], "same name"),
        (["MODEL"], "no decay to scale"),
    ],
)
def test_the_study_refuses(extra, message, tmp_path, capsys):
    extra = ["--model", saved_text_model("jrt", tmp_path / "model")] if extra == ["MODEL"] else extra
    assert main(study(tmp_path, "out", *extra)) == 1
    assert message in capsys.readouterr().err
