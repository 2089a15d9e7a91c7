"""Adapters in the commands."""

import json
import shutil

import pytest
import torch
from helpers import byte_tokenizer, close, text_model, tiny_teacher, tokens
from peft import LoraConfig, PeftModel, PromptTuningConfig, get_peft_model
from training_helpers import PAIRS, TEXTS, write_jsonl
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig

from read_twice.cli.main import main
from read_twice.conversion.loading import load_model, load_tokenizer
from read_twice.conversion.teacher import load_teacher

IDS = tokens(1, 9)


def saved_adapter(kind, tmp_path, config=None, dtype=torch.float32, **overrides):
    """The adapted model. It is saved in `adapter`, and its base, with a tokenizer, in `base`."""
    base = tiny_teacher(kind, vocab_size=259, **overrides) if kind == "llama" else text_model(kind, **overrides)
    if kind == "jrt":
        base.generation_config.prefix_strategy = "left_pad"
    base.generation_config.update(do_sample=True, temperature=0.5, repetition_penalty=1.1)
    base.to(dtype).save_pretrained(tmp_path / "base")
    byte_tokenizer().save_pretrained(tmp_path / "base")
    base = AutoModelForCausalLM.from_pretrained(tmp_path / "base", dtype=torch.float32)
    if kind == "ssm":
        base.scale_decay(0.1)
    model = get_peft_model(base, config or LoraConfig(task_type="CAUSAL_LM", r=2, init_lora_weights=False))
    if kind == "jrt":
        base.generation_config.prefix_strategy = "none"
    model.save_pretrained(tmp_path / "adapter")
    return model.eval()


def logits(model):
    prefix = {"prefix_lengths": [4]} if model.config.model_type == "jrt" else {}
    with torch.no_grad():
        return model(IDS, **prefix).logits[..., :259]


@pytest.mark.parametrize(
    ("kind", "flags", "model_type"),
    [("jrt", [], "jrt"), ("ssm", [], "gated_ssm"), ("ssm", ["--to", "mamba2"], "mamba2"), ("llama", [], "llama")],
)
def test_convert_merges_an_adapter_with_all_that_belongs_to_it(kind, flags, model_type, tmp_path):
    adapted = saved_adapter(kind, tmp_path, dtype=torch.bfloat16, **{"n_groups": 1} if kind == "ssm" else {})
    byte_tokenizer(chat=True).save_pretrained(tmp_path / "adapter")
    GenerationConfig(eos_token_id=[257, 10], do_sample=False).save_pretrained(tmp_path / "adapter")
    assert main(["convert", str(tmp_path / "adapter"), str(tmp_path / "merged"), *flags]) == 0
    shutil.rmtree(tmp_path / "base")
    merged = AutoModelForCausalLM.from_pretrained(tmp_path / "merged")
    close(logits(merged), logits(adapted))
    assert merged.config.model_type == model_type
    assert merged.generation_config.eos_token_id == [257, 10]
    assert (merged.generation_config.do_sample, merged.generation_config.repetition_penalty) == (False, 1.1)
    assert AutoTokenizer.from_pretrained(tmp_path / "merged").chat_template


@pytest.mark.filterwarnings("ignore:.*(tie_word_embeddings|save_embedding_layers)")
def test_an_adapter_is_a_teacher_and_may_adapt_a_tied_head(tmp_path, monkeypatch):
    config = LoraConfig(r=2, init_lora_weights=False, target_modules=["q_proj", "lm_head"])
    adapted, name = saved_adapter("llama", tmp_path, config, tie_word_embeddings=True), str(tmp_path / "adapter")
    close(logits(load_teacher(name)), logits(adapted))
    assert main(["convert", name, str(tmp_path / "slots"), "--slots", "64"]) == 0
    close(logits(AutoModelForCausalLM.from_pretrained(tmp_path / "slots")), logits(adapted))


@pytest.mark.parametrize("command", [["sft", "--lora", "2"], ["sft"], ["pretrain", "--block-size", "8"]])
def test_training_starts_from_the_adapter(command, tmp_path, capsys):
    adapted, out = saved_adapter("ssm", tmp_path), tmp_path / "out"
    data = write_jsonl(tmp_path / "data.jsonl", PAIRS if command[0] == "sft" else TEXTS)
    arguments = [*command, str(tmp_path / "adapter"), "--data", data, "--output_dir", str(out), "--use_cpu"]
    arguments += ["--max_steps", "1", "--learning_rate", "1e-6", "--warmup_steps", "0", "--save_strategy", "no"]
    if "--lora" in command:
        assert main([*arguments, "--lora", "3"]) == 1
        assert "pass --lora 2" in capsys.readouterr().err
    assert main(arguments) == 0
    if "--lora" in command:
        trained = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(tmp_path / "base"), out)
    else:
        trained = AutoModelForCausalLM.from_pretrained(out)
    close(logits(trained), logits(adapted), 1e-2)
    assert not torch.equal(logits(trained), logits(adapted))


def test_the_harness_takes_an_adapter(tmp_path):
    pytest.importorskip("lm_eval")
    from read_twice.studies.harness import ReadTwiceLM

    adapted = saved_adapter("ssm", tmp_path)
    close(logits(ReadTwiceLM(str(tmp_path / "adapter"), device="cpu").model), logits(adapted))


def test_a_base_is_found_beside_its_adapter_and_a_wrong_one_is_named(tmp_path):
    adapted, name = saved_adapter("ssm", tmp_path), str(tmp_path / "adapter")
    path = tmp_path / "adapter" / "adapter_config.json"
    fields = json.loads(path.read_text())
    path.write_text(json.dumps(fields | {"base_model_name_or_path": "./base"}))
    shutil.copy(tmp_path / "base" / "config.json", name)
    model = load_model(name)
    close(logits(model), logits(adapted))
    assert len(load_tokenizer(name, model.config)) == 259

    for change, message in [
        ({"base_model_name_or_path": None}, "names no base"),
        ({"base_model_name_or_path": "./gone"}, "needs its base, ./gone"),
        ({"base_model_name_or_path": name}, "its own base"),
        ({"r": 3}, "does not fit"),
        ({"target_modules": ["in_proj", "out_proj", "lm_head"]}, "does not fit"),
        ({"task_type": "SEQ_CLS"}, "for SEQ_CLS"),
    ]:
        path.write_text(json.dumps(fields | change))
        with pytest.raises((ValueError, OSError), match=message):
            load_model(name)


def test_prompt_tuning_cannot_be_merged(tmp_path, capsys):
    saved_adapter("llama", tmp_path, PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2))
    assert main(["convert", str(tmp_path / "adapter"), str(tmp_path / "merged")]) == 1
    assert "cannot be merged (PROMPT_TUNING" in capsys.readouterr().err
    assert not (tmp_path / "merged").exists()
