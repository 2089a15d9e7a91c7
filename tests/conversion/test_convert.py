"""`read-twice convert`: what it writes, and what it refuses."""

import pytest
import torch
from conversion_helpers import edited, fields_of, logits
from helpers import FIXTURES, hub_tokenizer, load_fixture
from transformers import AutoModel, AutoModelForCausalLM, AutoTokenizer

from read_twice.cli.main import main

NAMES = ["jrt-tiny", "based-tiny", "based-decay-tiny", "mamba2-tiny"]


@pytest.mark.parametrize("name", NAMES)
def test_convert_writes_what_the_auto_classes_load(name, tmp_path):
    assert main(["convert", str(FIXTURES / name), str(tmp_path / "out")]) == 0
    model = AutoModelForCausalLM.from_pretrained(tmp_path / "out", dtype=torch.float32)
    assert torch.equal(logits(model), logits(load_fixture(name)))
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert getattr(model.generation_config, "prefix_strategy", None) == ("left_pad" if name == "jrt-tiny" else None)
    assert model.config.unpadded_vocab_size == fields_of(name)["vocab_size"]
    assert type(AutoModel.from_pretrained(tmp_path / "out")) is type(model.model)


KEY = "transformer.layers.1.mixer.proj_q.weight"


@pytest.mark.parametrize(
    ("name", "fields", "change", "message"),
    [
        ("jrt-tiny", {}, lambda t: t.pop(KEY), f"missing: {KEY}"),
        ("jrt-tiny", {}, lambda t: t.update(stray=torch.ones(1)), "unexpected: stray"),
        ("jrt-tiny", {}, lambda t: t.update({KEY: t[KEY][1:]}), f"misshapen: {KEY} (7, 24) instead of (8, 24)"),
        ("jrt-tiny", {}, lambda t: t.update({KEY: t[KEY].long()}), f"not floating point: {KEY}"),
        ("jrt-tiny", {}, lambda t: t.update({"lm_head.weight": t["lm_head.weight"] + 1}), "lm_head.weight"),
        ("jrt-tiny", {}, lambda t: t.update(hook=print), "not safe to load"),
        ("jrt-tiny", {"n_layer": 2}, None, "alt_mixer_2_layers"),
        ("jrt-tiny", {"n_head": 5}, None, "n_head"),
        ("jrt-tiny", {"n_embd": "24"}, None, "n_embd"),
        ("jrt-tiny", {"activation_function": "gelu"}, None, "activation_function"),
        ("jrt-tiny", {"n_positions": 64}, None, "max_position_embeddings"),
        ("jrt-tiny", {"parallel_block": True}, None, "parallel_block"),
        ("jrt-tiny", {"mixer": {"_target_": "os.system"}}, None, "os.system"),
        ("based-decay-tiny", {"decay_const": -5}, None, "decay_const"),
        ("mamba2-tiny", {"ssm_cfg": {}}, None, "Mamba-1"),
        ("mamba2-tiny", {"attn_layer_idx": [1]}, None, "attn_layer_idx"),
        ("mamba2-tiny", {"n_layer": 3}, None, "missing: backbone.layers.2"),
        ("mamba2-tiny", {"model_type": "gpt2"}, None, "architecture gpt2"),
        ("mamba2-tiny", {"model_type": "llama", "hidden_size": 64, "intermediate_size": 8}, None, "lacks the weights"),
    ],
)
def test_a_bad_checkpoint_is_named_and_nothing_is_written(name, fields, change, message, tmp_path, capsys):
    source = edited(tmp_path / "source", name, fields, change)
    assert main(["convert", str(source), str(tmp_path / "out")]) == 1
    assert message in capsys.readouterr().err
    assert list(tmp_path.iterdir()) == [source]


def test_convert_overwrites_nothing(tmp_path, capsys):
    (tmp_path / "notes.txt").write_text("mine")
    assert main(["convert", str(FIXTURES / "jrt-tiny"), str(tmp_path)]) == 1
    assert "already exists" in capsys.readouterr().err
    assert len(list(tmp_path.iterdir())) == 1


def test_an_official_vocabulary_brings_the_gpt2_tokenizer(tmp_path):
    hub_tokenizer("openai-community/gpt2")
    rows = torch.zeros(50264, 24)
    both = {"lm_head.weight": rows, "transformer.embeddings.word_embeddings.weight": rows}
    source = edited(tmp_path / "source", "jrt-tiny", {"vocab_size": 50257}, lambda tensors: tensors.update(both))
    assert main(["convert", str(source), str(tmp_path / "out")]) == 0
    assert AutoTokenizer.from_pretrained(tmp_path / "out").encode(" ") == [220]
