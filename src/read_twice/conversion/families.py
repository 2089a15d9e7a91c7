"""The published hybrids, each as a mapping from transformers' config onto `GatedSSMConfig`."""

import copy
import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from huggingface_hub.errors import StrictDataclassError
from torch import Tensor
from transformers import CONFIG_MAPPING

from read_twice.configuration.gated_ssm import GATED_TYPES, GatedSSMConfig
from read_twice.conversion.mapping import Translation

Fields = dict[str, Any]
SILU = ("silu", "swish")
# Fields with one name and meaning in every family's config and in ours.
COMMON_FIELDS = (
    "vocab_size", "hidden_size", "tie_word_embeddings", "max_position_embeddings", "initializer_range",
    "num_attention_heads", "num_key_value_heads", "bos_token_id", "eos_token_id", "pad_token_id",
)  # fmt: skip
# Of the config.json that ours keeps for the way back, these say how it was stored, or have a field of ours.
NOT_KEPT = (
    "auto_map",
    "transformers_version",
    "dtype",
    "torch_dtype",
    "time_step_limit",
    "decay_scales",
    "_name_or_path",
)
WRAPPERS = re.compile(r"^(language_model|backbone)\.")  # of Qwen3.5's text model, and in Nemotron's own code
NOT_TEXT = ("visual.", "mtp.")  # an image encoder, and a head that drafts further tokens


class UnsupportedHybrid(ValueError):
    """A variant of a family that our layers do not compute. It stays transformers' own."""


def _needs(condition: Any, obstacle: str) -> None:
    if not condition:
        raise UnsupportedHybrid(obstacle)


def _head_dim(config: Any) -> int:
    return getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads


def _rotary(config: Any, may_be_partial: bool = False) -> Fields:
    rope = config.rope_parameters
    _needs(rope["rope_type"] == "default", f"its `rope_type` is {rope['rope_type']!r}")
    share = rope.get("partial_rotary_factor", 1.0) if may_be_partial else 1.0
    return {"rope_theta": rope["rope_theta"], "partial_rotary_factor": share}


def _like_llama(config: Any) -> Fields:
    _needs(config.hidden_act in SILU, f"its `hidden_act` is {config.hidden_act!r}")
    return {
        "layer_norm_epsilon": config.rms_norm_eps,
        "intermediate_size": config.intermediate_size,
        "attention_head_dim": _head_dim(config),
        "attention_bias": config.attention_bias,
    }


def _mamba(config: Any) -> Fields:
    """As Granite, Falcon and Bamba name its fields."""
    return {
        "num_heads": config.mamba_n_heads,
        "head_dim": config.mamba_d_head,
        "state_size": config.mamba_d_state,
        "n_groups": config.mamba_n_groups,
        "conv_kernel": config.mamba_d_conv,
        "use_conv_bias": config.mamba_conv_bias,
        "use_bias": config.mamba_proj_bias,
        "time_step_limit": config.time_step_limit,
    }


def _qwen(config: Any) -> Fields:
    own = {
        "layer_types": ["gated_delta" if kind == "linear_attention" else kind for kind in config.layer_types],
        "num_heads": config.linear_num_value_heads,
        "head_dim": config.linear_value_head_dim,
        "n_groups": config.linear_num_key_heads,
        "state_size": config.linear_key_head_dim,
        "conv_kernel": config.linear_conv_kernel_dim,
        "use_conv_bias": False,
        "zero_centered_norm": True,
        "use_qk_norm": True,
        "attention_output_gate": True,
        "module_names": {"norm": "input_layernorm", "recurrent": "linear_attn"},
    }
    return _like_llama(config) | _rotary(config, may_be_partial=True) | own


