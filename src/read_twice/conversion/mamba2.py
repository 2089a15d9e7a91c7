"""Mamba-2 checkpoints in the state-spaces and transformers formats."""

from typing import Any

from torch import Tensor
from transformers import Mamba2Config

from read_twice.configuration.gated_ssm import GatedSSMConfig
from read_twice.conversion.mapping import (
    NameMap,
    Translation,
    integer,
    require_supported,
    round_up,
    same_names,
    section,
)
from read_twice.support.checks import require

NEOX_VOCABULARY = 50277
# Fields with one name and meaning in `Mamba2Config` and `GatedSSMConfig`.
SHARED_FIELDS = (
    "vocab_size", "hidden_size", "num_hidden_layers", "expand", "num_heads", "head_dim", "state_size", "n_groups",
    "conv_kernel", "use_bias", "use_conv_bias", "layer_norm_epsilon", "residual_in_fp32", "initializer_range",
    "time_step_min", "time_step_max", "time_step_floor", "time_step_limit", "tie_word_embeddings",
    "bos_token_id", "eos_token_id", "pad_token_id",
)  # fmt: skip
# Fields of ours that an exported config carries along for the way back.
CARRIED_FIELDS = ("decay_scales", "gate_offset", "unpadded_vocab_size", "tokenizer_id")


def recognises(fields: dict[str, Any]) -> bool:
    return fields.get("model_type") == "mamba2" or ("model_type" not in fields and "d_model" in fields)


def translate(fields: dict[str, Any]) -> Translation:
    is_transformers = "model_type" in fields
    config = _from_transformers(fields) if is_transformers else _from_state_spaces(fields)
    return Translation(config, names(config, "embeddings" if is_transformers else "embedding"))


def _from_transformers(fields: dict[str, Any]) -> GatedSSMConfig:
    require(fields.get("hidden_act", "silu") in ("silu", "swish"), "`hidden_act` must be silu.")
    require_supported(fields, "config.json", rms_norm=True)
    defaults = Mamba2Config()
    shared = {name: fields.get(name, getattr(defaults, name)) for name in SHARED_FIELDS}
    return GatedSSMConfig(**shared, **{name: fields[name] for name in CARRIED_FIELDS if name in fields})


def _from_state_spaces(fields: dict[str, Any]) -> GatedSSMConfig:
    ssm = section(fields, "ssm_cfg")
    require(
        ssm.get("layer") == "Mamba2",
        f"`ssm_cfg.layer` is {ssm.get('layer', 'absent, which means Mamba-1')}; only Mamba2 is supported.",
    )
    require_supported(fields, "config.json", d_intermediate=0, rms_norm=True, attn_layer_idx=[])
    require_supported(ssm, "`ssm_cfg`", rmsnorm=True, norm_before_gate=False, D_has_hdim=False, d_ssm=None)
    tokens = integer(fields, "vocab_size", NEOX_VOCABULARY)
    rows = round_up(tokens, integer(fields, "pad_vocab_size_multiple", 8))
    width = integer(fields, "d_model")
    expand = integer(ssm, "expand", 2)
    head_dim = integer(ssm, "headdim", 64)
    require(
        width * expand % head_dim == 0,
        f"`d_model` times `expand` ({width * expand}) is not a multiple of `headdim` ({head_dim}).",
    )
    neox = {"tokenizer_id": "EleutherAI/gpt-neox-20b", "bos_token_id": 0, "eos_token_id": 0}
    return GatedSSMConfig(
        vocab_size=rows,
        unpadded_vocab_size=tokens if tokens < rows else None,
        hidden_size=width,
        num_hidden_layers=integer(fields, "n_layer"),
        expand=expand,
        head_dim=head_dim,
        state_size=integer(ssm, "d_state", 128),
        n_groups=integer(ssm, "ngroups", 1),
        conv_kernel=integer(ssm, "d_conv", 4),
        use_bias=ssm.get("bias", False),
        use_conv_bias=ssm.get("conv_bias", True),
        time_step_limit=ssm.get("dt_limit"),
        residual_in_fp32=fields.get("residual_in_fp32", True),
        tie_word_embeddings=fields.get("tie_embeddings", True),
        **neox if tokens == NEOX_VOCABULARY else {},
    )


def names(config: GatedSSMConfig, embedding: str) -> NameMap:
    result = same_names(f"backbone.{embedding}", "model.embed_tokens")
    result |= same_names("backbone.norm_f", "model.norm") | same_names("lm_head", "lm_head")
    biases = {"in_proj": config.use_bias, "conv1d": config.use_conv_bias, "norm": False, "out_proj": config.use_bias}
    for index in range(config.num_hidden_layers):
        theirs = f"backbone.layers.{index}"
        ours = f"model.layers.{index}"
        result |= same_names(f"{theirs}.norm", f"{ours}.norm")
        for module, bias in biases.items():
            result |= same_names(f"{theirs}.mixer.{module}", f"{ours}.mixer.{module}", bias)
        result |= {f"{theirs}.mixer.{name}": (f"{ours}.mixer.gate_bias.{name}",) for name in ("A_log", "dt_bias")}
        result[f"{theirs}.mixer.D"] = (f"{ours}.mixer.D",)
    return result


def prepare(fields: dict[str, Any], config: GatedSSMConfig, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """transformers also accepts the original spelling of the embedding."""
    if (
        "model_type" in fields
        and "backbone.embedding.weight" in tensors
        and "backbone.embeddings.weight" not in tensors
    ):
        tensors["backbone.embeddings.weight"] = tensors.pop("backbone.embedding.weight")
    return tensors


def suit_other_engines(fields: dict[str, Any], tensors: dict[str, Tensor]) -> None:
    """Changes an export in place, so that llama.cpp loads it. Its logits stay the same."""
    fields["pad_vocab_size_multiple"] = 1  # its converter would round the vocabulary up to 16, but not the embeddings
    if not fields["use_conv_bias"]:
        fields["use_conv_bias"] = True
        for index in range(fields["num_hidden_layers"]):
            convolution = f"backbone.layers.{index}.mixer.conv1d"
            weight = tensors[f"{convolution}.weight"]  # [channels, 1, kernel]
            tensors[f"{convolution}.bias"] = weight.new_zeros(weight.shape[0])
