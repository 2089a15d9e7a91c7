"""The official JRT and Based checkpoints (HazyResearch): a GPT-2 config with extra fields."""

import warnings
from typing import Any

import torch
from torch import Tensor

from read_twice.configuration.base import MAX_LAYERS
from read_twice.configuration.jrt import JRTConfig
from read_twice.conversion.mapping import (
    NameMap,
    Translation,
    integer,
    require_supported,
    round_up,
    same_names,
    section,
)
from read_twice.support.checks import is_number, require

GPT2_VOCABULARY = 50257
GPT2_END = 50256
GPT2_SPACE = 220
DECAY_BUFFER = "transformer.decay.decay"
LAYER_TYPES = {
    "BaseConv": "conv",
    "BaseConvWithSiLU4": "conv",
    "LinearAttention": "linear_attention",
    "PrefixLinearAttention": "linear_attention",
    "SlidingAttention": "sliding_attention",
    "SlidingsMHA": "sliding_attention",
}


def recognises(fields: dict[str, Any]) -> bool:
    return "n_embd" in fields and any(slot in fields for slot in ("mixer", "alt_mixer", "alt_mixer_2"))


def _class_name(fields: dict[str, Any]) -> str:
    """Module paths vary between releases, so only the last part counts. It is never imported."""
    return str(fields.get("_target_")).rpartition(".")[2]


def _slots(fields: dict[str, Any]) -> list[str]:
    """For each layer, the name of the config section that describes its mixer."""
    depth = integer(fields, "n_layer")
    require(depth <= MAX_LAYERS, f"`n_layer` must be at most {MAX_LAYERS}.")
    slots = ["mixer"] * depth
    for slot in ("alt_mixer", "alt_mixer_2"):
        indices = fields.get(f"{slot}_layers") or []
        require(
            isinstance(indices, list) and all(isinstance(index, int) and 0 <= index < depth for index in indices),
            f"`{slot}_layers` ({indices!r}) must list layers below `n_layer` ({depth}).",
        )
        for index in indices:
            slots[index] = slot
    return slots