def _granite(config: Any) -> Fields:
    _needs(not config.num_local_experts, "it has experts")
    own = {
        "layer_types": config.layer_types,
        "mlp_type": "fused_swiglu",
        "intermediate_size": config.shared_intermediate_size,
        "attention_multiplier": config.attention_multiplier,
        "embedding_multiplier": config.embedding_multiplier,
        "residual_multiplier": config.residual_multiplier,
        "logit_scale": 1 / config.logits_scaling,
        "module_names": {"norm": "input_layernorm", "recurrent": "mamba", "mlp": "shared_mlp"},
    }
    rotary = _rotary(config) if config.position_embedding_type == "rope" else {}
    return _like_llama(config) | _mamba(config) | rotary | own


def _nemotron(config: Any) -> Fields:
    _needs("moe" not in config.layer_types, "it has experts")
    _needs(config.mlp_hidden_act == "relu2", f"its `mlp_hidden_act` is {config.mlp_hidden_act!r}")
    _needs(config.mamba_hidden_act in SILU, f"its `mamba_hidden_act` is {config.mamba_hidden_act!r}")
    return {
        "layer_types": config.layer_types,
        "layer_norm_epsilon": config.layer_norm_epsilon,
        "num_heads": config.mamba_num_heads,
        "head_dim": config.mamba_head_dim,
        "state_size": config.ssm_state_size,
        "n_groups": config.n_groups,
        "conv_kernel": config.conv_kernel,
        "use_conv_bias": config.use_conv_bias,
        "use_bias": config.use_bias,
        "time_step_limit": config.time_step_limit,
        "attention_head_dim": _head_dim(config),
        "mlp_type": "squared_relu",
        "intermediate_size": config.intermediate_size if "mlp" in config.layer_types else 0,
        "mlp_bias": config.mlp_bias,
        "module_names": {"attention": "mixer", "mlp": "mixer", "mlp_norm": "norm"},
    }


FEED_FORWARD_NAMES = {
    "norm": "input_layernorm", "recurrent": "mamba", "mlp_norm": "pre_ff_layernorm", "mlp": "feed_forward",
}  # fmt: skip
FALCON_MULTIPLIERS = (
    "embedding_multiplier", "ssm_in_multiplier", "ssm_out_multiplier", "attention_in_multiplier",
    "attention_out_multiplier", "ssm_multipliers", "mlp_multipliers",
)  # fmt: skip


def _falcon(config: Any) -> Fields:
    _needs(config.projectors_bias == config.mamba_proj_bias, "only one of Mamba-2's two projections has a bias")
    norm = "before_gate" if config.mamba_norm_before_gate else "after_gate"
    own = {
        "layer_types": ["parallel"] * config.num_hidden_layers,
        "gated_norm": norm if config.mamba_rms_norm else "none",
        "mlp_bias": config.mlp_bias,
        "attention_multiplier": config.key_multiplier * _head_dim(config) ** -0.5,
        "logit_scale": config.lm_head_multiplier,
        "module_names": FEED_FORWARD_NAMES,
    }
    multipliers = {name: getattr(config, name) for name in FALCON_MULTIPLIERS}
    return _like_llama(config) | _mamba(config) | _rotary(config) | multipliers | own


def _bamba(config: Any) -> Fields:
    own = {"layer_types": config.layers_block_type, "mlp_bias": config.mlp_bias, "module_names": FEED_FORWARD_NAMES}
    return _like_llama(config) | _mamba(config) | _rotary(config, may_be_partial=True) | own


class Family(NamedTuple):
    """One of transformers' classes.

    Attributes:
        architecture: the name of its language model's class.
        fields: ours, from its config.
        embeddings: what it calls our `embed_tokens`.
        last_norm: what it calls our `norm`.
        stored_prefix: what its files have in place of "model".
    """

    architecture: str
    fields: Callable[[Any], Fields]
    embeddings: str = "embed_tokens"
    last_norm: str = "norm"
    stored_prefix: str = "model"

    def name_of(self, ours: str) -> str:
        """Its name for one of our tensors, without the prefix."""
        first, _, rest = ours.removeprefix("model.").replace(".gate_bias.", ".").partition(".")
        return f"{ {'embed_tokens': self.embeddings, 'norm': self.last_norm}.get(first, first) }.{rest}"


