import pytest
from helpers import KINDS, tiny, tiny_config
from transformers import AutoConfig, PreTrainedConfig

from read_twice import GatedSSMConfig, JRTConfig


@pytest.mark.parametrize(
    ("kind", "field", "value"),
    [
        ("jrt", "hidden_size", 25),
        ("jrt", "vocab_size", "64"),
        ("jrt", "num_hidden_layers", 10**9),
        ("jrt", "num_attention_heads", 0),
        ("jrt", "layer_types", ["conv"]),
        ("jrt", "layer_types", ["conv", "conv", "conv", "chunked_attention"]),
        ("jrt", "layer_overrides", [{"hidden_size": 8}] * 4),
        ("jrt", "head_dim", 7),
        ("jrt", "sliding_window", 0),
        ("jrt", "feature_dim", 1000),
        ("jrt", "encoder_length", 0),
        ("jrt", "mask_token_id", 64),
        ("jrt", "linear_log_decay", [-0.1] * 3),
        ("jrt", "format_version", 99),
        ("based", "linear_log_decay", [0.1] * 3),
        ("ssm", "n_groups", 4),
        ("ssm", "head_dim", 7),
        ("ssm", "time_step_limit", [2, 1]),
        ("ssm", "gate_offset", float("nan")),
        ("ssm", "decay_scales", [[1.0]]),
        ("ssm", "unpadded_vocab_size", 65),
    ],
)
def test_an_impossible_config_names_its_field(kind, field, value):
    with pytest.raises(ValueError, match=field):
        tiny_config(kind, **{field: value})


@pytest.mark.parametrize("kind", KINDS)
def test_a_config_survives_json(kind, tmp_path):
    config = tiny_config(kind)
    before = config.to_dict()
    config.save_pretrained(tmp_path)
    loaded = AutoConfig.from_pretrained(tmp_path)
    assert loaded.to_dict() | {"_name_or_path": ""} == config.to_dict() == before
    assert '"format_version": 4' in (tmp_path / "config.json").read_text()


def test_overrides_are_checked_when_the_model_is_built(tmp_path):
    model = tiny("jrt")
    model.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="sliding_window"):
        type(model).from_pretrained(tmp_path, sliding_window=-1)


def test_defaults_are_the_published_shapes():
    kinds = JRTConfig().layer_types
    assert [index for index, kind in enumerate(kinds) if kind == "linear_attention"] == [1, 6, 11, 16, 21]
    assert (GatedSSMConfig().num_heads, GatedSSMConfig().head_dim) == (24, 64)


@pytest.mark.parametrize("kind", KINDS)
def test_a_saved_config_opens_as_trainer_reads_it_when_it_resumes(kind, tmp_path):
    config = tiny_config(kind)
    config.save_pretrained(tmp_path)
    assert PreTrainedConfig.from_json_file(tmp_path / "config.json").hidden_size == config.hidden_size
    assert AutoConfig.from_pretrained(tmp_path).layer_types == config.layer_types
