"""Checks the route to llama.cpp: `convert --to mamba2`, llama.cpp's own converter, and then its logits beside ours.

PREFIX is a build from build_llama_cpp.py, which is made if it is absent. GPT-2's tokenizer is downloaded.
"""

import argparse
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
from transformers import AutoTokenizer

from benchmarks.peers.build_llama_cpp import build
from benchmarks.peers.llama_cpp import LlamaCpp, run
from read_twice import GatedSSMConfig, GatedSSMForCausalLM
from read_twice.conversion.convert import convert

TOKENIZER = "openai-community/gpt2"  # the converter takes only tokenizers that it knows
TOLERANCE = 1e-4  # of the largest logit
SHAPE = {"hidden_size": 64, "num_hidden_layers": 2, "num_heads": 4, "state_size": 16, "initializer_range": 0.3}
CASES: dict[str, dict[str, Any]] = {
    "one group, tied, padded vocabulary": {"n_groups": 1, "tie_word_embeddings": True, "vocab_size": 50288},
    "four groups, untied, odd vocabulary": {"n_groups": 4, "tie_word_embeddings": False, "vocab_size": 50257},
    "no bias in the convolution": {"n_groups": 2, "use_conv_bias": False, "vocab_size": 50288},
}


def random_model(fields: dict[str, Any]) -> GatedSSMForCausalLM:
    """Norms, biases and skips are moved off their starting values, so that a misplaced one shows."""
    model = GatedSSMForCausalLM(GatedSSMConfig(**SHAPE | fields)).eval()
    for name, parameter in model.named_parameters():
        if name.endswith((".bias", "norm.weight", ".D")):
            parameter += 0.2 * torch.randn_like(parameter)
    return model


def exported(model: GatedSSMForCausalLM, converter: Path, folder: Path) -> Path:
    model.save_pretrained(folder / "ours")
    convert(str(folder / "ours"), folder / "mamba2", to="mamba2", tokenizer=TOKENIZER)
    run(sys.executable, converter, folder / "mamba2", "--outfile", folder / "model.gguf", "--outtype", "f32")
    return folder / "model.gguf"


def gap(found: torch.Tensor, expected: torch.Tensor) -> float:
    return float((found - expected).abs().max() / expected.abs().max())


@torch.no_grad()
def check(fields: dict[str, Any], converter: Path, probe: Path, folder: Path) -> tuple[float, float]:
    """How far llama.cpp's logits are from those of a model with a decay scale, and from its logits without one."""
    model = random_model(fields)
    ids = torch.randint(len(AutoTokenizer.from_pretrained(TOKENIZER)), (1, 300))
    unscaled = model(ids).logits[0, -1]
    model.scale_decay(0.05, layers=[1])
    printed = run(probe, exported(model, converter, folder), *ids[0].tolist())
    theirs = torch.tensor([float(value) for value in printed.split()])
    return gap(theirs, model(ids).logits[0, -1]), gap(theirs, unscaled)


def main(prefix: Path) -> None:
    (converter,) = build(prefix).glob("source/*/vendor/llama.cpp/convert_hf_to_gguf.py")
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as work:
        probe, failed = LlamaCpp(prefix, Path(work)).probe, False
        for index, (name, fields) in enumerate(CASES.items()):
            scaled, unscaled = check(fields, converter, probe, Path(work) / str(index))
            print(f"{name}: differs by {scaled:.1e} of the largest logit; without the decay scale, by {unscaled:.1e}")
            failed |= not scaled <= TOLERANCE < unscaled
    if failed:
        raise SystemExit(f"llama.cpp must be within {TOLERANCE} of the scaled model, and further from the other.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prefix", metavar="PREFIX", type=Path)
    main(parser.parse_args().prefix)
