"""The `tools` commands with transformers' hybrids."""

import json

import pytest
import torch
from helpers import byte_tokenizer, close, tokens
from hybrid_models import FAMILIES, text_hybrid
from matplotlib.figure import Figure
from tool_helpers import evaluate, predictions, study, tool, write_bfcl
from tool_templates import tool_tokenizer
from training_helpers import write_jsonl

from read_twice.cli import tools_eval
from read_twice.cli.main import main
from read_twice.conversion.loading import load_model
from read_twice.studies.tools.evaluation import Evaluation
from read_twice.tools.prompts import recorded_style
from read_twice.training.adapting import with_lora_on_projections
from read_twice.training.fine_tuning import answer_collator

GRANITE = "granitemoehybrid"


def saved_granite(folder):
    text_hybrid(GRANITE, mamba_chunk_size=32).save_pretrained(folder)
    tool_tokenizer().save_pretrained(folder)
    return str(folder)


@pytest.mark.parametrize("family", FAMILIES)
def test_each_familys_adapter_learns_from_the_answers_and_merges(family):
    shares_a_block = {"layers_block_type": ["hybrid", "hybrid"]} if family == "zamba2" else {}
    model, ids = text_hybrid(family, **shares_a_block), tokens(1, 12)
    labels = ids.masked_fill(torch.arange(12) < 8, -100)
    batch = answer_collator(model, byte_tokenizer())([{"input_ids": ids[0], "labels": labels[0]}])
    expected, adapted = model(ids, labels=labels).loss, with_lora_on_projections(model, 2)
    loss = adapted(**batch).loss
    close(loss, expected)
    loss.backward()
    updates = {name: weight for name, weight in adapted.named_parameters() if "lora_B" in name}
    assert any("in_proj" in name for name in updates)
    assert all(weight.grad.any() for weight in updates.values())
    with torch.no_grad():
        for weight in updates.values():
            weight.normal_(std=0.1)
        close(adapted(ids).logits, adapted.merge_and_unload()(ids).logits, 1e-3)


def test_sft_and_eval_use_the_template_unless_a_folder_has_another_style(tmp_path, monkeypatch):
    monkeypatch.setattr(tools_eval, "write_report", lambda *_: "")  # plots take longer than all the rest
    model, bfcl = saved_granite(tmp_path / "granite"), write_bfcl(tmp_path / "bfcl")
    record = {"query": "Go", "tools": [tool("go")], "answers": [{"name": "go", "arguments": {}}]}
    data = write_jsonl(tmp_path / "calls.jsonl", [record])

    def tuned(out, *extra):
        options = ["--bfcl", bfcl, "--output_dir", str(tmp_path / out), "--lora", "2", "--use_cpu", *extra]
        assert main(["tools", "sft", model, "--data", data, *options]) == 0
        return recorded_style(tmp_path / out).style

    def measured(source, out, *extra):
        command = [word for word in evaluate(tmp_path, str(source), out) if word not in ("--style", "json")]
        assert main([*command, "--pool-sizes", "1", "--limit", "2", "--max-new-tokens", "2", *extra]) == 0
        assert len(predictions(tmp_path / out)) == 2
        return recorded_style(tmp_path / out).style

    assert tuned("own", "--max_steps", "1") == measured(tmp_path / "own", "a", "--grammar") == "template"
    assert tuned("plain", "--max_steps", "1", "--style", "json") == "json"
    assert tuned("plain", "--max_steps", "2", "--resume") == measured(tmp_path / "plain", "b") == "json"
    assert measured(model, "c", "--style", "json") == measured(model, "c") == "json"


@pytest.mark.parametrize("extra", [[], ["--lora", "2", "--only", "gated-s0.1"]], ids=["whole", "lora"])
def test_the_granite_recipe_sweeps_a_tiny_granite(extra, tmp_path, monkeypatch):
    source, measured, run = saved_granite(tmp_path / "granite"), {}, Evaluation.run

    def noting(evaluation, folder, model, *args):
        measured[folder.parent.name] = model.model.layers[0].mamba.gate_bias.A_log.detach()
        return run(type(evaluation)(**vars(evaluation) | {"max_new_tokens": 2}), folder, model, *args)

    monkeypatch.setattr(Evaluation, "run", noting)
    monkeypatch.setattr(Figure, "savefig", lambda _, path, **options: path.touch())  # drawing takes seconds
    options = ["--recipe", "granite", "--model", source, "--decay-scales", "0.1", "--gradient_accumulation_steps", "1"]
    assert main([*study(tmp_path, "out", *options, *extra), "--max_steps", "1", "--bf16", "0"]) == 0
    close(
        measured["gated-s0.1"], load_model(source).model.layers[0].mamba.gate_bias.A_log + torch.tensor(0.1).log(), 0.01
    )
    folder = tmp_path / "out" / "gates"
    assert json.loads((folder / "gated-s0.1/free/settings.json").read_text())["prompting"]["style"] == "template"
    for arm in () if extra else ("gated-s1", "gated-s0.1", "gated-s1-twice"):
        assert all(f"| {arm} | {cells} |" in (folder / "report.md").read_text() for cells in ("2 | 2", "template"))
