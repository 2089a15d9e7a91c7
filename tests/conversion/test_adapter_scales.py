import copy

import pytest
import torch
from helpers import FIXTURES, KINDS, close, tiny, tokens
from peft import LoraConfig, PeftModel, PromptTuningConfig, get_peft_model
from safetensors.torch import load_file
from torch import nn
from transformers import AutoModelForCausalLM

from read_twice import JRTForCausalLM, to_mamba2
from read_twice.runtime.fingerprint import fingerprint

IDS = tokens(2, 14)
LABELS = IDS.masked_fill(torch.arange(14) < 6, -100)


def lora(model, **options):
    return get_peft_model(model, LoraConfig(task_type="CAUSAL_LM", r=2, **options))


def step(model, count=2):
    optimizer = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], lr=0.1)
    for _ in range(count):
        optimizer.zero_grad()
        model.train()(input_ids=IDS, labels=LABELS).loss.backward()
        optimizer.step()
    return model.eval()


@torch.no_grad()
def logits(model):
    return model(input_ids=IDS, prefix_lengths=[6, 6]).logits


@pytest.mark.parametrize("targets", ["all-linear", None])
def test_every_projection_gets_an_adapter(model, targets):
    projections = sum(isinstance(module, nn.Linear) for module in model.model.modules())
    assert sum(hasattr(module, "lora_A") for module in lora(model, target_modules=targets).modules()) == projections


def test_every_adapter_trains_on_every_back_end(model, backend):
    model = lora(model)
    before = {name: p.clone() for name, p in model.named_parameters() if p.requires_grad}
    after = dict(step(model).named_parameters())
    assert before
    assert not [name for name, p in before.items() if torch.equal(p, after[name])]


@pytest.mark.parametrize("backend", ["torch", "cpu"], indirect=True)
@torch.no_grad()
def test_every_adapter_changes_prefill_and_decode(model, backend):
    model = lora(model)
    options = {
        "max_new_tokens": 2,
        "return_dict_in_generate": True,
        "output_logits": True,
        "suppress_tokens": range(1, 64),
    }
    plain = model.generate(input_ids=IDS, **options).logits
    for name, parameter in model.named_parameters():
        if "lora_B" in name:
            parameter.normal_()
            found = model.generate(input_ids=IDS, **options).logits
            assert not any(torch.allclose(a, b, atol=1e-5) for a, b in zip(found, plain, strict=True)), name
            parameter.zero_()


@pytest.mark.parametrize("kind", KINDS)
def test_adapters_save_reload_and_merge(kind, tmp_path):
    tiny(kind).save_pretrained(tmp_path / "base")
    model = step(lora(AutoModelForCausalLM.from_pretrained(tmp_path / "base")))
    expected = logits(model)
    model.save_pretrained(tmp_path / "adapter")
    assert all("lora_" in name for name in load_file(tmp_path / "adapter" / "adapter_model.safetensors"))
    assert not torch.allclose(expected, logits(tiny(kind)), atol=1e-3)
    close(logits(PeftModel.from_pretrained(tiny(kind), tmp_path / "adapter")), expected)
    close(logits(AutoModelForCausalLM.from_pretrained(tmp_path / "adapter")), expected)
    close(logits(model.merge_and_unload()), expected)


@pytest.mark.parametrize("gates", [None, ["gate_bias"]])
@pytest.mark.parametrize("scale_first", [True, False])
def test_a_decay_scale_travels_with_the_adapter(gates, scale_first, tmp_path):
    tiny("ssm").save_pretrained(tmp_path / "base")
    model = AutoModelForCausalLM.from_pretrained(tmp_path / "base")
    if scale_first:
        model.scale_decay(8.0, layers=0)
    model = lora(model, modules_to_save=gates)
    if not scale_first:
        model.scale_decay(8.0, layers=0)
    frozen = copy.deepcopy(model).merge_and_unload().model.layers[0].mixer.gate_bias.A_log
    expected = logits(step(model))
    model.save_pretrained(tmp_path / "adapter")

    merged = model.merge_and_unload()
    assert torch.equal(merged.model.layers[0].mixer.gate_bias.A_log, frozen) == (gates is None)
    merged.save_pretrained(tmp_path / "merged")
    routes = [PeftModel.from_pretrained(tiny("ssm"), tmp_path / "adapter")]
    routes.append(AutoModelForCausalLM.from_pretrained(tmp_path / "merged"))
    routes.append(AutoModelForCausalLM.from_pretrained(tmp_path / "adapter"))
    for loaded in routes:
        close(logits(loaded), expected)
    assert sum("gate_bias" in name for name in load_file(tmp_path / "adapter" / "adapter_model.safetensors")) == 4
    assert to_mamba2(merged).config.decay_scales == [[8.0] * 6, [1.0] * 6]


