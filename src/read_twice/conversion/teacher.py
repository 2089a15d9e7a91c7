"""Puts a Llama's, Mistral's or Qwen's weights in our layers: as they are, or cut down to windows for distillation."""

import copy
import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, GenerationConfig, PreTrainedConfig, PreTrainedModel

from read_twice.configuration.base import MIN_SLOTS, OWN_LAYER_TYPES_KEY
from read_twice.configuration.jrt import SOFTMAX_TYPES, JRTConfig
from read_twice.conversion.foreign import WITHOUT_CONVERTING
from read_twice.conversion.loading import lineage, with_adapters
from read_twice.conversion.upload import note_origin
from read_twice.kernels.prefix_attention.features import feature_count
from read_twice.modeling_jrt.model import JRTForCausalLM
from read_twice.support.checks import require

DEFAULT_SLOTS = 1024
ARCHITECTURES = ("llama", "mistral", "qwen2", "qwen3")
FIXED_ROTARY_TYPES = ("default", "linear", "llama3")
COPIED_FIELDS = (
    "vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads",
    "rms_norm_eps", "tie_word_embeddings", "bos_token_id", "eos_token_id", "pad_token_id",
)  # fmt: skip


@dataclass(frozen=True)
class Preset:
    """A layout: the window and the branch's `feature_dim` (0 for none) of recall layers, and of the others.

    `layer_share` of the layers are recall layers, `recall_share` of the tuning examples ask questions, and the report
    reads each document `repeats` times.
    """

    recall_window: int
    recall_features: int
    window: int = 128
    features: int = 8
    encoder_length: int = 2048
    layer_share: float = 17 / 30
    recall_share: float = 0.2
    repeats: int = 1

    def layers(self, depth: int, recall_layers: Collection[int]) -> list[dict[str, Any]]:
        own = (self.recall_window, self.recall_features)
        other = (self.window, self.features)
        return [
            {"sliding_window": window} | ({"feature_dim": features} if features else {"use_linear_branch": False})
            for window, features in (own if index in recall_layers else other for index in range(depth))
        ]


PRESETS = {"faithful": Preset(1400, 0), "compact": Preset(128, 32, layer_share=11 / 30, recall_share=0.6, repeats=2)}


def teacher_fields(name: str) -> dict[str, Any]:
    fields = lineage(name)[-1].read_json("config.json")
    if fields is None:
        raise FileNotFoundError(f"{name} has no config.json; give the folder or hub id of a whole checkpoint.")
    origin = (fields.get("model_origin") or {}).get("base_model", "the Transformer that it was made from")
    layer_types = fields.get("layer_types") or fields.get(OWN_LAYER_TYPES_KEY) or ["conv"]
    is_converted = fields.get("model_type") == "jrt" and set(layer_types) <= set(SOFTMAX_TYPES)
    require(not is_converted, f"{name} is converted already; give {origin}.")
    require(
        fields.get("model_type") in ARCHITECTURES,
        f"{name} has the architecture {fields.get('model_type')!r}; teachers are {', '.join(ARCHITECTURES)}. "
        + WITHOUT_CONVERTING,
    )
    require(
        "quantization_config" not in fields,
        f"{name} is quantised; give the model that it was made from. {WITHOUT_CONVERTING}",
    )
    return fields


def load_teacher(name: str, dtype: str = "float32", needs_full_attention: bool = True) -> Any:
    teacher_fields(name)
    *adapters, whole = lineage(name)
    teacher, info = AutoModelForCausalLM.from_pretrained(
        whole.name, dtype=dtype, output_loading_info=True, ignore_mismatched_sizes=True, **whole.options
    )
    require(not info["missing_keys"], f"{name} lacks the weights {sorted(info['missing_keys'])[:3]}; get it again.")
    require(not info["mismatched_keys"], f"The weights of {name} do not fit its config; get it again.")
    teacher = with_adapters(teacher, adapters)
    teacher_config(teacher, own_layer_types(teacher.config))  # refuses what cannot convert
    require(
        not needs_full_attention or "sliding_attention" not in own_layer_types(teacher.config),
        "The teacher has sliding windows of its own, so it cannot be distilled; use `read-twice convert`.",
    )
    return teacher.requires_grad_(False)


def own_layer_types(config: PreTrainedConfig) -> list[str]:
    """How each of a teacher's layers attends. A window as long as the context never slides."""
    window = None if config.model_type == "llama" else getattr(config, "sliding_window", None)
    if window is None or window >= config.max_position_embeddings:
        return ["full_attention"] * config.num_hidden_layers
    return list(getattr(config, "layer_types", None) or ["sliding_attention"] * config.num_hidden_layers)


