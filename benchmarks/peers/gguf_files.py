"""Writes a GatedSSM or a transformers Llama as a float32 GGUF file. Needs the `gguf` package."""

import json
from pathlib import Path
from typing import Any

from torch import Tensor

Contents = tuple[str, dict[str, Any], dict[str, Tensor]]  # the architecture, its settings and its layers' tensors


def _mamba(model: Any) -> Contents:
    config, tensors = model.config, {}
    settings = {
        "context_length": 2**20, "feed_forward_length": 0, "head_count": config.num_heads,
        "layer_norm_rms_eps": config.layer_norm_epsilon, "ssm_conv_kernel": config.conv_kernel,
        "ssm_inner_size": config.expand * config.hidden_size, "ssm_state_size": config.state_size,
        "ssm_time_step_rank": config.num_heads, "ssm_group_count": config.n_groups,
    }  # fmt: skip
    for index, block in enumerate(model.model.layers):
        mixer = block.mixer
        layer = {
            "attn_norm.weight": block.norm.weight,
            "ssm_in.weight": mixer.in_proj.weight,
            "ssm_conv1d.weight": mixer.conv1d.weight[:, 0],
            "ssm_conv1d.bias": mixer.conv1d.bias,
            "ssm_dt.bias": mixer.gate_bias.dt_bias,
            "ssm_a": -mixer.gate_bias.A_log.exp()[:, None],
            "ssm_d": mixer.D[:, None],
            "ssm_norm.weight": mixer.norm.weight.view(config.n_groups, -1),
            "ssm_out.weight": mixer.out_proj.weight,
        }
        tensors |= {f"blk.{index}.{name}": tensor for name, tensor in layer.items()}
    return "mamba2", settings, tensors


def _llama(model: Any) -> Contents:
    config, tensors = model.config, {}
    settings = {
        "context_length": config.max_position_embeddings, "feed_forward_length": config.intermediate_size,
        "head_count": config.num_attention_heads, "head_count_kv": config.num_key_value_heads,
        "layer_norm_rms_eps": config.rms_norm_eps, "rope_dimension_count": config.head_dim,
        "rope_freq_base": config.rope_parameters["rope_theta"],
    }  # fmt: skip

    def paired(weight: Tensor) -> Tensor:
        """transformers rotates the two halves of a head against each other, and llama.cpp its neighbouring rows."""
        return weight.unflatten(0, (-1, 2, config.head_dim // 2)).transpose(1, 2).flatten(0, 2)

    for index, block in enumerate(model.model.layers):
        attention, mlp = block.self_attn, block.mlp
        layer = {
            "attn_norm": block.input_layernorm.weight,
            "attn_q": paired(attention.q_proj.weight),
            "attn_k": paired(attention.k_proj.weight),
            "attn_v": attention.v_proj.weight,
            "attn_output": attention.o_proj.weight,
            "ffn_norm": block.post_attention_layernorm.weight,
            "ffn_gate": mlp.gate_proj.weight,
            "ffn_up": mlp.up_proj.weight,
            "ffn_down": mlp.down_proj.weight,
        }
        tensors |= {f"blk.{index}.{name}.weight": tensor for name, tensor in layer.items()}
    return "llama", settings, tensors


def write_gguf(model: Any, path: Path, tokenizer: Any = None) -> None:
    """A `tokenizer` must be SmolLM2's."""
    import gguf

    config = model.config
    architecture, settings, layers = {"gated_ssm": _mamba, "llama": _llama}[config.model_type](model)
    settings |= {
        "embedding_length": config.hidden_size, "block_count": config.num_hidden_layers,
        "vocab_size": config.vocab_size, "tokenizer_model": "none", "file_type": gguf.LlamaFileType.ALL_F32,
    }  # fmt: skip
    if tokenizer is not None:
        tokens, special = tokenizer.convert_ids_to_tokens(range(config.vocab_size)), tokenizer.added_tokens_decoder
        kinds = gguf.TokenType.NORMAL, gguf.TokenType.CONTROL
        merges = json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"]
        settings |= {
            "tokenizer_model": "gpt2", "tokenizer_pre": "smollm", "token_list": tokens,
            "token_types": [kinds[number in special] for number in range(len(tokens))],
            "token_merges": list(map(" ".join, merges)), "eos_token_id": tokenizer.eos_token_id, "add_bos_token": False,
            "chat_template": tokenizer.chat_template,
        }  # fmt: skip
    tensors = {"token_embd.weight": model.model.embed_tokens.weight, "output_norm.weight": model.model.norm.weight}
    if not config.tie_word_embeddings:
        tensors["output.weight"] = model.lm_head.weight
    writer = gguf.GGUFWriter(path, architecture)
    for name, value in settings.items():
        getattr(writer, f"add_{name}")(value)
    for name, tensor in (tensors | layers).items():
        writer.add_tensor(name, tensor.detach().float().contiguous().numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