def test_an_adapter_cannot_lose_its_bases_left_padding_in_silence():
    model = lora(JRTForCausalLM.from_pretrained(FIXTURES / "jrt-tiny"))
    with pytest.raises(ValueError, match="left_pad_for"):
        step(model)
    model.generation_config.prefix_strategy = "none"
    assert step(model).merge_and_unload().generation_config.prefix_strategy == "none"


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.filterwarnings("ignore:Position ids")
@torch.no_grad()
def test_prompt_tuning_generates_what_it_scores(kind):
    model = get_peft_model(tiny(kind), PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)).eval()
    options = {"max_new_tokens": 3, "return_dict_in_generate": True, "output_logits": True}
    output = model.generate(input_ids=IDS[:, :6], **options)
    expected = model(input_ids=output.sequences, prefix_lengths=[9, 9]).logits[:, 8:-1]
    close(torch.stack(output.logits, dim=1), expected)


def first_gate(model):
    return copy.deepcopy(model).merge_and_unload().model.layers[0].mixer.gate_bias.A_log


def saved_adapters(folder):
    """A plain one, and two with scales of their own. Gives the logits of each, and of the bare base."""
    expected = {None: logits(tiny("ssm"))}
    for name, scale, gates in (("plain", None, None), ("fast", 9.0, None), ("gates", 0.05, ["gate_bias"])):
        base = tiny("ssm")
        if scale:
            base.scale_decay(scale)
        model = step(lora(base, init_lora_weights=False, modules_to_save=gates), 1)
        model.save_pretrained(folder / name)
        expected[name] = logits(model)
    return expected


def with_adapters(folder, names):
    model = PeftModel.from_pretrained(tiny("ssm"), folder / names[0], names[0])
    for name in names[1:]:
        model.load_adapter(folder / name, name)
    return model


@pytest.mark.parametrize("names", [("plain", "fast", "gates"), ("gates", "plain", "fast"), ("fast", "gates", "plain")])
@pytest.mark.parametrize("backend", ["torch"], indirect=True)  # where adapters change no rounding
def test_each_adapter_keeps_its_scale_to_itself(names, tmp_path, backend):
    expected, model = saved_adapters(tmp_path), with_adapters(tmp_path, names)
    close(logits(model), expected[names[0]])
    for name in (*names, *names[::-1]):
        model.set_adapter(name)
        with model.disable_adapter():
            assert torch.equal(logits(model), expected[None])
            assert model.config.decay_scales is None
            assert fingerprint(model.get_decoder()) == fingerprint(tiny("ssm").model)
        close(logits(model), expected[name])

    model.save_pretrained(tmp_path / "again")
    for name in names:
        close(logits(PeftModel.from_pretrained(tiny("ssm"), tmp_path / "again" / name)), expected[name])
        model.set_adapter(name)
        close(logits(copy.deepcopy(model).merge_and_unload()), expected[name])
    model.delete_adapter(names[0])
    close(logits(model), expected[model.active_adapter])


@pytest.mark.parametrize("backend", ["torch"], indirect=True)  # where adapters change no rounding
def test_transformers_own_adapter_methods_switch_too(tmp_path, backend):
    expected, model = saved_adapters(tmp_path), tiny("ssm")
    for name in ("fast", "plain"):
        model.load_adapter(str(tmp_path / name), name)
    for name in ("fast", "plain", "fast"):
        model.set_adapter(name)
        close(logits(model), expected[name])
    model.disable_adapters()
    assert torch.equal(logits(model), expected[None])


def test_scaling_changes_the_base_and_the_active_adapter_alone(tmp_path):
    expected, model = saved_adapters(tmp_path), with_adapters(tmp_path, ("fast", "plain", "gates"))
    model.scale_decay(2.0)
    base = tiny("ssm")
    base.scale_decay(2.0)
    with model.disable_adapter():
        close(logits(model), logits(base))
    for name in ("plain", "gates"):
        model.set_adapter(name)
        close(logits(model), expected[name])


def test_a_plain_adapter_loads_on_a_scaled_base_and_is_saved_with_that_scale(tmp_path):
    expected, base = saved_adapters(tmp_path), tiny("ssm")
    base.scale_decay(9.0)
    model = PeftModel.from_pretrained(base, tmp_path / "plain", is_trainable=True)
    model.add_adapter("second", LoraConfig(task_type="CAUSAL_LM", r=2))
    model.save_pretrained(tmp_path / "again")
    assert not torch.allclose(logits(model), expected["plain"], atol=1e-3)
    for folder in ("again", "again/second"):
        assert torch.equal(first_gate(PeftModel.from_pretrained(tiny("ssm"), tmp_path / folder)), first_gate(model))


def test_a_backward_pass_after_a_reference_pass_has_the_adapters_scale(tmp_path):
    saved_adapters(tmp_path)
    model = PeftModel.from_pretrained(tiny("ssm"), tmp_path / "fast", is_trainable=True).train()
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    expected = torch.autograd.grad(model(input_ids=IDS, labels=LABELS).loss, trained)
    model.gradient_checkpointing_enable({"use_reentrant": False})
    loss = model(input_ids=IDS, labels=LABELS).loss
    with model.disable_adapter():
        logits(model)
    for found, right in zip(torch.autograd.grad(loss, trained), expected, strict=True):
        close(found, right)
