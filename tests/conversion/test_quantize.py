"""Quantised models: made by `convert`, loaded by `from_pretrained`, and used like any other."""

import copy
import json

import pytest
import torch
from helpers import KINDS, byte_tokenizer, cache_of, close, text_model, tiny, tokens
from peft import LoraConfig, PeftModel, get_peft_model
from training_helpers import PAIRS, QUIET, saved_text_model, write_jsonl
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification

from read_twice import to_mamba2
from read_twice.cli.main import main
from read_twice.conversion.quantize import quantize

pytestmark = pytest.mark.compat

IDS, every_kind = tokens(2, 12), pytest.mark.parametrize("kind", KINDS)
ROUNDED = 0.05  # of the largest logit, in these small models with large weights


@torch.no_grad()
def logits(model):
    return model(input_ids=IDS, prefix_lengths=[4, 4]).logits


def gentle(kind, **options):
    return tiny(kind, initializer_range=0.1, **options)


@every_kind
@pytest.mark.parametrize(("width", "tied"), [("int8", True), ("int4", False)])
def test_convert_writes_what_from_pretrained_loads(kind, width, tied, tmp_path):
    model = gentle(kind, tie_word_embeddings=tied)
    model.save_pretrained(tmp_path / "whole")
    assert main(["convert", str(tmp_path / "whole"), str(tmp_path / "small"), "--quantize", width]) == 0
    config = json.loads((tmp_path / "small" / "config.json").read_text())
    assert config["quantization_config"]["bits"] == int(width[3])
    assert config["format_version"] == 2
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path / "small")
    assert (loaded.lm_head.weight is loaded.model.embed_tokens.weight) == tied
    assert loaded.lm_head.weight.dtype == torch.uint8
    assert torch.equal(logits(loaded), logits(quantize(model, width)))
    close(logits(loaded), logits(model), ROUNDED if width == "int8" else 0.5)
    loaded.save_pretrained(tmp_path / "again")
    assert torch.equal(logits(AutoModelForCausalLM.from_pretrained(tmp_path / "again")), logits(loaded))
    close(logits(copy.deepcopy(loaded).dequantize()), logits(loaded), ROUNDED)


@every_kind
@pytest.mark.parametrize("backend", ["torch", "cpu"], indirect=True)
@torch.no_grad()
def test_pieces_steps_padding_and_packing_change_nothing(kind, backend):
    model = quantize(gentle(kind), "int4")
    # A difference in the last bit can round an activation the other way.
    expected, tolerance = logits(model), 1e-4 if backend == "torch" else 1e-2
    cache = cache_of(model(IDS[:, :4], prefix_lengths=[4, 4]))
    pieces = [model(piece, cache=cache).logits for piece in IDS[:, 4:].split([3, 1, 1, 2, 1], dim=1)]
    close(torch.cat(pieces, dim=1), expected[:, 4:], tolerance)
    padded = torch.nn.functional.pad(IDS, (3, 0))
    close(model(padded, padded != 0, prefix_lengths=[4, 4]).logits[:, 3:], expected, tolerance)
    positions = torch.arange(12).repeat(1, 2)
    packed = model(IDS.view(1, -1), position_ids=positions, prefix_mask=positions < 4).logits
    close(packed.view_as(expected), expected, tolerance)
    with pytest.raises(ValueError, match="another model"):
        quantize(gentle(kind), "int8")(IDS, cache=cache)


def test_lora_trains_on_top_and_merges_into_floats(tmp_path):
    whole, small, adapter, merged = saved_text_model("jrt", tmp_path / "w"), *(str(tmp_path / name) for name in "sam")
    assert main(["convert", whole, small, "--quantize", "int8"]) == 0
    flags = ["--data", write_jsonl(tmp_path / "d.jsonl", PAIRS), "--max_steps", "12", "--learning_rate", "3e-2"]
    assert main(["sft", small, *flags, "--output_dir", str(tmp_path / "all")]) == 1
    assert main(["sft", small, *flags, "--lora", "4", "--output_dir", adapter, "--logging_steps", "1"]) == 0
    losses = [row["loss"] for row in json.loads((tmp_path / "a/trainer_state.json").read_text())["log_history"][:-1]]
    assert losses[-1] < 0.9 * losses[0]
    assert main(["convert", adapter, merged]) == 0
    tuned = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(small), adapter)
    close(logits(AutoModelForCausalLM.from_pretrained(merged)), logits(tuned), ROUNDED)


def test_trl_scores_with_a_quantised_head(tmp_path):
    trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")
    losses = []
    for model in (text_model("ssm"), quantize(text_model("ssm"), "int8")):
        arguments = trl.SFTConfig(str(tmp_path), **QUIET, max_steps=1, bf16=False)
        model, data = get_peft_model(model, LoraConfig(task_type="CAUSAL_LM")), datasets.Dataset.from_list(PAIRS)
        losses.append(trl.SFTTrainer(model, arguments, None, data, None, byte_tokenizer()).train().training_loss)
    assert losses[1] == pytest.approx(losses[0], rel=0.02)


def test_a_classifier_gets_a_float_head_and_the_model_compiles(tmp_path):
    model = quantize(gentle("ssm"), "int4")
    model.save_pretrained(tmp_path)
    assert AutoModelForSequenceClassification.from_pretrained(tmp_path, num_labels=3)(IDS).logits.shape == (2, 3)
    close(logits(torch.compile(model, backend="eager", fullgraph=True)), logits(model), ROUNDED)


def test_what_cannot_be_done_is_named():
    model, broken = quantize(tiny("ssm", vocab_size=70), "int8"), tiny("ssm")
    broken.lm_head.weight.data[3, 3] = torch.nan
    for message, attempt in {
        "quantised already": lambda: quantize(model, "int4"),
        "cannot be exported": lambda: to_mamba2(model),
        "cannot be resized": lambda: model.resize_token_embeddings(80),
        "lm_head holds a NaN": lambda: quantize(broken, "int8"),
    }.items():
        with pytest.raises(ValueError, match=message):
            attempt()
    for token in (70, -1):
        with pytest.raises(IndexError):
            model(torch.tensor([[token]]))
