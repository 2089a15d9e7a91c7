"""For models from pretrain_small.sh: what a training step costs beside the first model's, and what an encoder adds."""

import argparse
import json
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from datasets import load_dataset
from torch.nn import functional as F
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.harness import Phases, in_turns
from read_twice import DataCollatorForJRT
from read_twice.training.corpus import blocks
from read_twice.training.resuming import recorded_settings

BLOCK, BATCH, ROUNDS = 512, 4, 40
Batches = list[list[dict[str, Any]]]


def training_step(model: Any, folder: Path, batches: Batches) -> Callable[[], Phases]:
    """Forward and backward on the next batch, with the recipe that the folder records."""
    flags = recorded_settings(str(folder))
    collator = DataCollatorForJRT(model.config, flags["--prefix-length"], prefix_share=flags["--prefix-share"])
    waiting = iter(batches)

    def step() -> Phases:
        inputs, start = collator(next(waiting)), time.perf_counter()
        loss = model.train()(**inputs).loss
        middle = time.perf_counter()
        loss.backward()
        return Phases(middle - start, time.perf_counter() - middle)

    return step


@torch.no_grad()
def encoder_use(model: Any, batches: Batches) -> dict[str, float]:
    """The perplexity of tokens masked in each block's first half, when the encoder reads that half or one token."""
    collator, found = DataCollatorForJRT(model.config, BLOCK // 2), {}
    for name, prefix in (("masked", BLOCK // 2), ("masked, without the prefix", 1)):
        losses = []
        for batch in map(collator, batches):
            logits = model.eval()(batch["input_ids"], prefix_lengths=[prefix] * BATCH).logits
            losses.append(F.cross_entropy(logits.flatten(0, 1), batch["mlm_targets"].flatten()))
        found[name] = torch.stack(losses).mean().exp().item()
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("validation", help="JSON lines with a `text`")
    parser.add_argument("models", type=Path, nargs="+", help="trained on the same text, so with the same tokenizer")
    args = parser.parse_args()
    texts = load_dataset("json", data_files=args.validation, split="train")["text"]
    rows = [
        {"input_ids": row["input_ids"]} for row in blocks(texts, AutoTokenizer.from_pretrained(args.models[0]), BLOCK)
    ]
    batches = [rows[start : start + BATCH] for start in range(0, len(rows) - BATCH + 1, BATCH)]
    models = {folder: AutoModelForCausalLM.from_pretrained(folder) for folder in args.models}

    steps = {folder: training_step(model, folder, batches) for folder, model in models.items()}
    times = in_turns(steps, min(ROUNDS, len(batches)), budget=float("inf"))
    for folder, model in models.items():
        ratios = [sum(own) / sum(first) for own, first in zip(times[folder], times[args.models[0]], strict=True)]
        use = encoder_use(model, batches) if getattr(model.config, "has_encoder", False) else {}
        print(json.dumps({"model": folder.name, "step": statistics.median(ratios)} | use))


if __name__ == "__main__":
    main()
