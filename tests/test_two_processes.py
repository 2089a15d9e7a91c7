"""Training and the commands under `accelerate launch`.

Starting two interpreters costs more than the work that they do here, so one launch serves every test.
"""

import json

import pytest
import torch
from distill_helpers import distill_command
from distributed_worker import train
from filelock import FileLock
from helpers import ROOT, close, folder_of_all_workers
from tool_helpers import evaluate, predictions, study
from training_helpers import launch, logged, pretrain_command, read_jsonl, same_weights, saved_text_model, write_jsonl
from transformers import AutoModelForCausalLM

from read_twice import JRTForCausalLM
from read_twice.cli.main import main
from read_twice.conversion.loading import load_model

pytestmark = pytest.mark.slow


def tools_eval(folder, out):
    return evaluate(folder, str(folder / "model"), out, "--pool-sizes", "2", "--repeats", "2", "--grammar")


def pretrain(folder, out, batch_size):
    steps = ["--max_steps", "2", "--logging_steps", "1", "--per_device_train_batch_size", str(batch_size)]
    return pretrain_command(folder, out, *steps, count=8)


def tools_study(folder):
    model, other = saved_text_model("ssm", folder / "mamba"), saved_text_model("jrt", folder / "other")
    return study(folder, "out", "--model", model, "--baseline", other, "--lora", 2, "--decay-scales", 2)


def distill(folder):
    asked = [{"context": f"Room {n} is red.", "question": "Which room?", "answers": [str(n)]} for n in range(4)]
    questions = write_jsonl(folder / "questions.jsonl", asked)
    return distill_command(folder)("two", "--preset", "faithful", "--eval-questions", questions)


def run_everything(root):
    for name in ("eval", "pretrain", "study", "distill"):
        (root / name).mkdir()
    saved_text_model("jrt", root / "eval" / "model")
    commands = [
        tools_eval(root / "eval", "two"),  # first, because it must find the other process without Trainer's help
        pretrain(root / "pretrain", "two", batch_size=4),
        tools_study(root / "study"),
        distill(root / "distill"),
    ]
    (root / "commands.json").write_text(json.dumps(commands))
    launch(ROOT / "tests" / "common" / "distributed_worker.py", root)


@pytest.fixture(scope="module")
def launched(tmp_path_factory):
    """The folder of what the two processes wrote. Of xdist's workers, only the first to get here launches them."""
    root = folder_of_all_workers(tmp_path_factory) / "two-processes"
    with FileLock(root.with_suffix(".lock")):
        if not root.exists():
            root.mkdir()
            run_everything(root)
    return root


@pytest.mark.parametrize("mode", ["ddp", "fsdp2"])
def test_two_processes_match_one(mode, launched, tmp_path):
    for kind in ("jrt", "ssm"):
        single = train(kind, tmp_path)
        close(torch.load(launched / mode / f"{kind}.pt", weights_only=True), logged(single))
        same_weights(AutoModelForCausalLM.from_pretrained(launched / mode / kind), single.model, 1e-4)


def test_pretrain_has_the_loss_of_one_process(launched):
    folder = launched / "pretrain"
    assert main(pretrain(folder, "one", batch_size=8)) == 0
    two, one = (json.loads((folder / name / "train_results.json").read_text()) for name in ("two", "one"))
    assert two["train_loss"] == pytest.approx(one["train_loss"], rel=1e-4)


def test_tools_eval_predicts_what_one_process_does(launched):
    folder = launched / "eval"
    assert main(tools_eval(folder, "one")) == 0
    assert len(predictions(folder / "one")) == 6
    assert predictions(folder / "one") == predictions(folder / "two")


def test_tools_study_sweeps_a_given_model_with_lora(launched):
    folder = launched / "study" / "out" / "gates"
    assert "| baseline-other | 2 | 2 |" in (folder / "report.md").read_text()
    base = load_model(str(launched / "study" / "mamba")).model.layers[0].mixer.gate_bias
    tuned = load_model(str(folder / "gated-s2" / "model")).model.layers[0].mixer.gate_bias
    close(tuned.A_log.exp(), 2 * base.A_log.exp())


def test_distill_does_each_job_once_and_saves_the_model(launched):
    folder = launched / "distill" / "two"
    rows = read_jsonl(folder / "report" / "predictions.jsonl")
    assert len(rows) == len({row["key"] for row in rows}) == 3 * (2 + 2 + 3) + 1
    assert isinstance(AutoModelForCausalLM.from_pretrained(folder), JRTForCausalLM)