def converted_model(teacher: PreTrainedModel, slots: int | None = None) -> JRTForCausalLM:
    """The teacher on our kernels, with the same tensors. `slots` is the default budget of `Reader` and `Toolbox`."""
    context = teacher.config.max_position_embeddings
    layer_types = own_layer_types(teacher.config)
    fields = {"sliding_window": teacher.config.sliding_window} if "sliding_attention" in layer_types else {}
    if slots is None and context >= MIN_SLOTS:
        slots = min(DEFAULT_SLOTS, context)
    config = teacher_config(
        teacher, layer_types, encoder_length=None, max_position_embeddings=context, slots=slots, **fields
    )
    return build_hybrid(teacher, config)


def hybrid_config(
    teacher: PreTrainedModel, layers: list[dict[str, Any]], encoder_length: int | None, **fields: Any
) -> JRTConfig:
    """The config of a distilled model, with these `layer_overrides`."""
    layer_types = ["hybrid_attention"] * teacher.config.num_hidden_layers
    return teacher_config(teacher, layer_types, layer_overrides=layers, encoder_length=encoder_length, **fields)


def teacher_config(teacher: PreTrainedModel, layer_types: list[str], **fields: Any) -> JRTConfig:
    """The teacher's shape, with layers of these types."""
    config = teacher.config
    attention = teacher.model.layers[0].self_attn
    rope = config.rope_parameters
    require(
        config.hidden_act == "silu",
        f"The teacher's `hidden_act` is {config.hidden_act!r}; only silu converts. {WITHOUT_CONVERTING}",
    )
    require(
        rope["rope_type"] in FIXED_ROTARY_TYPES,
        f"The teacher's `rope_type` is {rope['rope_type']!r}; only {', '.join(FIXED_ROTARY_TYPES)} convert. "
        + WITHOUT_CONVERTING,
    )
    has_mlp_bias = teacher.model.layers[0].mlp.up_proj.bias is not None
    return JRTConfig(
        **{name: getattr(config, name) for name in COPIED_FIELDS},
        layer_types=layer_types,
        head_dim=attention.head_dim,
        rope_theta=rope["rope_theta"],
        rope_frequencies=None if rope["rope_type"] == "default" else teacher.model.rotary_emb.inv_freq.tolist(),
        attention_bias=attention.q_proj.bias is not None,
        attention_out_bias=attention.o_proj.bias is not None,
        mlp_in_bias=has_mlp_bias,
        mlp_out_bias=has_mlp_bias,
        use_official_mask=False,
        use_qk_norm=hasattr(attention, "q_norm"),
        **fields,
    )


def is_branch(name: str) -> bool:
    """Whether a weight is one of those that distillation adds and trains."""
    return ".branch." in name


def build_hybrid(
    teacher: PreTrainedModel, config: JRTConfig, added: Mapping[str, Tensor] | None = None
) -> JRTForCausalLM:
    """A model that shares the teacher's tensors. `added` are its others; without them, its branches are new."""
    with torch.device("meta"):
        model = JRTForCausalLM(config)
    for name, module in model.named_modules():
        if is_branch(name):
            module.to_empty(device=teacher.device, recurse=False)
            model._init_weights(module)
    weights = {
        name.replace(".self_attn.", ".mixer."): t for name, t in teacher.state_dict().items() if not is_branch(name)
    }
    if added is None:
        added = {name: tensor for name, tensor in model.state_dict().items() if is_branch(name)}
    for name, tensor in added.items():
        weights[name] = tensor.to(teacher.device, teacher.dtype if tensor.is_floating_point() else None)
    model.load_state_dict(weights, assign=True)
    model.tie_weights()
    model.requires_grad_(False)
    note_origin(model.config, teacher.name_or_path)
    model.generation_config = GenerationConfig.from_dict(teacher.generation_config.to_dict())
    return model.eval()


def window_control(model: PreTrainedModel) -> JRTForCausalLM:
    """A distilled model without its branches: each layer spends their state on a longer window, rounded up."""
    config = copy.deepcopy(model.config)
    layers = []
    require(set(getattr(config, "layer_types", ())) == {"hybrid_attention"}, "Only a distilled model has a control.")
    for layer in map(config.for_layer, range(config.num_hidden_layers)):
        floats = (feature_count(layer.feature_dim) + feature_count(1)) * (config.head_dim + 1)
        extra = math.ceil(floats / (2 * config.head_dim)) if layer.use_linear_branch else 0
        layers.append({"sliding_window": layer.sliding_window + extra, "use_linear_branch": False})
    config.layer_overrides = layers
    return build_hybrid(model, config)
