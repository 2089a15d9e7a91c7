"""Gate control on transformers' own classes."""

import copy
import math
import pickle
from unittest import mock

import pytest
import torch
from helpers import ROOT, byte_tokenizer, close, tiny, tiny_teacher, tokens
from hybrid_models import FAMILIES, text_hybrid, tiny_hybrid
from peft import LoraConfig, PeftModel, get_peft_model
from training_helpers import PAIRS, SHORT, trainer_for, write_jsonl
from transformers import AutoModelForCausalLM, Trainer, default_data_collator

from read_twice import (
    DecayScheduleCallback,
    MemoryLengthCallback,
    convert,
    memory_lengths,
    scale_decay,
    use_fast_kernels,
)
from read_twice.cli.main import main
from read_twice.conversion.loading import load_model, with_adapters
from read_twice.conversion.source import Source
from read_twice.modeling_gated_ssm import memory
from read_twice.modeling_gated_ssm.scaling import find_gates

IDS = tokens(2, 9)


@torch.no_grad()
def logits(model):
    return model(input_ids=IDS, use_cache=False).logits


def logs(model):
    return torch.stack([value.detach().float() for name, value in model.named_parameters() if name.endswith("A_log")])


def ours(family):
    return use_fast_kernels(tiny_hybrid(family))


def with_lora(model):
    config = LoraConfig(task_type="CAUSAL_LM", r=2, target_modules=["in_proj", "q_proj"], init_lora_weights=False)
    return get_peft_model(model, config).eval()


@pytest.mark.parametrize("family", FAMILIES)
def test_scales_compound_on_the_chosen_gates_and_survive_saving(family, tmp_path):
    model = tiny_hybrid(family)
    before, last = logs(model), find_gates(model).layers[-1]
    scale_decay(model, 0.5)
    scale_decay(model, 8.0, layers=last, heads=[0, -1])
    expected = torch.tensor([[0.5] * 4, [4.0, 0.5, 0.5, 4.0]])
    model.save_pretrained(tmp_path)
    loaded, report = AutoModelForCausalLM.from_pretrained(tmp_path, output_loading_info=True)
    assert not any(report.values())
    assert type(loaded) is type(tiny_hybrid(family))
    for each in (model, loaded):
        close(logs(each), before + expected.log())
        assert each.config.decay_scales == expected.tolist()


@pytest.mark.parametrize("family", FAMILIES)
def test_memory_lengths_are_the_decay_that_the_model_applies(family, monkeypatch):
    """The oracle is the argument of each layer's softplus, as transformers computes it."""
    model, steps, softplus = tiny_hybrid(family), [], torch.nn.functional.softplus
    with monkeypatch.context() as patch:
        patch.setattr(torch.nn.functional, "softplus", lambda dt: steps.append(softplus(dt)) or steps[-1])
        logits(model)
    expected = 1 / (torch.stack(steps).mean((1, 2)) * logs(model).exp())
    monkeypatch.setattr(memory, "CHUNK", 5)
    close(memory_lengths(model, IDS), expected)

    meter, mask = memory.DecayMeter(model), torch.tensor([[1] * 9 + [0] * 3] * 2)
    model(torch.nn.functional.pad(IDS, (0, 3)), attention_mask=mask, use_cache=False)
    close(meter.read(), expected)


