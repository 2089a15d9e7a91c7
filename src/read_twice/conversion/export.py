"""Writes a GatedSSM in its family's own format, which needs neither this package nor remote code."""

import math
import re
from pathlib import Path
from typing import Any

from huggingface_hub import save_torch_state_dict
from torch import Tensor
from transformers import GenerationConfig, Mamba2Config, Mamba2ForCausalLM, PreTrainedModel

from read_twice.configuration.gated_ssm import HYBRID_SETTINGS, MAMBA2, GatedSSMConfig
from read_twice.conversion import families, mamba2
from read_twice.conversion.custom_code import is_changed
from read_twice.modeling_gated_ssm.model import GatedSSMForCausalLM
from read_twice.runtime.pretrained import adapted_layers
from read_twice.support.checks import require
from read_twice.support.settings import write_json

FORMATS = ("mamba2", *families.WITH_IMAGES, *families.FAMILIES)
# The fields that tuning, resizing or a user's override may have changed since the family's config was read.
UPDATED_FIELDS = (
    "vocab_size", "tie_word_embeddings", "max_position_embeddings", "bos_token_id", "eos_token_id", "pad_token_id",
)  # fmt: skip
COMPUTING_FIELDS = (*HYBRID_SETTINGS, "layer_types", "layer_norm_epsilon", "time_step_limit", "module_names")
GRANITE_TYPES = {MAMBA2: "mamba", "full_attention": "attention"}
NEMOTRON_MARKS = {MAMBA2: "M", "full_attention": "*", "mlp": "-"}
# transformers fills these in. llama.cpp would take them for experts, or prefer them to a Nemotron-H's pattern.
NEMOTRON_IDLE_FIELDS = re.compile(r".*(expert|moe_|routed|topk).*|n_group|(mtp_)?layers_block_type|layer_types")


def own_format(config: Any) -> str | None:
    """The one format that a model can be written in, if any."""
    if not isinstance(config, GatedSSMConfig):
        return None
    is_plain = set(config.layer_types or ()) == {MAMBA2} and not config.intermediate_size
    settings = (getattr(config, name) == getattr(GatedSSMConfig, name) for name in HYBRID_SETTINGS)
    return config.family or ("mamba2" if is_plain and config.expand and all(settings) else None)


def require_exportable(model: PreTrainedModel, to: str) -> None:
    own = own_format(model.config)
    require(own is not None, "Only a Mamba-2, or a hybrid that was read from its published files, can be exported.")
    require(families.WITH_IMAGES.get(to, to) == own, f"This model cannot be written as {to}; its format is {own}.")
    require(
        getattr(model.config, "quantization_config", None) is None,
        "A quantised model cannot be exported; export its original, or call `model.dequantize()` first.",
    )
    require(not adapted_layers(model), "The model has adapters; call `merge_and_unload()` before exporting it.")
    require(not is_changed(model), f"A {to} would lack the changes to this model's code. Use `save_pretrained`.")


def ignored_elsewhere(model: PreTrainedModel) -> list[str]:
    """The settings of an export that transformers honours, and llama.cpp, Ollama or vLLM would pass over in silence."""
    config = model.config
    settings = {
        "`time_step_limit`": config.time_step_limit is not None,
        "norm before the gate": config.gated_norm == "before_gate",
        "rotary positions": config.family == "granitemoehybrid" and config.partial_rotary_factor > 0,
        # Its converter pairs the components of a whole head, although only a part of that turns.
        "pairing of rotary components": config.family == "bamba" and 0 < config.partial_rotary_factor < 1,
    }
    return [name for name, is_set in settings.items() if is_set]


def _generation_config(model: PreTrainedModel) -> GenerationConfig:
    generation = type(model.generation_config).from_dict(model.generation_config.to_dict())
    require(
        (getattr(generation, "prompt_repeats", None) or 1) == 1
        and getattr(generation, "prefix_strategy", None) in (None, "none"),
        "This model's generation config has it read each prompt more than once, which no other class does. Remove "
        "`prompt_repeats` and `prefix_strategy` from it, and repeat the text in the prompt.",
    )
    if (first_unused := model.config.unpadded_vocab_size) is not None:
        unused = range(first_unused, model.config.vocab_size)
        generation.suppress_tokens = sorted({*(generation.suppress_tokens or ()), *unused})
    return generation