def _mixer_settings(fields: dict[str, Any], slot: str) -> tuple[str, dict[str, Any]]:
    mixer = section(fields, slot)
    width = integer(fields, "n_embd")
    name = _class_name(mixer)
    require(
        name in LAYER_TYPES, f"`{slot}._target_` is {mixer.get('_target_')!r}; supported: {', '.join(LAYER_TYPES)}."
    )
    kind = LAYER_TYPES[name]
    if kind == "conv":
        require_supported(mixer, f"`{slot}`", use_cuda=False)
        size = integer(mixer, "expand_proj", 2) * width // 2
        # The official class ignores `kernel_sizes`.
        kernel = integer(mixer, "kernel_size", 3)
        return kind, {"conv_size": size, "conv_kernel": kernel, "conv_bias": mixer.get("use_bias", True)}
    if kind == "sliding_attention":
        # The official window reaches back half of `window_size`, and takes in the query's own token as well.
        return kind, {"sliding_window": integer(mixer, "window_size", 128) // 2 + 1}

    require_supported(mixer, f"`{slot}`", scale_dim=None)
    for key in ("implementation", "parallel_implementation"):
        require(mixer.get(key) != "tk", f"`{slot}.{key}` is 'tk', a benchmark kernel that computes another function.")
    heads = integer(mixer, "num_heads", 16)
    feature_dim = integer(mixer, "feature_dim", 16)
    if feature_map := section(mixer, "feature_map"):
        require(
            _class_name(feature_map) == "TaylorExp", f"`{slot}.feature_map` must be TaylorExp, not {feature_map!r}."
        )
        require_supported(feature_map, f"`{slot}.feature_map`, beside `feature_dim`,", input_dim=feature_dim)
    require(
        mixer.get("head_dim") or width % heads == 0,
        f"`n_embd` ({width}) is not a multiple of `{slot}.num_heads` ({heads}).",
    )
    is_prefix = name == "PrefixLinearAttention"
    decays = not is_prefix and fields.get("fixed_decay") and mixer.get("use_decay_proj")
    return kind, {
        "linear_num_heads": heads,
        "linear_head_dim": integer(mixer, "head_dim", width // heads),
        "feature_dim": feature_dim,
        "use_encoder": is_prefix,
        "use_official_mask": is_prefix and mixer.get("use_mask", True),
        "linear_log_decay": _log_decay(fields, heads) if decays else None,
    }


def _log_decay(fields: dict[str, Any], heads: int) -> list[float]:
    constant = fields.get("decay_const", -3)
    require(is_number(constant) and constant < 0, f"`decay_const` must be a negative number, not {constant!r}.")
    require(heads == fields["n_head"], f"With decay, `num_heads` ({heads}) must equal `n_head` ({fields['n_head']}).")
    return torch.log1p(-(2.0 ** (constant - torch.arange(heads, dtype=torch.float64, device="cpu")))).tolist()


def _check_architecture(fields: dict[str, Any]) -> None:
    # The defaults of these three are GPT-2's, which is another architecture.
    positions = fields.get("max_position_embeddings", fields.get("n_positions", 1024))
    require_supported(
        {"activation_function": "gelu_new", "rms_norm": False} | fields | {"max_position_embeddings": positions},
        "config.json",
        activation_function="swiglu",
        rms_norm=True,
        max_position_embeddings=0,
        scale_attn_weights=True,
        scale_attn_by_inverse_layer_idx=False,
        rotary_emb_scale_base=None,
        parallel_block=False,
        prenorm=True,
        mlp_type="base",
        lm_head_bias=False,
        **dict.fromkeys(("n_head_kv", "num_head_kv", "head_dim", "word_embed_proj_dim")),
    )


def translate(fields: dict[str, Any]) -> Translation:
    _check_architecture(fields)
    width = integer(fields, "n_embd")
    heads = integer(fields, "n_head")
    slots = _slots(fields)
    mixers = {slot: _mixer_settings(fields, slot) for slot in dict.fromkeys(slots)}
    kinds = [mixers[slot][0] for slot in slots]
    require(
        "sliding_attention" not in kinds or width % heads == 0,
        f"`n_embd` ({width}) is not a multiple of `n_head` ({heads}).",
    )
    shared: dict[str, Any] = {}
    for _, settings in mixers.values():
        shared = settings | shared
    overrides = [{key: value for key, value in mixers[slot][1].items() if value != shared[key]} for slot in slots]
    lengths = {integer(fields[slot], "enc_length") for slot in mixers if mixers[slot][1].get("use_encoder")}
    require(len(lengths) <= 1, f"The prefix layers disagree on `enc_length` ({sorted(lengths)}); give them one value.")

    tokens = integer(fields, "vocab_size", GPT2_VOCABULARY)
    rows = round_up(tokens, integer(fields, "pad_vocab_size_multiple", 1))
    ends = {name: fields.get(name, GPT2_END) for name in ("bos_token_id", "eos_token_id")}
    left_pads = bool(lengths) and tokens > GPT2_SPACE
    if lengths and not left_pads:
        warnings.warn(f"The vocabulary lacks the official pad id {GPT2_SPACE}, so left padding is off.", stacklevel=2)
    config = JRTConfig(
        vocab_size=rows,
        unpadded_vocab_size=tokens if tokens < rows else None,
        hidden_size=width,
        num_hidden_layers=len(slots),
        layer_types=kinds,
        layer_overrides=overrides if any(overrides) else None,
        intermediate_size=round_up(integer(fields, "n_inner", 8 * width // 3), 256),
        rms_norm_eps=fields.get("layer_norm_epsilon", 1e-5),
        residual_in_fp32=fields.get("residual_in_fp32", False),
        mlp_in_bias=fields.get("mlp_fc1_bias", True),
        mlp_out_bias=fields.get("mlp_fc2_bias", True),
        num_attention_heads=heads,
        attention_bias=fields.get("qkv_proj_bias", True),
        attention_out_bias=fields.get("out_proj_bias", True),
        partial_rotary_factor=fields.get("rotary_emb_fraction", 0.0),
        rope_theta=fields.get("rotary_emb_base", 10000.0),
        tie_word_embeddings=fields.get("tie_word_embeddings", True),
        encoder_length=min(lengths, default=None),
        prefix_pad_token_id=GPT2_SPACE if left_pads else None,
        mask_token_id=rows - 1 if lengths and tokens < rows else None,
        tokenizer_id="openai-community/gpt2" if tokens == GPT2_VOCABULARY else None,
        **{name: token if isinstance(token, int) and token < tokens else None for name, token in ends.items()},
        **{"use_encoder": False} | shared,
    )
    return Translation(config, _names(config), {"prefix_strategy": "left_pad"} if left_pads else {})


def _stacked(foreign: str, ours: str, parts: tuple[str, ...], bias: bool) -> NameMap:
    kinds = ("weight", "bias") if bias else ("weight",)
    return {f"{foreign}.{kind}": tuple(f"{ours}.{part}.{kind}" for part in parts) for kind in kinds}


def _names(config: JRTConfig) -> NameMap:
    names = same_names("transformer.embeddings.word_embeddings", "model.embed_tokens")
    names |= same_names("transformer.ln_f", "model.norm") | same_names("lm_head", "lm_head")
    for index in range(config.num_hidden_layers):
        theirs = f"transformer.layers.{index}"
        ours = f"model.layers.{index}"
        layer = config.for_layer(index)
        modules = [
            ("norm1", "input_layernorm", False),
            ("norm2", "post_attention_layernorm", False),
            ("mlp.fc2", "mlp.down_proj", config.mlp_out_bias),
        ]
        names |= _stacked(f"{theirs}.mlp.fc1", f"{ours}.mlp", ("up_proj", "gate_proj"), config.mlp_in_bias)
        if layer.type == "conv":
            modules += [(f"mixer.{name}", f"mixer.{name}", layer.conv_bias) for name in ("in_proj", "out_proj")]
            modules += [("mixer.conv.conv", "mixer.conv", False)]
        elif layer.type == "sliding_attention":
            parts = ("q_proj", "k_proj", "v_proj")
            names |= _stacked(f"{theirs}.mixer.Wqkv", f"{ours}.mixer", parts, config.attention_bias)
            modules += [("mixer.out_proj", "mixer.o_proj", config.attention_out_bias)]
        else:
            pairs = {"proj_q": "q_proj", "proj_k": "k_proj", "proj_v": "v_proj", "out_proj": "o_proj"}
            pairs |= {"proj_k_enc": "encoder_k_proj", "proj_v_enc": "encoder_v_proj"} if layer.use_encoder else {}
            pairs |= {"decay_proj": "decay_proj"} if layer.linear_log_decay else {}
            modules += [(f"mixer.{a}", f"mixer.{b}", False) for a, b in pairs.items()]
        for a, b, bias in modules:
            names |= same_names(f"{theirs}.{a}", f"{ours}.{b}", bias)
    return names


def prepare(fields: dict[str, Any], config: JRTConfig, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Brings old spellings up to date, and takes out the tensors that our config holds or that nothing reads."""
    tensors = {name.replace("conv1", "conv"): tensor for name, tensor in tensors.items()}
    layers = [config.for_layer(index) for index in range(config.num_hidden_layers)]
    unread = []
    if fields.get("fixed_decay"):
        require(DECAY_BUFFER in tensors, f"`fixed_decay` is set, but the checkpoint is missing {DECAY_BUFFER}.")
        stored = tensors.pop(DECAY_BUFFER).float()
        rates = [layer.linear_log_decay for layer in layers if layer.type == "linear_attention"]
        unread += [] if any(rates) else [DECAY_BUFFER]
        for expected in (stored.new_tensor(rate) for rate in rates if rate):
            require(
                stored.shape == expected.shape and torch.allclose(stored, expected, rtol=1e-2, atol=1e-6),
                f"{DECAY_BUFFER} is {stored.tolist()}, but `decay_const` and `n_head` give {expected.tolist()}. Use "
                "the config saved with these weights.",
            )
    for index, (slot, layer) in enumerate(zip(_slots(fields), layers, strict=True)):
        name = f"transformer.layers.{index}.mixer"
        if fields[slot].get("use_decay_proj") and not layer.linear_log_decay:
            unread += [] if tensors.pop(f"{name}.decay_proj.weight", None) is None else [f"{name}.decay_proj.weight"]
        if layer.type == "sliding_attention" and fields.get("rotary_emb_interleaved"):
            for key in tensors.keys() & {f"{name}.Wqkv.weight", f"{name}.Wqkv.bias"}:
                tensors[key] = _split_pairs(tensors[key], config)
    if unread:
        warnings.warn(
            f"Left out {', '.join(unread)}: the official model reads them only if both `fixed_decay` and "
            "`use_decay_proj` are set.",
            stacklevel=2,
        )
    return tensors


def _split_pairs(qkv: Tensor, config: JRTConfig) -> Tensor:
    """Reorders the rows of q and k from neighbouring rotary pairs to split halves, which leaves q.k as it is."""
    if qkv.shape[:1] != (3 * config.hidden_size,):
        return qkv  # reported as misshapen with the rest
    width = config.rotary_dim
    head_dim = config.for_layer(0).head_dim
    order = [*range(0, width, 2), *range(1, width, 2), *range(width, head_dim)]
    heads = qkv.unflatten(0, (3, config.num_attention_heads, head_dim))
    return torch.cat([heads[:2, :, order], heads[2:]]).flatten(0, 2)
