"""A changed model comes back as it was saved, or is refused."""

import json
import linecache
import sys
import types

import own_parts
import pytest
import torch
from helpers import FIXTURES, close, tiny, tokens
from own_parts import Tempered, changed
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, dynamic_module_utils

from read_twice import GatedSSMForCausalLM, GatedSSMForSequenceClassification, to_mamba2
from read_twice.cli.main import main
from read_twice.configuration.registry import REGISTERED
from read_twice.kernels.ssd_scan import chunked
from read_twice.modeling_gated_ssm.model import GateBias
from read_twice.runtime.backbone import RecurrentBackbone

pytestmark = pytest.mark.filterwarnings("ignore:The model runs in Python", "ignore:No prefix")
IDS = tokens(1, 6)


@pytest.fixture(autouse=True)
def own_module_cache(tmp_path_factory, monkeypatch):
    cache = tmp_path_factory.getbasetemp() / "modules"
    monkeypatch.setattr(dynamic_module_utils, "HF_MODULES_CACHE", str(cache))
    yield
    REGISTERED.clear()


def logits(model):
    return model(IDS).logits


@pytest.mark.parametrize("name", ["map", "gate", "mixer in a GatedSSM"])
def test_a_registered_part_survives_saving(name, tmp_path):
    model = changed(name)
    model.save_pretrained(first := tmp_path / "first")
    (code,) = first.glob("*.py")
    assert own_parts.SECRET not in code.read_text()
    close(logits(AutoModelForCausalLM.from_pretrained(first)), logits(model))  # it is registered here
    REGISTERED.clear()
    with pytest.raises(ValueError, match=r"a part of its own.*trust_remote_code=True"):
        AutoModelForCausalLM.from_pretrained(first)
    AutoModelForCausalLM.from_pretrained(first, trust_remote_code=True).save_pretrained(tmp_path / "second")
    REGISTERED.clear()
    close(logits(AutoModelForCausalLM.from_pretrained(tmp_path / "second", trust_remote_code=True)), logits(model))


def test_a_subclass_starts_from_pretrained_weights_and_is_saved_with_its_code(tmp_path):
    stock = tiny("ssm")
    stock.save_pretrained(tmp_path / "stock")
    model = Tempered.from_pretrained(tmp_path / "stock")
    close(logits(model), 2 * logits(stock) + torch.arange(64) / 100)
    assert model.loss_type == stock.loss_type == "ForCausalLM"
    model.temperature.data.fill_(3)
    model.save_pretrained(own := tmp_path / "own")
    for loaded in (Tempered.from_pretrained(own), AutoModelForCausalLM.from_pretrained(own, trust_remote_code=True)):
        close(logits(loaded), logits(model))
    for loader in (AutoModelForCausalLM, GatedSSMForCausalLM):
        with pytest.raises(ValueError, match=r"saved by the subclass.*Tempered"):
            loader.from_pretrained(own)
    with pytest.raises(ValueError, match="custom_code=None"):
        GatedSSMForSequenceClassification.from_pretrained(own, trust_remote_code=True)
    with pytest.raises(ValueError, match=r"missing: model.layers.2"):
        Tempered.from_pretrained(tmp_path / "stock", num_hidden_layers=3)


def test_a_gate_is_added_to_another_formats_weights_and_is_adapted_and_quantised(tmp_path):
    changed("gate")
    model = GatedSSMForCausalLM.from_pretrained(FIXTURES / "mamba2-tiny", gate="reset", dtype="float32")
    assert model.model.layers[0].mixer.token_gate.keep.bias.unique().tolist() == [own_parts.OPENNESS]
    with pytest.raises(ValueError, match="would lack the changes"):
        to_mamba2(model)
    model.save_pretrained(tmp_path / "own")
    REGISTERED.clear()
    command = ["convert", str(tmp_path / "own"), str(tmp_path / "int8"), "--quantize", "int8"]
    assert main(command) == 1
    assert main([*command, "--trust-remote-code"]) == 0
    close(logits(GatedSSMForCausalLM.from_pretrained(tmp_path / "int8")), logits(model), 0.1)
    adapted = get_peft_model(model, LoraConfig(modules_to_save=["token_gate"])).train()
    logits(adapted).sum().backward()
    assert any(weight.grad is not None for name, weight in adapted.named_parameters() if "token_gate" in name)


