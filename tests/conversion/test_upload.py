"""Pushes and downloads with the real client, against a Hub on loopback."""

import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from helpers import FIXTURES, ROOT, byte_tokenizer, close, load_fixture, text_model
from huggingface_hub import ModelCard
from peft import LoraConfig, PeftModel, get_peft_model
from selection_helpers import byte_teacher, document, saved_selecting
from training_helpers import saved_text_model
from transformers import AutoModelForCausalLM, AutoTokenizer

from read_twice.cli.main import main

IDS = torch.tensor([[5, 6, 7, 8]])
WITHOUT_THE_PACKAGE = """
import gc
gc.disable()
import os, sys, torch, huggingface_hub.constants
assert huggingface_hub.constants.ENDPOINT == os.environ["HF_ENDPOINT"]
assert os.environ["HF_ENDPOINT"].startswith("http://127.0.0.1:")
for name in ("read_twice", "triton", "peft", "accelerate"):
    sys.modules[name] = None
from transformers import AutoModelForCausalLM, AutoTokenizer, dynamic_module_utils

# transformers parses every file for its imports several times a load. Once for each content will do.
def imports_of(path, known={}, parse=dynamic_module_utils.get_imports):
    content = open(path, "rb").read()
    return known[content] if content in known else known.setdefault(content, parse(path))
dynamic_module_utils.get_imports = imports_of

expected = torch.load("expected.pt", weights_only=True)
for kind, (text, ids) in expected["answers"].items():
    inputs = AutoTokenizer.from_pretrained(f"me/{kind}", trust_remote_code=True)(text, return_tensors="pt")
    sources = [f"me/{kind}", f"copy-{kind}"] if kind in ("selecting", "ssm") else [f"me/{kind}"]  # each class's code
    for source in sources:
        model = AutoModelForCausalLM.from_pretrained(source, trust_remote_code=True)
        assert type(model).__module__.startswith("transformers_modules.")
        assert torch.equal(model.generate(**inputs, max_new_tokens=8), ids)
        model.save_pretrained(f"copy-{source.removeprefix('me/')}")

# Now as if PEFT had been installed: transformers remembers what it found missing.
del sys.modules["peft"], sys.modules["accelerate"]
from transformers.utils import import_utils
import_utils.is_peft_available.cache_clear(), import_utils.is_accelerate_available.cache_clear()
for name in [name for name in sys.modules if name.startswith("transformers_modules.")]:
    del sys.modules[name]
from peft import PeftModel
model = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained("me/ssm", trust_remote_code=True), "me/adapter")
torch.testing.assert_close(model(torch.tensor([[5, 6, 7, 8]])).logits, expected["adapted"])
os._exit(0)  # taking all these modules apart takes seconds
"""


def files_in(folder):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir()}


def card_in(files):
    return ModelCard(files["README.md"].decode())


def pushed_adapter(base):
    model = AutoModelForCausalLM.from_pretrained(base)
    model.scale_decay(5.0)
    model = get_peft_model(model, LoraConfig(init_lora_weights=False))
    model.push_to_hub("me/adapter")
    return model(IDS).logits.detach()


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:This text is longer")
def test_a_pushed_repository_stands_alone(hub, tmp_path):
    answers = {}
    for kind in ("jrt", "hybrid", "selecting", "ssm"):
        folder = saved_selecting(tmp_path / kind) if kind == "selecting" else saved_text_model(kind, tmp_path / kind)
        model = AutoModelForCausalLM.from_pretrained(folder)
        model.generation_config.prompt_repeats = 2
        if kind != "ssm":
            model.push_to_hub(f"me/{kind}", tags=["mine"])
        else:
            model.save_pretrained("saved", push_to_hub=True, repo_id="me/ssm")
        text = document()[:600] if kind == "selecting" else "Hello"
        inputs = AutoTokenizer.from_pretrained(folder)(text, return_tensors="pt")
        answers[kind] = text, model.generate(**inputs, max_new_tokens=8)
        assert type(AutoModelForCausalLM.from_pretrained(f"me/{kind}")) is type(model)
    for files in hub.repositories.values():
        assert {"model.safetensors", "tokenizer.json", "generation_config.json"} <= set(files)
        assert b"trust_remote_code=True" in files["README.md"]
        assert not any("/" in name for name in files)
    assert "mine" in card_in(hub.repositories["me/jrt"]).data.tags
    for kind, phrase in (("jrt", "has the JRT-RNN"), ("hybrid", "distilled Transformer"), ("ssm", "has the Mamba-2")):
        assert phrase in card_in(hub.repositories[f"me/{kind}"]).text

    base = saved_selecting(tmp_path / "local")
    assert main(["convert", base, "small", "--quantize", "int8"]) == 0
    tuned = get_peft_model(AutoModelForCausalLM.from_pretrained("small"), LoraConfig(init_lora_weights=False))
    expected = tuned(**byte_tokenizer()("Hello", return_tensors="pt")).logits
    tuned.dequantize()  # as in the README
    tuned.merge_and_unload().push_to_hub("me/tuned")
    inputs, merged = byte_tokenizer()("Hello", return_tensors="pt"), AutoModelForCausalLM.from_pretrained("me/tuned")
    close(merged(**inputs).logits, expected, 0.06)  # the quantised one rounds its inputs too
    answers["tuned"] = "Hello", merged.generate(**inputs, max_new_tokens=8)

    torch.save({"answers": answers, "adapted": pushed_adapter("me/ssm")}, "expected.pt")
    command = [sys.executable, "-c", WITHOUT_THE_PACKAGE]
    result = subprocess.run(command, env=hub.environment(), capture_output=True, text=True, input="")
    assert result.returncode == 0, result.stderr[-3000:]