def to_mamba2(model: GatedSSMForCausalLM) -> Mamba2ForCausalLM:
    """A `GatedSSMForCausalLM` as transformers' `Mamba2ForCausalLM`, with any decay scale folded into its gates.

    Args:
        model: the model to export. It is not changed. Merge any adapter first, with `merge_and_unload()`.

    Returns:
        A model with copies of the weights, which runs without this package. A convolution that has no bias gets one of
        zeros, which llama.cpp needs.
    """
    require_exportable(model, "mamba2")
    fields = {name: getattr(model.config, name) for name in (*mamba2.SHARED_FIELDS, *mamba2.CARRIED_FIELDS)}
    fields["time_step_limit"] = fields["time_step_limit"] or [0.0, math.inf]
    for name in ("layer_norm_epsilon", "initializer_range", "time_step_min", "time_step_max", "time_step_floor"):
        fields[name] = float(fields[name])
    weights = model.state_dict()
    tensors = {name: weights[ours].clone() for name, (ours,) in mamba2.names(model.config, "embeddings").items()}
    if model.config.tie_word_embeddings:
        del tensors["lm_head.weight"]
    mamba2.suit_other_engines(fields, tensors)
    generation = _generation_config(model)
    return Mamba2ForCausalLM.from_pretrained(
        None, config=Mamba2Config(**fields), state_dict=tensors, dtype=model.dtype, generation_config=generation
    )


def family_fields(config: GatedSSMConfig) -> dict[str, Any]:
    """A hybrid's config.json, spelled as its makers publish it. llama.cpp's converter knows no other spelling."""
    assert config.family_config is not None
    assert config.layer_types is not None
    fields = config.family_config | {name: getattr(config, name) for name in UPDATED_FIELDS}
    fields["architectures"] = [families.FAMILIES[fields["model_type"]].architecture]
    fields["num_hidden_layers"] = config.num_hidden_layers
    if config.decay_scales is not None:
        fields["decay_scales"] = config.decay_scales
    if config.time_step_limit is not None:
        fields["time_step_limit"] = config.time_step_limit
    if config.family == "granitemoehybrid":
        fields["layer_types"] = [GRANITE_TYPES[kind] for kind in config.layer_types]
    elif config.family == "nemotron_h":
        fields = {name: value for name, value in fields.items() if not NEMOTRON_IDLE_FIELDS.fullmatch(name)}
        fields["hybrid_override_pattern"] = "".join(NEMOTRON_MARKS[kind] for kind in config.layer_types)
    elif config.family == "falcon_h1":
        fields["head_dim"] = config.attention_head_dim
    elif config.family == "bamba":
        fields["attn_rotary_emb"] = 2 * len(config.attention_settings.rotary_rates) if config.has_attention else None
    return fields


def _require_same_model(config: GatedSSMConfig, fields: dict[str, Any]) -> None:
    read_back = families.translate(fields).config
    compared = (name for name in COMPUTING_FIELDS if name != "window_dtype")
    changed = [name for name in compared if getattr(read_back, name) != getattr(config, name)]
    require(
        not changed,
        f"This model's `{'`, `'.join(changed)}` is no longer that of the {config.family} that it was read from. "
        "Restore it, or make the same change in `family_config`.",
    )


def _family_tensors(model: PreTrainedModel) -> dict[str, Tensor]:
    family = families.FAMILIES[model.config.family]
    weights = model.state_dict()
    head = weights.pop("lm_head.weight")
    tensors = {f"{family.stored_prefix}.{family.name_of(name)}": tensor for name, tensor in weights.items()}
    return tensors if model.config.tie_word_embeddings else tensors | {"lm_head.weight": head}


def export(model: PreTrainedModel, to: str, folder: Path) -> None:
    """Writes the weights and both configs to a new folder. `to` is one of FORMATS."""
    if to == "mamba2":
        to_mamba2(model).save_pretrained(folder)
        return
    require_exportable(model, to)
    fields = family_fields(model.config)
    _require_same_model(model.config, fields)
    _generation_config(model).save_pretrained(folder)
    save_torch_state_dict(_family_tensors(model), folder, metadata={"format": "pt"})
    write_json(folder / "config.json", fields | {"dtype": str(model.dtype).removeprefix("torch.")})
