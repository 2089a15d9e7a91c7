"""`read-twice pretrain`."""

import json
import shutil
import subprocess
import sys
import time

import pytest
import torch
from training_helpers import SHORT, TEXTS, pretrain_command, same_weights, write_jsonl
from transformers import AutoModelForCausalLM, AutoTokenizer

from read_twice.cli.main import main
from read_twice.training import pretraining
from read_twice.training.corpus import blocks


@pytest.mark.parametrize("kind", ["jrt", "based", "gated-ssm"])
def test_pretrain_scores_the_second_half_of_each_block(kind, tmp_path):
    data, out = write_jsonl(tmp_path / "text.jsonl", TEXTS), tmp_path / "out"
    command = ["pretrain", kind, "--data", data, "--eval-data", data, "--output_dir", str(out), "--block-size", "16"]
    command += ["--train-tokenizer", "280", "--set", "hidden_size=32", "num_hidden_layers=3", *SHORT]
    assert main(command) == 0
    model, tokenizer = AutoModelForCausalLM.from_pretrained(out), AutoTokenizer.from_pretrained(out)
    assert (len(tokenizer), model.config.vocab_size, model.config.use_cache) == (280, 288, True)
    ids = torch.stack([row["input_ids"] for row in blocks([row["text"] for row in TEXTS], tokenizer, 16)])
    logits = model(ids, prefix_lengths=[8] * len(ids)).logits[:, 7:-1, :280]
    perplexity = torch.nn.functional.cross_entropy(logits.flatten(0, 1), ids[:, 8:].flatten()).exp().item()
    assert json.loads((out / "eval_results.json").read_text())["eval_perplexity"] == pytest.approx(perplexity, rel=1e-4)
    assert main(command) == 1  # the folder is taken


@pytest.fixture
def shares(monkeypatch):
    """The `prefix_share` of each run's training collator."""
    seen, train = [], pretraining.train

    def spy(*arguments, **options):
        seen.append(options["data_collator"].prefix_share)
        return train(*arguments, **options)

    monkeypatch.setattr(pretraining, "train", spy)
    return seen


def test_a_fixed_prefix_is_the_papers_recipe_unless_a_share_is_given(tmp_path, shares):
    for name, flags in {"a": [], "b": ["--prefix-length", "16"], "c": ["--prefix-share", "0.5"]}.items():
        assert main(pretrain_command(tmp_path, name, "--max_steps", "1", *flags)) == 0
    assert shares == [0.125, 1, 0.5]


@pytest.mark.parametrize("is_recorded", [True, False])
def test_a_resumed_run_keeps_its_share(is_recorded, tmp_path, shares, capsys):
    share = 0.5 if is_recorded else 1  # releases that did not record it gave every block a prefix
    command = pretrain_command(tmp_path, "run", "--max_steps", "2", "--save_steps", "1", "--resume")
    assert main([*command, "--prefix-share", str(share)]) == 0
    shutil.rmtree(tmp_path / "run" / "checkpoint-2")
    for path in [] if is_recorded else tmp_path.rglob("training_run.json"):
        record = json.loads(path.read_text())
        del record["settings"]["--prefix-share"]
        path.write_text(json.dumps(record))
    assert main([*command, "--prefix-share", "0.125"]) == 1
    assert f"was trained with --prefix-share {share}" in capsys.readouterr().err
    assert main(command) == 0
    assert shares == [share, share]


@pytest.mark.parametrize(("kind", "share", "cause"), [("based", "0.5", "no encoder"), ("jrt", "0", "above 0")])
def test_a_share_that_cannot_be_honoured_is_refused(kind, share, cause, tmp_path, capsys):
    command = pretrain_command(tmp_path, "run", "--prefix-share", share)
    assert main(["pretrain", kind, *command[2:]]) == 1
    assert cause in capsys.readouterr().err


@pytest.mark.slow
def test_a_killed_run_resumes_to_the_same_weights(tmp_path):
    options = ["--max_steps", "60", "--save_steps", "7"]
    command = [sys.executable, "-m", "read_twice", *pretrain_command(tmp_path, "killed", *options)]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        while process.poll() is None and not (tmp_path / "killed" / "checkpoint-21").exists():
            time.sleep(0.002)
        process.kill()  # most often while that checkpoint is half written
    assert process.returncode != 0
    assert (tmp_path / "killed" / "checkpoint-14").exists()
    assert main(pretrain_command(tmp_path, "killed", *options, "--resume")) == 0
    assert main(pretrain_command(tmp_path, "whole", *options)) == 0
    same_weights(*(AutoModelForCausalLM.from_pretrained(tmp_path / name) for name in ("killed", "whole")), 1e-6)


@pytest.mark.parametrize("flags", [[], ["--muon"]], ids=str)
def test_the_transformer_baseline_is_a_llama_that_learns(flags, tmp_path):
    command = pretrain_command(tmp_path, "out", "--max_steps", "12", "--logging_steps", "1", *flags)
    assert main(["pretrain", "transformer", *command[2:]]) == 0
    assert json.loads((tmp_path / "out/config.json").read_text())["architectures"] == ["LlamaForCausalLM"]
    first, *_, last, _ = json.loads((tmp_path / "out/trainer_state.json").read_text())["log_history"]
    assert last["loss"] < first["loss"] - 0.05
    assert not (tmp_path / "out" / "_blocks").exists()