def test_adapters_and_official_checkpoints_come_from_the_hub(hub, tmp_path, monkeypatch):
    hub.repositories["them/official"] = files_in(FIXTURES / "jrt-tiny")
    hub.repositories["me/base"] = {"README.md": b"My own card."}
    assert main(["convert", "them/official", "converted"]) == 0
    converted = AutoModelForCausalLM.from_pretrained("converted")
    assert torch.equal(converted(IDS).logits, load_fixture("jrt-tiny")(IDS).logits)
    assert converted.config.model_origin == {"base_model": "them/official"}

    monkeypatch.setattr(sys, "argv", ["push.py", saved_text_model("ssm", tmp_path / "ssm"), "me/base"])
    runpy.run_path(str(ROOT / "examples" / "push.py"), run_name="__main__")
    assert hub.repositories["me/base"]["README.md"] == b"My own card."
    expected = pushed_adapter("me/base")
    close(
        PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained("me/base"), "me/adapter")(IDS).logits, expected
    )
    close(AutoModelForCausalLM.from_pretrained("me/adapter")(IDS).logits, expected)


def test_cards_give_the_decay_scale(hub, tmp_path):
    model = AutoModelForCausalLM.from_pretrained(saved_text_model("ssm", tmp_path / "ssm"))
    model.add_model_tags("mine")
    for layers, scale, tag in ((None, "0.1", "decay-scale:0.1"), (0, "0.01 to 0.1", "decay-scale:0.01-to-0.1")):
        model.scale_decay(0.1, layers)
        model.push_to_hub("me/scaled")
        card = card_in(hub.repositories["me/scaled"])
        assert [each for each in card.data.tags if "decay" in each or each == "mine"] == ["mine", tag]
        assert card.text.count("decay scale is") == card.text.count(f"decay scale is {scale}:") == 1
    adapter = get_peft_model(model, LoraConfig())
    adapter.save_pretrained(tmp_path / "adapter")
    assert tag in card_in(files_in(tmp_path / "adapter")).data.tags
    adapter.push_to_hub("me/adapter", tags=adapter.model_tags)
    assert tag in card_in(hub.repositories["me/adapter"]).data.tags


def test_an_adapters_local_base_is_not_uploaded(hub, tmp_path):
    pushed_adapter(saved_text_model("ssm", tmp_path / "ssm"))
    assert set(hub.repositories["me/adapter"]) == {"README.md", "adapter_config.json", "adapter_model.safetensors"}


@pytest.mark.parametrize("source", ["them/llama", "teacher"])
def test_a_converted_models_card_names_its_teacher_and_licence(hub, source):
    byte_teacher().save_pretrained("teacher")
    byte_tokenizer(chat=True).save_pretrained("teacher")
    fields = "license: other\nlicense_name: own\nlicense_link: LICENSE\nbase_model: [them/base]"
    Path("teacher/README.md").write_text(f"---\n{fields}\n---\nWords.")
    hub.repositories |= {"them/llama": files_in("teacher"), "them/base": {}}
    assert main(["convert", source, "converted", "--slots", "384", "--quantize", "int8"]) == 0
    adapted = get_peft_model(AutoModelForCausalLM.from_pretrained("converted").dequantize(), LoraConfig())
    adapted.merge_and_unload().push_to_hub("me/small")
    card, base = card_in(hub.repositories["me/small"]), "them/base" if source == "teacher" else source
    assert (card.data.base_model, card.data.license, card.data.license_name) == (base, "other", "own")
    assert card.data.license_link.endswith(f"/{base}/blob/main/LICENSE")
    assert "computes what the original does" in card.text
    assert "not the architecture of" in card.text


def test_a_card_names_no_base_that_the_hub_lacks(hub):
    model = text_model("based")
    model.name_or_path = "runs/removed"
    model.push_to_hub("me/based", tokenizer=byte_tokenizer())
    card = card_in(hub.repositories["me/based"])
    assert (card.data.base_model, card.data.license) == (None, None)
    assert "has the [Based]" in card.text


def test_a_branch_keeps_its_card_and_tokenizer(hub, tmp_path):
    model = AutoModelForCausalLM.from_pretrained(saved_text_model("ssm", tmp_path / "ssm"))
    own = {"README.md": b"Main's card.", "tokenizer_config.json": b"{}"}
    hub.repositories["me/model"], hub.branches["me/model", "old"] = dict(own), own | {"README.md": b"Old card."}
    model.push_to_hub("me/model", revision="new")
    model.push_to_hub("me/model", revision="old", tags=["mine"])
    new, old = hub.branches["me/model", "new"], hub.branches["me/model", "old"]
    assert hub.repositories["me/model"] == own
    assert own.items() <= new.items()
    assert "model.safetensors" in new
    assert (card_in(old).text, card_in(old).data.tags, old["tokenizer_config.json"]) == ("Old card.", ["mine"], b"{}")
