"""The scripts in examples/."""

import re
import runpy
import sys

import pytest
import torch
from helpers import FIXTURES, ROOT, byte_tokenizer
from selection_helpers import document, fact, question, saved_selecting
from server_helpers import serving, writing
from training_helpers import PAIRS, saved_text_model, write_jsonl
from transformers import AutoModelForCausalLM

from read_twice.studies.records.real import KINDS


def run_example(name, *arguments):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "argv", [name, *map(str, arguments)])
        patch.syspath_prepend(ROOT / "examples")
        runpy.run_path(str(ROOT / "examples" / name), run_name="__main__")


def test_the_examples_run(tmp_path, capsys):
    """examples/push.py runs in hub/test_upload.py."""
    run_example("load.py", FIXTURES / "jrt-tiny")
    assert "JRTForCausalLM" in capsys.readouterr().out
    base = saved_text_model("jrt", tmp_path / "base")
    run_example("fine_tune.py", base, write_jsonl(tmp_path / "sft.jsonl", PAIRS), tmp_path / "tuned")
    before, after = (AutoModelForCausalLM.from_pretrained(path) for path in (base, tmp_path / "tuned"))
    assert not torch.equal(*(model.model.layers[1].mixer.encoder_v_proj.weight for model in (before, after)))
    run_example("generate.py", tmp_path / "tuned")
    assert "Read 2 time(s):" in capsys.readouterr().out
    (tmp_path / "codes.txt").write_text(document())
    run_example("ask_a_long_document.py", saved_selecting(tmp_path / "long"), tmp_path / "codes.txt", question("Hana"))
    assert f"codes.txt:31] {fact('Hana')}" in capsys.readouterr().out


@pytest.mark.filterwarnings("ignore:The model runs in Python")
def test_the_examples_of_gates_and_of_changed_models_run(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    run_example("gates.py")
    _, as_trained, _, forgetful = capsys.readouterr().out.splitlines()
    assert "2.4-1" in as_trained
    assert "2.4-1" not in forgetful
    run_example("own_feature_map.py", tmp_path / "map")
    assert str(list(range(10))) in capsys.readouterr().out
    run_example("own_gate.py", tmp_path / "gate")
    before, after = map(float, re.findall(r": (\d+\.\d+)", capsys.readouterr().out))
    assert after < before


def test_the_examples_of_tools_run(tmp_path, capsys):
    model = saved_selecting(tmp_path, slots=1024)
    run_example("call_tools.py", model)
    assert "Shown: archive_invoice\n" in capsys.readouterr().out
    call = '[find_customer(name="Maria Lopez")]<|end|>'
    with serving(model) as client, writing(byte_tokenizer(chat=True), call):
        run_example("agent_loop.py", model, client.base_url)
    assert '-> {"customer_id": 4821}' in capsys.readouterr().out


def test_the_example_models_show_both_effects(capsys, monkeypatch):
    monkeypatch.setattr("read_twice.studies.records.real.KINDS", {"Python packages": KINDS["Python packages"]})
    run_example("read_records.py")
    once, twice, jrt = map(int, re.findall(r"(\d+)% exact", capsys.readouterr().out))
    assert once < min(twice, jrt)
    run_example("gated_calls.py")
    as_trained, _, forgetful = capsys.readouterr().out.partition("scale_decay")
    assert "get_weather(city='Lisbon', days=3)" in as_trained
    assert "Lisbon'" not in forgetful


@pytest.mark.slow
def test_a_small_jrt_learns_to_recall(capsys):
    run_example("learn_to_recall.py")
    assert int(capsys.readouterr().out.splitlines()[-1].split()[0]) >= 490