CELL = """
import torch
from read_twice import GatedSSMForCausalLM
from read_twice.modeling_gated_ssm.model import GateBias

RATE = 7
model = "a global with a local's name"

class Faster(GateBias):
    def forward(self, dt):
        step, rate = super().forward(dt)
        return step, RATE * rate

class Own(GatedSSMForCausalLM):
    def __init__(self, config):
        super().__init__(config)
        model = self.model
        for layer in model.layers:
            layer.mixer.gate_bias = Faster(config)
        self.post_init()
"""


def run_cell(text, name, monkeypatch):
    """As a notebook does: the module has no file, and the source is in `linecache` alone."""
    module = types.ModuleType(name)
    monkeypatch.setitem(sys.modules, name, module)
    monkeypatch.setitem(linecache.cache, f"<{name}>", (len(text), None, text.splitlines(True), f"<{name}>"))
    exec(compile(text, f"<{name}>", "exec"), vars(module))
    return module


def test_a_notebooks_classes_are_saved(tmp_path, monkeypatch):
    tiny("ssm").save_pretrained(tmp_path / "stock")
    model = run_cell(CELL, "cell_one", monkeypatch).Own.from_pretrained(tmp_path / "stock")
    model.save_pretrained(tmp_path / "own")
    close(logits(AutoModelForCausalLM.from_pretrained(tmp_path / "own", trust_remote_code=True)), logits(model))
    assert not torch.allclose(logits(model), logits(tiny("ssm")), atol=1e-2)


def test_what_cannot_be_saved_is_refused_and_training_says_so_first(tmp_path, monkeypatch):
    def refused(model, message):
        with pytest.warns(UserWarning, match=message):
            model.train()
        with pytest.raises(ValueError, match=message):
            model.save_pretrained(tmp_path / "out")
        assert not (tmp_path / "out").exists()

    cell = run_cell(CELL.replace("RATE = 7", "RATE = torch.tensor(7)"), "cell_two", monkeypatch)
    refused(cell.Own(tiny("ssm").config), "uses `RATE`, a Tensor")
    operated = tiny("ssm")
    operated.model.layers[1].mixer.gate_bias = cell.Faster(operated.config)
    refused(operated, "layers.1.mixer.gate_bias was set to a Faster")
    monkeypatch.setattr(GateBias, "forward", lambda self, dt: (dt, self.A_log))
    refused(tiny("ssm"), "GateBias.forward was assigned")


@pytest.mark.parametrize(("owner", "name"), [(chunked, "scan_gated"), (RecurrentBackbone, "_run_layers")])
def test_an_assignment_beside_the_layers_is_neither_saved_nor_exported_as_stock(owner, name, tmp_path, monkeypatch):
    model = tiny("ssm")
    stock = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *arguments: stock(*arguments))
    with pytest.raises(ValueError, match=f"{name} was assigned"):
        model.save_pretrained(tmp_path / "out")
    with pytest.raises(ValueError, match="would lack the changes"):
        to_mamba2(model)


def test_an_edit_to_an_operator_is_not_exported_as_stock(monkeypatch):
    monkeypatch.setattr(chunked, "LOG_FLOOR", -1.0)
    with pytest.raises(ValueError, match="would lack the changes"):
        to_mamba2(tiny("ssm"))


def test_a_folders_edited_code_runs_if_it_is_trusted(tmp_path):
    model = tiny("ssm")
    model.save_pretrained(folder := tmp_path / "edited")
    file = folder / "modeling_gated_ssm.py"
    file.write_bytes(file.read_bytes().replace(b"\n", b"\r\n"))  # as git may check it out, which is no edit
    assert type(AutoModelForCausalLM.from_pretrained(folder, trust_remote_code=True)) is GatedSSMForCausalLM

    file.write_text(file.read_text().replace("return step, self.A_log", "return step, 9 * self.A_log"))
    with pytest.raises(ValueError, match=r"was edited.*trust_remote_code=True"):
        AutoModelForCausalLM.from_pretrained(folder)
    edited = AutoModelForCausalLM.from_pretrained(folder, trust_remote_code=True)
    model.scale_decay(9)
    close(logits(edited), logits(model))
    edited.save_pretrained(tmp_path / "again")
    assert "9 * self.A_log" in (tmp_path / "again" / file.name).read_text()
    assert json.loads((tmp_path / "again" / "config.json").read_text())["auto_map"]


def test_the_auto_classes_name_the_class_for_an_official_checkpoint():
    with pytest.raises(KeyError, match=r"JRTForCausalLM\.from_pretrained"):
        AutoModelForCausalLM.from_pretrained(FIXTURES / "jrt-tiny")
