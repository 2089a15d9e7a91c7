"""Checks the route to llama.cpp: `convert --to`, llama.cpp's own converter, and then its logits beside ours.

PREFIX is a build from build_llama_cpp.py, which is made if it is absent.
"""

import argparse
import tempfile
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig

from benchmarks.peers.build_llama_cpp import build
from benchmarks.peers.llama_cpp import LlamaCpp
from read_twice import GatedSSMConfig, GatedSSMForCausalLM
from read_twice.conversion.export import export, ignored_elsewhere, own_format

TOLERANCE = 5e-3  # of the largest logit; its keys and values have 16 bits
COMMON = {"vocab_size": 512, "hidden_size": 64, "num_hidden_layers": 2, "initializer_range": 0.15}
MAMBA2 = COMMON | {"num_heads": 4, "state_size": 16}
HYBRID = COMMON | {"num_attention_heads": 2, "num_key_value_heads": 1, "intermediate_size": 96}
MAMBA = HYBRID | {"mamba_n_heads": 4, "mamba_d_state": 16, "mamba_n_groups": 1}
LAYERS = ["linear_attention", "full_attention"]
CASES: dict[str, dict[str, Any]] = {
    "Mamba-2, one group, tied": MAMBA2 | {"n_groups": 1, "tie_word_embeddings": True},
    "Mamba-2, four groups, odd vocabulary": MAMBA2 | {"n_groups": 4, "tie_word_embeddings": False, "vocab_size": 509},
    "Mamba-2, no bias in the convolution": MAMBA2 | {"n_groups": 2, "use_conv_bias": False},
    "Qwen3.5": HYBRID | {
        "model_type": "qwen3_5_text", "layer_types": LAYERS, "head_dim": 256, "linear_num_key_heads": 2,
        "linear_num_value_heads": 4, "linear_key_head_dim": 16, "linear_value_head_dim": 16,
    },
    "Granite 4.0-H": MAMBA | {
        "model_type": "granitemoehybrid", "layer_types": LAYERS, "num_local_experts": 0, "num_experts_per_tok": 0,
        "shared_intermediate_size": 96, "position_embedding_type": "nope", "residual_multiplier": 0.7,
        "embedding_multiplier": 2.0, "logits_scaling": 1.5, "attention_multiplier": 0.1,
    },
    "Nemotron-H": HYBRID | {
        "model_type": "nemotron_h", "num_hidden_layers": 3, "layers_block_type": [*LAYERS, "mlp"], "head_dim": 32,
        "mamba_num_heads": 4, "mamba_head_dim": 48, "n_groups": 2, "ssm_state_size": 16,
    },
    "Falcon-H1": MAMBA | {
        "model_type": "falcon_h1", "mamba_d_ssm": 96, "mamba_norm_before_gate": False, "key_multiplier": 0.6,
        "ssm_in_multiplier": 1.25, "ssm_out_multiplier": 0.8, "ssm_multipliers": [0.9, 1.1, 0.8, 1.2, 0.6],
        "mlp_multipliers": [0.7, 1.3], "embedding_multiplier": 1.4, "lm_head_multiplier": 0.6,
    },
    "Bamba": MAMBA | {"model_type": "bamba", "attn_layer_indices": [1]},
}  # fmt: skip


@torch.no_grad()
def random_model(fields: dict[str, Any]) -> GatedSSMForCausalLM:
    """Norms, biases and skips are moved off their starting values, so that a misplaced one shows.

    A hybrid's config is spelled as transformers saves it, which llama.cpp's converter would not take.
    """
    if "model_type" in fields:
        fields = AutoConfig.for_model(**fields).to_dict()
    model = GatedSSMForCausalLM(GatedSSMConfig.from_dict(fields)).eval()
    for name, parameter in model.named_parameters():
        if name.endswith((".bias", "norm.weight", ".D")):
            parameter += 0.2 * torch.randn_like(parameter)
    return model


def gap(found: torch.Tensor, expected: torch.Tensor) -> float:
    return float((found - expected).abs().max() / expected.abs().max())


@torch.no_grad()
def check(fields: dict[str, Any], llama: LlamaCpp, folder: Path) -> tuple[float, float]:
    """How far llama.cpp's logits are from those of a model with a decay scale, and from its logits without one."""
    model = random_model(fields)
    ids = torch.randint(model.config.vocab_size, (1, 300))
    unscaled = model(ids).logits[0, -1]
    model.scale_decay(0.05)
    export(model, own_format(model.config), folder)
    theirs = llama.logits(llama.convert(folder, folder / "model.gguf"), ids)
    return gap(theirs, model(ids).logits[0, -1]), gap(theirs, unscaled)


def main(prefix: Path) -> None:
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as work:
        llama = LlamaCpp(build(prefix), Path(work))
        failed = False
        for index, (name, fields) in enumerate(CASES.items()):
            scaled, unscaled = check(fields, llama, Path(work) / str(index))
            print(f"{name}: differs by {scaled:.1e} of the largest logit; without the decay scale, by {unscaled:.1e}")
            is_refused = bool(ignored_elsewhere(random_model(fields)))  # by `convert`, so they should differ
            failed |= scaled <= TOLERANCE if is_refused else not scaled <= TOLERANCE < unscaled
    if failed:
        raise SystemExit(f"llama.cpp must be within {TOLERANCE} of the scaled model, and further from the other.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prefix", metavar="PREFIX", type=Path)
    main(parser.parse_args().prefix)
