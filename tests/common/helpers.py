"""Tiny models, tokenizers and comparisons that the tests share."""

import functools
import os
from pathlib import Path

import pytest
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, PreTrainedTokenizerFast

from read_twice import GatedSSMConfig, GatedSSMForCausalLM, JRTConfig, JRTForCausalLM

ROOT = Path(__file__).parents[2]
FIXTURES = ROOT / "tests" / "fixtures"
KINDS = ["jrt", "based", "ssm", "hybrid", "converted", "mixed"]
GROWING_KINDS = ["converted", "mixed"]
VOCABULARY = 64
CPU_BACKENDS, TRITON = ["reference", "torch", "cpu"], pytest.param("triton", marks=pytest.mark.triton)
CHAT_TEMPLATE = (
    "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)
# A GatedSSM with every kind of layer that the published hybrids have, and most of their options.
MIXED = {
    "num_hidden_layers": 3, "layer_types": ["gated_delta", "mlp", "parallel"], "expand": None, "num_heads": 4,
    "head_dim": 6, "n_groups": 2, "state_size": 5, "gate_offset": -2.0, "intermediate_size": 20,
    "mlp_type": "fused_swiglu", "zero_centered_norm": True, "num_attention_heads": 4, "num_key_value_heads": 2,
    "attention_head_dim": 6, "attention_output_gate": True, "use_qk_norm": True, "partial_rotary_factor": 0.7,
    "attention_multiplier": 0.3, "embedding_multiplier": 1.5, "logit_scale": 0.8, "residual_multiplier": 0.9,
    "ssm_in_multiplier": 1.2, "attention_out_multiplier": 0.7, "ssm_multipliers": [0.9, 1.1, 0.8, 1.2, 0.6],
}  # fmt: skip


def tiny_config(kind, **overrides):
    """Odd sizes, large weights and slow forgetting, so that a wrong state shows in the logits."""
    shared = {"vocab_size": VOCABULARY, "hidden_size": 24, "initializer_range": 0.3, "tie_word_embeddings": False}
    if kind == "ssm":
        own = {"num_hidden_layers": 2, "num_heads": 6, "n_groups": 2, "state_size": 5, "gate_offset": -2.0}
        return GatedSSMConfig(**shared | own | overrides)
    if kind == "mixed":
        return GatedSSMConfig(**shared | MIXED | overrides)
    own = {"num_hidden_layers": 4, "num_attention_heads": 3, "feature_dim": 3, "sliding_window": 5}
    if kind == "jrt":
        own |= {"encoder_length": 12, "prefix_pad_token_id": 1}
    elif kind == "hybrid":
        own |= {"encoder_length": 12, "prefix_pad_token_id": 1, "num_sink_tokens": 2, "num_hidden_layers": 2}
        own |= {"layer_types": ["hybrid_attention"] * 2, "num_attention_heads": 4, "num_key_value_heads": 2}
        own["layer_overrides"] = [{"sliding_window": 2}, {"use_linear_branch": False}]
    elif kind == "converted":
        own |= {"num_hidden_layers": 2, "layer_types": ["full_attention", "sliding_attention"], "use_qk_norm": True}
        own |= {"num_attention_heads": 4, "num_key_value_heads": 2}
    else:
        own |= {"use_encoder": False, "linear_log_decay": [-0.3, -0.1, -0.01]}
    return JRTConfig(**shared | own | overrides)


def tiny(kind, seed=0, **overrides):
    torch.manual_seed(seed)
    model = (GatedSSMForCausalLM if kind in ("ssm", "mixed") else JRTForCausalLM)(tiny_config(kind, **overrides))
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if name.endswith((".bias", "norm.weight", ".D")):
                parameter += 0.2 * torch.randn_like(parameter)
    return model.eval()


def tiny_teacher(kind, seed=0, **overrides):
    torch.manual_seed(seed)
    sizes = {"vocab_size": VOCABULARY, "hidden_size": 24, "intermediate_size": 20, "num_hidden_layers": 3}
    rest = {"num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.3, "eos_token_id": None}
    teacher = AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **sizes | rest | overrides))
    for name, parameter in teacher.requires_grad_(False).named_parameters():
        if name.endswith((".bias", "norm.weight")):
            parameter += 0.2 * torch.randn_like(parameter)
    return teacher.eval()


@functools.cache
def load_fixture(name):
    model_class = GatedSSMForCausalLM if name.startswith("mamba") else JRTForCausalLM
    return model_class.from_pretrained(FIXTURES / name, dtype=torch.float32)


def tokens(*shape, seed=1):
    return torch.randint(2, VOCABULARY - 2, shape, generator=torch.Generator().manual_seed(seed))


def close(found, expected, tolerance=1e-4):
    """Equal to within `tolerance` of the largest expected value."""
    scale = max(float(expected.detach().abs().max()), 1e-3) if expected.numel() else 1.0
    torch.testing.assert_close(found, expected, atol=tolerance * scale, rtol=0)


def byte_tokenizer(chat=False):
    """One token for each byte, then <|start|>, <|end|> and <|pad|>."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({letter: index for index, letter in enumerate(alphabet)}, []))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    backend.add_special_tokens(["<|start|>", "<|end|>", "<|pad|>"])
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<|end|>", pad_token="<|pad|>")
    tokenizer.chat_template = CHAT_TEMPLATE if chat else None
    return tokenizer


def text_model(kind, **overrides):
    """A tiny model for `byte_tokenizer`."""
    return tiny(kind, **{"vocab_size": 264, "unpadded_vocab_size": 259, "eos_token_id": 257} | overrides)


def folder_of_all_workers(tmp_path_factory):
    """For what is slow to make, so that only the first of xdist's workers makes it."""
    own = tmp_path_factory.getbasetemp()
    return own.parent if "PYTEST_XDIST_WORKER" in os.environ else own


def shared_file(name):
    path = ROOT.parent / "shared" / name
    if not path.exists():
        pytest.skip(f"needs the third-party data in ../shared/{name}")
    return path


@functools.cache
def hub_tokenizer(name):
    try:
        return AutoTokenizer.from_pretrained(name)
    except OSError:
        pytest.skip(f"the tokenizer {name} could not be downloaded")
