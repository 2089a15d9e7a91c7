"""`use_fast_kernels` beside stock transformers, on random weights at two published shapes.

    python -m benchmarks.speed.hybrids [--results FILE]

Each model keeps its widths and its mix of layers, but only a share of the layers and the same share of the vocabulary.
Cases that the file already holds are skipped.
"""

import argparse
import copy
import time
from functools import partial
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoConfig, AutoModelForCausalLM, logging

from benchmarks.harness import Harness, require_agreement
from read_twice import use_fast_kernels

LENGTH, STEPS, RANK = 1024, 16, 16
CHUNKS = (32, 64, 128)  # stock tries each
MODELS = {
    "granite-4.0-h-350m, 8 of 32 layers": {
        "model_type": "granitemoehybrid", "num_hidden_layers": 8, "vocab_size": 100352 // 4, "hidden_size": 768,
        "layer_types": ["linear_attention"] * 5 + ["full_attention"] + ["linear_attention"] * 2,
        "shared_intermediate_size": 2048, "num_local_experts": 0, "num_experts_per_tok": 0, "num_attention_heads": 12,
        "num_key_value_heads": 4, "mamba_n_heads": 48, "mamba_d_state": 128, "tie_word_embeddings": True,
    },
    "Falcon-H1-0.5B, 4 of 36 layers": {
        "model_type": "falcon_h1", "num_hidden_layers": 4, "vocab_size": 32784 // 9, "hidden_size": 1024,
        "intermediate_size": 2048, "num_attention_heads": 8, "num_key_value_heads": 2, "head_dim": 64,
        "mamba_d_ssm": 1536, "mamba_n_heads": 24, "mamba_d_state": 128,
    },
}  # fmt: skip


def build(fields: dict[str, Any]) -> tuple[Any, Any]:
    """Stock and ours, each with weights of its own."""
    torch.manual_seed(0)
    stock = AutoModelForCausalLM.from_config(AutoConfig.for_model(**fields, eos_token_id=None)).eval()
    return stock, use_fast_kernels(copy.deepcopy(stock))


def in_chunks(model: Any, size: int) -> Any:
    for module in model.modules():
        if hasattr(module, "chunk_size"):
            module.chunk_size = size
    return model


@torch.no_grad()
def prefill(model: Any, ids: torch.Tensor, chunk: int = 64) -> Any:
    return in_chunks(model, chunk)(ids, use_cache=True, logits_to_keep=1)


@torch.no_grad()
def decode_seconds(model: Any, ids: torch.Tensor, cache: Any) -> float:
    """For one token, after those in a copy of the cache."""
    cache, start = copy.deepcopy(cache), time.perf_counter()
    for token in ids[:, :STEPS].split(1, dim=1):
        model(token, cache=cache)
    return (time.perf_counter() - start) / STEPS


def lora_step(model: Any, ids: torch.Tensor, chunk: int = 64) -> torch.Tensor:
    loss = in_chunks(model, chunk)(ids, labels=ids, use_cache=False).loss
    loss.backward()
    model.zero_grad()
    return loss.detach()


def with_lora(model: Any) -> Any:
    """On every projection that PEFT accepts in both families."""
    targets = r".*\.(in_proj|[qkvo]_proj|(gate|up|down)_proj|(in|out)put_linear)"
    return get_peft_model(copy.deepcopy(model), LoraConfig(r=RANK, target_modules=targets)).train()


def compare(bench: Harness, work: Any, stock: Any, ours: Any, ids: torch.Tensor, rounds: int) -> None:
    contenders = {f"stock, chunks of {size}": partial(work, stock, ids, size) for size in CHUNKS}
    bench.compare({"ours": partial(work, ours, ids)} | contenders, rounds=rounds, budget=60)


def decode(bench: Harness, models: dict[str, Any], ids: torch.Tensor) -> None:
    with torch.no_grad():  # one cache serves both, since ours is transformers' own
        cache = prefill(models["ours"], ids).cache
        stock, ours = (model(ids[:, :1], cache=copy.deepcopy(cache)).logits for model in models.values())
    require_agreement("stock", stock, ours, 1e-3 if ours.dtype == torch.float32 else 5e-2)
    rounds = [{name: decode_seconds(model, ids, cache) for name, model in models.items()} for _ in range(4)]
    bench.record({name: [times[name] for times in rounds] for name in models})


def measure(bench: Harness, name: str) -> None:
    stock, ours = build(MODELS[name])
    ids = torch.randint(stock.config.vocab_size, (1, LENGTH))
    require_agreement("stock", prefill(stock, ids[:, :70]).logits, prefill(ours, ids[:, :70]).logits, 1e-3)
    wants = partial(bench.wants, model=name, length=LENGTH)
    if wants(work="prefill"):
        compare(bench, prefill, stock, ours, ids, rounds=2)
    if wants(work="decode"):
        decode(bench, {"stock": stock, "ours": ours}, ids)
    if wants(work="LoRA step"):
        adapted = with_lora(stock), with_lora(ours)
        require_agreement("stock's loss", *(lora_step(model, ids[:, :70]) for model in adapted), 1e-3)
        compare(bench, lora_step, *adapted, ids, rounds=1)
    if wants(work="decode, bfloat16"):
        decode(bench, {"stock": stock.bfloat16(), "ours": ours.bfloat16()}, ids)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--results", type=Path, default=Path(__file__).parents[1] / "results" / "hybrids.jsonl")
    torch.set_num_threads(1)
    logging.set_verbosity_error()
    bench = Harness(parser.parse_args().results, torch.device("cpu"))
    for name in MODELS:
        measure(bench, name)


if __name__ == "__main__":
    main()
