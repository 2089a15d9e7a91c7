"""A training command resumes only its own run."""

import json
import shutil

import pytest
import torch
from helpers import ROOT, text_model
from tool_helpers import tool, write_bfcl
from training_helpers import PAIRS, pretrain_command, same_weights, saved_text_model, write_jsonl
from transformers import AutoModelForCausalLM

from read_twice.cli.main import main
from read_twice.training.resuming import NAME

TWO_STEPS = ["--max_steps", "2", "--save_steps", "1", "--per_device_train_batch_size", "2", "--use_cpu"]


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def refusal(command, capsys):
    capsys.readouterr()
    assert main(command) == 1
    return capsys.readouterr().err


def test_pretrain_names_what_differs_and_changes_nothing(tmp_path, capsys):
    def command(*extra, name="run", count=40):
        return pretrain_command(tmp_path, name, *TWO_STEPS, *extra, count=count)

    run, first = tmp_path / "run", ["--resume_from_checkpoint", str(tmp_path / "run" / "checkpoint-1")]
    assert main(command()) == 0
    before = contents(run)
    for extra, said in [
        (["--learning_rate", "1"], "--learning_rate was 0.002, not 1.0"),
        (["--max_steps", "1"], "--max_steps was 2, not 1"),
        (["--mlm-probability", "0.3"], "--mlm-probability was 0.15"),
        (["--set", "feature_dim=4"], "--set was"),
    ]:
        assert said in refusal(command("--resume", *extra), capsys)
    assert "the data differs" in refusal(command("--resume", count=39), capsys)
    assert "--seed was 42" in refusal(command(*first, "--seed", "1", name="new"), capsys)
    assert "no whole checkpoint" in refusal(command("--resume_from_checkpoint", "True"), capsys)
    saved_text_model("ssm", tmp_path / "other")
    assert "holds another run or model" in refusal(command(*first, name="other"), capsys)
    assert "no checkpoint to resume" in refusal(command("--resume", name="other"), capsys)
    assert contents(run) == before
    assert not (tmp_path / "new").exists()

    moved = shutil.copytree(run / "checkpoint-1", tmp_path / "moved")
    renamed = shutil.copy(tmp_path / "text.jsonl", tmp_path / "renamed.ndjson")
    harmless = ["--logging_steps", "1", "--save_total_limit", "1", "--run_name", "x"]
    resumed = command("--resume_from_checkpoint", str(moved), *harmless, name="new")
    resumed[resumed.index("--data") + 1] = str(renamed)
    assert main(resumed) == 0
    assert "warning: " not in capsys.readouterr().err
    same_weights(*(AutoModelForCausalLM.from_pretrained(tmp_path / name) for name in ("run", "new")), 1e-6)
    assert main(command("--resume")) == 0
    assert contents(run).keys() == before.keys()
    assert (run / "model.safetensors").read_bytes() == before[run / "model.safetensors"]
    assert main(command("--resume", "--max_steps", "3")) == 0
    assert "longer" in capsys.readouterr().err


def test_a_run_without_a_record_resumes_with_a_warning_but_keeps_its_tokenizer(tmp_path, capsys):
    command = pretrain_command(tmp_path, "run", *TWO_STEPS, "--train-tokenizer", "270")
    assert main(command) == 0
    for path in list((tmp_path / "run").rglob(NAME)):
        path.unlink()
    other = write_jsonl(tmp_path / "other.jsonl", [{"text": f"Quite other words, {n} of them"} for n in range(40)])
    assert "another tokenizer" in refusal([*command, "--resume", "--data", other], capsys)
    shutil.rmtree(tmp_path / "run" / "checkpoint-2")
    assert main([*command, "--resume"]) == 0
    assert "cannot be checked" in capsys.readouterr().err
    assert (tmp_path / "run" / NAME).exists()


@pytest.mark.parametrize("name", ["sft", "tools sft"])
def test_fine_tuning_knows_its_model_and_data_by_content(name, tmp_path, capsys):
    calls = [{"query": text, "tools": [tool("go")], "answers": [{"name": "go", "arguments": {}}]} for text in "abc"]
    records, own = (PAIRS, []) if name == "sft" else (calls, ["--bfcl", write_bfcl(tmp_path / "bfcl")])
    base, data = saved_text_model("ssm", tmp_path / "base"), write_jsonl(tmp_path / "data.jsonl", records)
    command = [*name.split(), base, "--data", data, "--output_dir", str(tmp_path / "run"), "--resume", *own]
    command += [*TWO_STEPS, "--max_steps", "1", "--lora", "2"]
    assert main(command) == 0
    assert "--lora was 2, not 4" in refusal([*command, "--lora", "4"], capsys)
    write_jsonl(tmp_path / "data.jsonl", records[1:])
    model = text_model("ssm", initializer_range=0.1)
    with torch.no_grad():
        model.lm_head.weight[7, 3] += 1e-3
    model.save_pretrained(base)
    assert "(the data differs; the model differs)" in refusal(command, capsys)


def test_a_released_record_is_still_read(tmp_path, capsys):
    command, checkpoint = pretrain_command(tmp_path, "run", *TWO_STEPS, "--resume"), tmp_path / "run" / "checkpoint-2"
    assert main([*command, "--prefix-share", "1"]) == 0  # as that release trained
    shutil.copy(ROOT / "tests" / "released" / "training-run-v1" / NAME, checkpoint)
    assert main(command) == 0
    record = json.loads((checkpoint / NAME).read_text())
    for change, said in [({"version": 2}, "format version 2"), ({"content": 3}, "is damaged")]:
        (checkpoint / NAME).write_text(json.dumps(record | change))
        assert said in refusal(command, capsys)
