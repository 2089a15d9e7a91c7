"""Pretrains the gate sweep's small models.

A model must copy from its context before it can name a tool that it has never seen. So each block is a few lines,
followed by the same lines in another order.
"""

import random
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from transformers import TrainingArguments

from read_twice.chat.encoding import TextGuard
from read_twice.studies.small_models import new_model
from read_twice.studies.tools.induction import wire_induction
from read_twice.support.checks import require
from read_twice.training.collators import DataCollatorForJRT
from read_twice.training.corpus import TokenizedSet, train_tokenizer
from read_twice.training.muon import Muon
from read_twice.training.run import train

MAX_LINE = 24  # tokens; the rest of a line is left out
NOISE_SHARE = 0.3  # of the lines are random tokens, which only copying predicts


@dataclass(frozen=True)
class Pretraining:
    """`shapes` holds each architecture's config fields, and `training` those of `TrainingArguments`."""

    shapes: dict[str, dict[str, Any]]
    vocab_size: int
    block_size: int
    blocks: int
    training: dict[str, Any]

    def corpus(self, sources: Sequence[Sequence[str]], seed: int) -> tuple[Any, TokenizedSet]:
        """A tokenizer and the blocks. Each line comes from a source drawn at random."""
        require(all(sources), "Pretraining needs text, tools and calls, but one of them is empty.")
        rng, half = random.Random(seed), self.block_size // 2
        drawn = [rng.choice(rng.choice(sources)) for _ in range(self.blocks * (half // MAX_LINE + 2))]
        tokenizer, result = train_tokenizer(drawn, self.vocab_size), TokenizedSet()
        *lines, newline = map(TextGuard(tokenizer).plain, [*drawn, "\n"])
        place = 0
        for _ in range(self.blocks):
            group: list[list[int]] = []
            while (room := half - sum(map(len, group))) > 0:
                is_noise = rng.random() < NOISE_SHARE
                line = rng.choices(range(1, len(tokenizer)), k=12) if is_noise else lines[place % len(lines)]
                group.append(line[: min(MAX_LINE, room) - 1] + newline)
                place += 1
            result.add([token for line in group + rng.sample(group, len(group)) for token in line])
        return tokenizer, result

    def run(
        self, architecture: str, sources: Sequence[Sequence[str]], training: TrainingArguments, checkpoint: str | None
    ) -> None:
        tokenizer, blocks = self.corpus(sources, training.seed)
        ends = {"vocab_size": len(tokenizer), "eos_token_id": tokenizer.eos_token_id}
        model = new_model(architecture, training.seed, **self.shapes[architecture] | ends)
        wire_induction(model)
        # A prefix of under half a block leaves a JRT all the copying to predict.
        collator = DataCollatorForJRT(model.config, self.block_size // 3 if architecture == "jrt" else None, 0.0)

        def collate(features: Any) -> dict[str, Any]:
            batch = collator(features)
            return batch if architecture == "jrt" else {name: batch[name] for name in ("input_ids", "labels")}

        optimizer = Muon(model, training.learning_rate, training.weight_decay)
        parts = {"processing_class": tokenizer, "data_collator": collate, "optimizers": (optimizer, None)}
        train(training, checkpoint, [], model=model, train_dataset=blocks, **parts)
