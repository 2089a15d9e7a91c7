"""Turns a step's lessons into a batch, with the targets of a second loss."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import PreTrainedConfig

from read_twice.configuration.base import RecurrentConfig
from read_twice.runtime.labels import IGNORE
from read_twice.studies.records.lessons import Lesson
from read_twice.training.collators import DataCollatorForJRT

HINT = "hint"
MASKED = "masked"
MASKED_SHARE = 0.15  # of the prompt, as in the paper


class LessonCollator:
    """Packs a step into one row for our models, and pads it for a Transformer.

    Args:
        config: the model's.
        second_loss: HINT adds `hints` to the batch, and MASKED the paper's `mlm_targets`.
    """

    def __init__(self, config: PreTrainedConfig, second_loss: str | None) -> None:
        self.config = config
        self.second_loss = second_loss
        self.is_ours = isinstance(config, RecurrentConfig)
        self.collate = DataCollatorForJRT(config, mlm_probability=0, packing=True)

    def __call__(self, steps: list[list[Lesson]]) -> dict[str, Any]:
        lessons = [lesson for step in steps for lesson in step]
        if not self.is_ours:
            return _left_padded(lessons)
        batch = self.collate([{"input_ids": lesson.input_ids, "labels": lesson.labels} for lesson in lessons])
        hints = torch.tensor([[hint for lesson in lessons for hint in lesson.hints]])  # [1, length]
        is_scored = batch["labels"].roll(-1, dims=1) != IGNORE
        if self.second_loss == HINT:
            batch["hints"] = hints
        if self.second_loss == MASKED:
            is_masked = _masked_tokens(batch, hints)
            batch["mlm_targets"] = batch["input_ids"].masked_fill(~is_masked, IGNORE)
            batch["input_ids"] = batch["input_ids"].masked_fill(is_masked, self.config.mask_token_id)
            is_scored |= is_masked
        return batch | {"logits_to_keep": is_scored[0].nonzero()[:, 0]}


def _left_padded(lessons: list[Lesson]) -> dict[str, Any]:
    """The answers then share the last columns, and only those get logits."""

    def padded(rows: list[list[int]], filler: int) -> Tensor:
        return pad_sequence([torch.tensor(row) for row in rows], True, filler, padding_side="left")

    labels = padded([lesson.labels for lesson in lessons], IGNORE)
    first_answer = int((labels != IGNORE).any(0).nonzero()[0])
    kept = labels.shape[1] - first_answer + 1
    return {
        "input_ids": padded([lesson.input_ids for lesson in lessons], 0),
        "attention_mask": padded([[1] * len(lesson.input_ids) for lesson in lessons], 0),
        "labels": labels[:, -kept:],
        "logits_to_keep": kept,
    }


def _masked_tokens(batch: dict[str, Tensor], hints: Tensor) -> Tensor:
    """Flags for a share of each prompt. The value that is asked for is spared, or it could not be answered."""
    generator = torch.Generator().manual_seed(int(batch["input_ids"].sum()))
    is_drawn = torch.rand(hints.shape, generator=generator) < MASKED_SHARE
    return is_drawn & batch["prefix_mask"] & (hints != 1)
