"""Tiny random models of transformers' own recurrent classes, which are the oracle for what we add to them."""

import copy
import functools

import torch
from helpers import VOCABULARY
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

SHARED = {
    "vocab_size": VOCABULARY, "hidden_size": 16, "initializer_range": 0.3, "tie_word_embeddings": False,
    "pad_token_id": 0, "bos_token_id": None, "eos_token_id": None,
}  # fmt: skip
ATTENTION = {"num_attention_heads": 2, "num_key_value_heads": 1, "intermediate_size": 20}
MAMBA = ATTENTION | {"mamba_n_heads": 4, "mamba_n_groups": 2, "mamba_d_state": 5, "mamba_chunk_size": 8}
LAYER_TYPES = ["linear_attention", "full_attention", "linear_attention"]
DELTA = ATTENTION | {
    "num_hidden_layers": 3, "layer_types": LAYER_TYPES, "head_dim": 8, "linear_num_key_heads": 2,
    "linear_num_value_heads": 4, "linear_key_head_dim": 5, "linear_value_head_dim": 6,
}  # fmt: skip

# By `model_type`. Each has two recurrent layers of four heads.
FIELDS = {
    "mamba2": {"num_hidden_layers": 2, "num_heads": 4, "head_dim": 8, "n_groups": 2, "state_size": 5, "chunk_size": 8},
    "bamba": MAMBA | {"num_hidden_layers": 3, "attn_layer_indices": [1]},
    "granitemoehybrid": MAMBA | {
        "num_hidden_layers": 3, "layer_types": LAYER_TYPES, "num_local_experts": 0, "num_experts_per_tok": 0,
        "shared_intermediate_size": 20, "residual_multiplier": 0.7, "embedding_multiplier": 2.0, "logits_scaling": 1.5,
        "attention_multiplier": 0.3,
    },
    "falcon_h1": MAMBA | {
        "num_hidden_layers": 2, "mamba_d_ssm": 32, "ssm_in_multiplier": 1.25, "ssm_out_multiplier": 0.8,
        "ssm_multipliers": [0.9, 1.1, 0.8, 1.2, 0.6], "mlp_multipliers": [0.7, 1.3], "key_multiplier": 0.6,
        "attention_in_multiplier": 0.9, "attention_out_multiplier": 1.1, "embedding_multiplier": 1.4,
        "lm_head_multiplier": 0.6,
    },
    "nemotron_h": ATTENTION | {
        "layers_block_type": [*LAYER_TYPES, "mlp"], "head_dim": 8, "mamba_num_heads": 4, "mamba_head_dim": 8,
        "n_groups": 2, "ssm_state_size": 5, "chunk_size": 8,
    },
    "zamba2": ATTENTION | {
        "num_hidden_layers": 2, "layers_block_type": ["linear_attention", "hybrid"], "num_key_value_heads": 2,
        "n_mamba_heads": 4, "mamba_ngroups": 2, "mamba_d_state": 5, "chunk_size": 8, "adapter_rank": 2,
    },
    "qwen3_next": DELTA | {
        "mlp_only_layers": [0, 1], "num_experts": 2, "num_experts_per_tok": 1, "moe_intermediate_size": 8,
        "shared_expert_intermediate_size": 8,
    },
    "qwen3_5_text": DELTA,
}  # fmt: skip
FAMILIES = list(FIELDS)
LOADED_FAMILIES = ["bamba", "granitemoehybrid", "falcon_h1", "nemotron_h", "qwen3_5_text"]  # by `GatedSSMForCausalLM`
VISION = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 16}


def hybrid_config(family, **overrides):
    return AutoConfig.for_model(family, **copy.deepcopy(SHARED | FIELDS[family] | overrides))


def tiny_hybrid(family, seed=0, **overrides):
    """A stock model with large weights and slow forgetting, so that a wrong state shows in the logits."""
    if seed or overrides:
        return _built(family, seed, **overrides)
    return copy.deepcopy(_built_once(family, seed))


def text_hybrid(family, **overrides):
    """A tiny model for `helpers.byte_tokenizer`."""
    return tiny_hybrid(family, **{"vocab_size": 264, "eos_token_id": 257, "pad_token_id": 258} | overrides)


def qwen_with_images(**overrides):
    """Qwen3.5 in its published layout, whose text model is `text_hybrid`'s."""
    text = text_hybrid("qwen3_5_text", **overrides)
    config = AutoConfig.for_model(
        "qwen3_5",
        text_config=text.config.to_dict(),
        vision_config=VISION | {"num_position_embeddings": 16},
        tie_word_embeddings=text.config.tie_word_embeddings,
    )
    model = AutoModelForImageTextToText.from_config(config).eval()
    model.model.language_model.load_state_dict(text.model.state_dict())
    model.lm_head.load_state_dict(text.lm_head.state_dict())
    return model


@torch.no_grad()
def _built(family, seed, **overrides):
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        model = AutoModelForCausalLM.from_config(hybrid_config(family, **overrides))
        for name, parameter in model.named_parameters():
            if name.endswith("A_log"):
                parameter.uniform_(-3, -1)
            elif name.endswith("dt_bias"):
                parameter.uniform_(-1, 0.5)
            elif parameter.dim() == 1:
                parameter += 0.2 * torch.randn_like(parameter)
            else:
                parameter.normal_(std=0.3)
    return model.eval()


_built_once = functools.cache(_built)
