"""Quantised models: made by `convert`, loaded by `from_pretrained`, and used like any other."""

import copy
import json
from unittest import mock

import pytest
import torch
from helpers import KINDS, byte_tokenizer, close, text_model, tiny, tokens
from peft import LoraConfig, PeftModel, get_peft_model
from training_helpers import PAIRS, QUIET, saved_text_model, write_jsonl
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification

from read_twice import to_mamba2
from read_twice.cli.main import main
from read_twice.cli.options import fastest_device
from read_twice.conversion.quantize import quantize
from read_twice.kernels.extension import builds
from read_twice.kernels.quantized import op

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
    flags = ["--quantize", width, *["--calibration", "none"] * (width == "int4")]
    assert main(["convert", str(tmp_path / "whole"), str(tmp_path / "small"), *flags]) == 0
    config = json.loads((tmp_path / "small" / "config.json").read_text())
    assert config["quantization_config"]["bits"] == int(width[3])
    assert config["format_version"] == 4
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
    cache = model(IDS[:, :4], prefix_lengths=[4, 4]).cache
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


@pytest.mark.parametrize("kind", ["jrt", "ssm"])
def test_calibration_brings_four_bits_closer_on_other_text(kind):
    model, ids = gentle(kind, hidden_size=48), tokens(8, 40, seed=7)
    nearest, calibrated = (quantize(model, "int4", samples) for samples in ((), list(tokens(16, 40))))
    with torch.no_grad():
        exact, *rounded = (each(ids, prefix_lengths=[20] * 8).logits for each in (model, nearest, calibrated))
    assert (rounded[1] - exact).norm() < 0.9 * (rounded[0] - exact).norm()


def test_int4_is_calibrated_on_the_models_text_or_on_a_file(tmp_path, capsys):
    whole = saved_text_model("ssm", tmp_path / "whole")
    (tmp_path / "a.txt").write_text("Some words to round on. " * 30)

    def weights(name, *flags):
        assert main(["convert", whole, str(tmp_path / name), "--quantize", "int4", *flags]) == 0
        return (tmp_path / name / "model.safetensors").read_bytes()

    own = weights("own")
    assert weights("again") == own
    assert (
        len({own, weights("none", "--calibration", "none"), weights("file", "--calibration", str(tmp_path / "a.txt"))})
        == 3
    )
    assert main(["convert", whole, str(tmp_path / "x"), "--quantize", "int8", "--calibration", "none"]) == 1
    assert main(["convert", whole, str(tmp_path / "x"), "--window-dtype", "bfloat16"]) == 1
    assert "`window_dtype` is for a model with attention" in capsys.readouterr().err


def test_away_from_the_native_kernels_each_matrix_is_unpacked_once(monkeypatch):
    model, unpack = quantize(gentle("ssm"), "int8"), mock.Mock(wraps=op.unpack_weight)
    monkeypatch.setenv("READ_TWICE_BACKEND", "torch")
    monkeypatch.setattr(op, "unpack_weight", unpack)
    model.generate(IDS, max_new_tokens=4)
    assert unpack.call_count == 5
    assert copy.deepcopy(model).lm_head.float_copy.kept is None
    model.load_state_dict((other := quantize(gentle("ssm", seed=1), "int8")).state_dict())
    assert torch.equal(logits(model), logits(other))
    assert model.to("cpu").lm_head.float_copy.kept is None


def test_commands_keep_integer_weights_off_apples_gpu(tmp_path, monkeypatch):
    tiny("ssm").save_pretrained(tmp_path / "floats")
    quantize(tiny("ssm"), "int8").save_pretrained(tmp_path / "integers")
    for accelerator, for_integers in (("mps", "cpu" if builds() else "mps"), ("cuda", "cuda")):
        monkeypatch.setattr(torch.accelerator, "current_accelerator", mock.Mock(return_value=torch.device(accelerator)))
        assert [fastest_device(str(tmp_path / name)).type for name in ("floats", "integers")] == [
            accelerator,
            for_integers,
        ]


@pytest.mark.parametrize("safe_merge", [False, True])
def test_an_adapter_merges_only_into_floats(safe_merge):
    adapted = get_peft_model(quantize(gentle("ssm"), "int8"), LoraConfig(init_lora_weights=False))
    expected = logits(adapted)
    with pytest.raises(RuntimeError):
        copy.deepcopy(adapted).merge_and_unload(safe_merge=safe_merge)
    adapted.dequantize()
    close(logits(adapted.merge_and_unload(safe_merge=safe_merge)), expected, ROUNDED)