FAMILIES = {  # by `model_type`
    "qwen3_5_text": Family("Qwen3_5ForCausalLM", _qwen),
    "granitemoehybrid": Family("GraniteMoeHybridForCausalLM", _granite),
    "nemotron_h": Family("NemotronHForCausalLM", _nemotron, "embeddings", "norm_f", stored_prefix="backbone"),
    "falcon_h1": Family("FalconH1ForCausalLM", _falcon, last_norm="final_layernorm"),
    "bamba": Family("BambaForCausalLM", _bamba, last_norm="final_layernorm"),
}
WITH_IMAGES = {"qwen3_5": "qwen3_5_text"}  # layouts that hold one of those as their `text_config`
TITLES = "Qwen3.5, Granite 4.0-H, Nemotron-H, Falcon-H1 and Bamba"


def _text_fields(fields: Fields) -> Fields:
    if fields["model_type"] not in WITH_IMAGES:
        return fields
    text = fields.get("text_config")
    if not isinstance(text, dict):
        raise ValueError("config.json lacks `text_config`. Download it again.")
    outer = {name: fields[name] for name in ("dtype", "torch_dtype") if fields.get(name)}
    is_tied = bool(fields.get("tie_word_embeddings") or text.get("tie_word_embeddings"))
    return outer | text | {"model_type": WITH_IMAGES[fields["model_type"]], "tie_word_embeddings": is_tied}


def transformers_config(text_fields: Mapping[str, Any]) -> Any:
    """transformers' own reading of the fields, with its defaults and its earlier spellings."""
    try:
        return CONFIG_MAPPING[text_fields["model_type"]].from_dict(copy.deepcopy(dict(text_fields)))
    except (StrictDataclassError, TypeError, KeyError, ZeroDivisionError) as error:
        raise ValueError(f"config.json is no valid {text_fields['model_type']} config ({error}). Mend it.") from None


def _our_fields(fields: Fields) -> Fields:
    _needs(not fields.get("quantization_config"), "it is quantised by another library")
    text = _text_fields(fields)
    theirs = transformers_config(text)
    _needs(not theirs.attention_dropout, "it has `attention_dropout`")
    ours = {name: getattr(theirs, name) for name in COMMON_FIELDS} | FAMILIES[text["model_type"]].fields(theirs)
    _needs(set(ours["layer_types"]) & set(GATED_TYPES), "it has no recurrent layer")
    return copy.deepcopy(ours) | {
        "num_hidden_layers": len(ours["layer_types"]),
        "expand": None,
        "dtype": theirs.dtype,
        "decay_scales": text.get("decay_scales"),
        "family_config": {name: value for name, value in text.items() if name not in NOT_KEPT},
    }


def obstacle(fields: Fields) -> str | None:
    """Why a config of one of the families cannot be read. None if it can, or is of no family."""
    if fields.get("model_type") not in (*FAMILIES, *WITH_IMAGES):
        return None
    try:
        _our_fields(fields)
    except UnsupportedHybrid as error:
        return str(error)
    return None


def recognises(fields: Fields) -> bool:
    return fields.get("model_type") in (*FAMILIES, *WITH_IMAGES) and obstacle(fields) is None


def translate(fields: Fields) -> Translation:
    config = GatedSSMConfig(**_our_fields(fields))
    return Translation(config, {}, name_of=FAMILIES[str(config.family)].name_of)


def prepare(fields: Fields, config: GatedSSMConfig, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """The text model's tensors, without any prefix."""
    tensors = {WRAPPERS.sub("", name): tensor for name, tensor in tensors.items() if not name.startswith(NOT_TEXT)}
    head = tensors.get("lm_head.weight")
    embeddings = tensors.get("embed_tokens.weight")
    if fields["model_type"] in WITH_IMAGES and head is not None and embeddings is not None:
        # That layout says twice whether they are tied, and the two need not agree.
        config.tie_word_embeddings = config.tie_word_embeddings and torch.equal(head, embeddings)
    return tensors