@pytest.mark.parametrize(("family", "scale_first"), [("falcon_h1", True), ("qwen3_5_text", False)])
def test_an_adapter_is_neither_trained_nor_saved_without_its_scale(family, scale_first, tmp_path):
    model = tiny_hybrid(family)
    if scale_first:
        scale_decay(model, 9.0)
    model = with_lora(model)
    if not scale_first:
        scale_decay(model, 9.0)
    expected = logits(model)
    for each in (model, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        with pytest.raises(ValueError, match="convert --decay-scale"):
            each.save_pretrained(tmp_path / "adapter")
    with pytest.raises(ValueError, match="convert --decay-scale"):
        model.train()(input_ids=IDS, labels=IDS)

    model.eval().merge_and_unload().save_pretrained(tmp_path / "merged")
    base = load_model(str(tmp_path / "merged"))
    close(logits(base), expected)
    with_lora(base).save_pretrained(tmp_path / "adapter")


def test_a_released_adapter_still_brings_its_scale():
    folder = str(ROOT / "tests" / "released" / "hybrid-adapter-v1")
    models = [with_adapters(base, [Source(folder)]) for base in (tiny_hybrid("bamba"), ours("bamba"))]
    for model in (*models, PeftModel.from_pretrained(ours("bamba"), folder)):
        close(logs(model), logs(tiny_hybrid("bamba")) + torch.tensor([[1.0], [0.25]]).log())


def test_an_adapter_around_a_scaled_backbone_is_not_saved_without_the_scale(tmp_path):
    model = tiny_hybrid("bamba")
    scale_decay(model.model, 9.0)
    with pytest.raises(ValueError, match="cannot carry"):
        with_lora(model).save_pretrained(tmp_path)


def test_a_schedule_resumes_where_it_was(tmp_path):
    def trained(folder, checkpoint=None):
        torch.manual_seed(0)
        model, callbacks = tiny_hybrid("bamba"), [DecayScheduleCallback(0.1, 4.0, layers=2), meter]
        records = [{"input_ids": row, "labels": row} for row in IDS]
        saving = {"save_strategy": "steps", "save_steps": 1}
        trainer_for(model, folder, default_data_collator, callbacks, records, **saving).train(checkpoint)
        return model

    meter = MemoryLengthCallback()
    whole, resumed = trained(tmp_path / "a"), trained(tmp_path / "b", str(tmp_path / "a" / "checkpoint-1"))
    close(logs(resumed), logs(whole))
    assert resumed.config.decay_scales == [[1.0] * 4, [4.0] * 4]
    assert meter.history[2].shape == (2, 4)


def test_small_steps_add_up_in_bfloat16():
    model = tiny_hybrid("mamba2").bfloat16()
    before = logs(model)
    for _ in range(100):
        scale_decay(model, 1.002)
    torch.testing.assert_close(logs(model), before + 100 * math.log(1.002), atol=2**-7, rtol=0)


def test_the_function_is_the_method_of_our_own_models():
    by_function, by_method = tiny("ssm"), tiny("ssm")
    scale_decay(by_function, 0.2, layers=-1, heads=1)
    by_method.scale_decay(0.2, layers=-1, heads=1)
    assert torch.equal(logs(by_function), logs(by_method))
    assert not torch.equal(logs(by_method), logs(tiny("ssm")))


def test_what_has_no_gates_is_refused():
    model = tiny_hybrid("granitemoehybrid")
    with pytest.raises(ValueError, match=r"names \[1\], but only these have gates: \[0, 2\]"):
        scale_decay(model, 0.5, layers=[0, 1])
    assert torch.equal(logs(model), logs(tiny_hybrid("granitemoehybrid")))
    for other in (tiny_teacher("llama"), tiny_teacher("mamba"), tiny("jrt")):
        with pytest.raises(ValueError, match=r"no forget gates.*Falcon-H1"):
            scale_decay(other, 0.5)


def test_sft_trains_a_hybrids_gates_beside_an_adapter(tmp_path):
    base, out = text_hybrid("granitemoehybrid"), str(tmp_path / "out")
    base.save_pretrained(tmp_path / "base")
    byte_tokenizer(chat=True).save_pretrained(tmp_path / "base")
    flags = [
        "--data",
        write_jsonl(tmp_path / "d.jsonl", PAIRS),
        "--lora",
        "2",
        "--train-gates",
        "--learning_rate",
        "0.05",
    ]
    with mock.patch("transformers.Trainer.save_model", autospec=True, side_effect=Trainer.save_model) as save:
        assert main(["sft", str(tmp_path / "base"), *flags, *SHORT, "--output_dir", out]) == 0
        trained = save.call_args.args[0].model.eval()
    loaded = load_model(out)
    close(logits(loaded), logits(trained))
    assert (logs(loaded) - logs(base)).abs().min() > 1e-3


def test_convert_scales_a_hybrids_decay(tmp_path):
    base = text_hybrid("granitemoehybrid")
    base.save_pretrained(tmp_path / "base")
    byte_tokenizer().save_pretrained(tmp_path / "base")
    convert(tmp_path / "base", tmp_path / "scaled", decay_scale=0.5)
    close(logs(load_model(str(tmp_path / "scaled"))), logs(base) + math.log(0.5))
