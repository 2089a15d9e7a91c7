"""Loading checkpoints in every layout, and what happens when the files are wrong."""

import json
import shutil

import pytest
import torch
from conversion_helpers import fields_of, logits
from helpers import FIXTURES, load_fixture, tiny
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from read_twice import GatedSSMForCausalLM, JRTForCausalLM, JRTModel
from read_twice.conversion import mamba2, official_jrt


@pytest.mark.parametrize("filename", ["model.safetensors", "pytorch_model.bin"])
@pytest.mark.parametrize("shards", [1, 3])
@pytest.mark.parametrize("name", ["jrt-tiny", "mamba2-tiny"])
def test_every_file_layout(name, filename, shards, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(fields_of(name), indent=1), "utf-8-sig", newline="\r\n")
    tensors = torch.load(FIXTURES / name / "pytorch_model.bin", weights_only=True)
    tensors = {f"model.{key}": value.clone() for key, value in tensors.items()} | {"val_metrics.ppl": torch.ones(1)}
    places = {key: f"{index % shards}-{filename}" if shards > 1 else filename for index, key in enumerate(tensors)}
    for place in set(places.values()):
        part = {key: tensors[key] for key in places if places[key] == place}
        (torch.save if filename.endswith("bin") else save_file)(part, tmp_path / place)
    if shards > 1:
        (tmp_path / f"{filename}.index.json").write_text(json.dumps({"weight_map": places}))
    expected = load_fixture(name)
    assert torch.equal(logits(type(expected).from_pretrained(tmp_path, dtype=torch.float32)), logits(expected))
    if shards > 1:
        (tmp_path / f"1-{filename}").unlink()
        with pytest.raises(FileNotFoundError, match=f"1-{filename}"):
            type(expected).from_pretrained(tmp_path)


def test_loading_options_apply_to_foreign_checkpoints(tmp_path):
    model = JRTForCausalLM.from_pretrained(FIXTURES, subfolder="jrt-tiny", encoder_length=5, dtype=torch.bfloat16)
    assert (model.config.encoder_length, model.dtype, model.name_or_path) == (5, torch.bfloat16, str(FIXTURES))
    backbone = JRTModel.from_pretrained(FIXTURES / "jrt-tiny")
    assert torch.equal(
        backbone.layers[1].mixer.q_proj.weight, load_fixture("jrt-tiny").model.layers[1].mixer.q_proj.weight
    )
    ssm = GatedSSMForCausalLM.from_pretrained(FIXTURES / "mamba2-tiny", dtype=torch.bfloat16)
    assert ssm.model.layers[0].mixer.gate_bias.A_log.dtype == torch.float32
    assert ssm.dtype == torch.bfloat16


def published_jrt(width, depth, prefix, decay=False):
    fields = fields_of("jrt-tiny" if prefix else "based-tiny")
    linear = [1, 6, 11, 16, 21] + ([27, 33] if depth == 36 else [])
    fields["alt_mixer"] |= {"num_heads": 16, "feature_dim": 16, "enc_length": 1024, "use_decay_proj": decay}
    fields["alt_mixer"].pop("feature_map", None)
    fields["alt_mixer_2"]["window_size"] = 256
    return fields | {
        "n_embd": width, "n_inner": 2 * width, "n_layer": depth, "n_head": 16, "vocab_size": 50257,
        "alt_mixer_layers": linear, "alt_mixer_2_layers": [index + 1 for index in linear], "fixed_decay": decay,
    }  # fmt: skip


def published_mamba(width, depth):
    return fields_of("mamba2-tiny") | {"d_model": width, "n_layer": depth, "vocab_size": 50277}


@pytest.mark.parametrize(
    ("fields", "parameters"),
    [
        (published_jrt(1024, 26, True), 356_578_304),
        (published_jrt(1792, 36, True), 1_375_143_168),
        (published_jrt(1024, 27, False, decay=True), 362_702_848),
        (published_jrt(1792, 36, False), 1_349_453_056),
        (published_mamba(768, 24), 128_989_632),
        (published_mamba(1024, 48), 368_346_624),
        (published_mamba(1536, 48), 780_161_280),
        (published_mamba(2048, 48), 1_343_757_312),
        (published_mamba(2560, 64), 2_702_599_680),
    ],
)
def test_published_shapes(fields, parameters):
    is_mamba = "d_model" in fields
    translation = (mamba2 if is_mamba else official_jrt).translate(fields)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(translation.config)
    assert model.num_parameters() == parameters
    assert {name for parts in translation.names.values() for name in parts} == set(model.state_dict())
    assert translation.config.tokenizer_id == ("EleutherAI/gpt-neox-20b" if is_mamba else "openai-community/gpt2")
    if "enc_length" in fields:
        config = translation.config
        assert (config.sliding_window, config.mask_token_id, config.prefix_pad_token_id) == (129, 50263, 220)


@pytest.mark.parametrize("kept", [0, 0.5])
@pytest.mark.parametrize("filename", ["config.json", "pytorch_model.bin", "model.safetensors"])
def test_a_truncated_file_is_named(filename, kept, tmp_path):
    if filename == "model.safetensors":
        tiny("jrt").save_pretrained(tmp_path)
    else:
        shutil.copytree(FIXTURES / "jrt-tiny", tmp_path, dirs_exist_ok=True)
    content = (tmp_path / filename).read_bytes()
    (tmp_path / filename).write_bytes(content[: int(len(content) * kept)])
    with pytest.raises((OSError, ValueError), match=filename):
        JRTForCausalLM.from_pretrained(tmp_path)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda t: t.pop("model.norm.weight"), "missing: model.norm.weight"),
        (lambda t: t.update(stray=torch.ones(1)), "unexpected: stray"),
        (lambda t: t.update({"model.norm.weight": torch.ones(3)}), "misshapen: model.norm.weight"),
    ],
)
def test_our_own_format_loads_strictly_too(model, change, message, tmp_path):
    model.save_pretrained(tmp_path / "a")
    shutil.copytree(tmp_path / "a", tmp_path / "b")
    tensors = load_file(tmp_path / "a" / "model.safetensors")
    change(tensors)
    save_file(tensors, tmp_path / "b" / "model.safetensors", {"format": "pt"})
    assert torch.equal(logits(AutoModelForCausalLM.from_pretrained(tmp_path / "a")), logits(model))
    with pytest.raises(ValueError, match=message):
        AutoModelForCausalLM.from_pretrained(tmp_path / "b")


def test_the_wrong_class_names_the_right_one():
    with pytest.raises(ValueError, match="GatedSSMForCausalLM"):
        JRTForCausalLM.from_pretrained(FIXTURES / "mamba2-tiny")
