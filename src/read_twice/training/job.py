"""What every kind of training run is given: its data, Trainer's arguments, and what to do with the gates."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from transformers import PreTrainedModel, TrainerCallback, TrainingArguments

from read_twice.modeling_gated_ssm.scaling import SUPPORTED, has_gates, scale_decay
from read_twice.support.checks import require
from read_twice.text.records import Sources
from read_twice.training.callbacks import DecayScheduleCallback, MemoryLengthCallback


@dataclass(frozen=True)
class TrainingJob:
    """The settings that pretraining and fine-tuning share.

    Args:
        training: Trainer's arguments.
        data: the records to train on.
        held_out: records that are scored when training ends.
        checkpoint: a folder to resume from.
        packing: joins each batch into one row instead of padding it.
        decay_scale: scales the gates' decay before training.
        decay_schedule: the scales at the start and at the end, to move the gates' decay during training.
        flags: those of the command that shape the result. With them the run is recorded, and resumes only as itself.
    """

    training: TrainingArguments
    data: Sources
    held_out: Sources | None = None
    checkpoint: str | None = None
    packing: bool = False
    decay_scale: float | None = None
    decay_schedule: Sequence[float] | None = None
    flags: Mapping[str, Any] | None = None

    def prepare_gates(self, model: PreTrainedModel) -> list[TrainerCallback]:
        """Applies `decay_scale`, and returns the callbacks of a model with gates. Other models have none."""
        is_scaled = self.decay_scale is not None
        is_scheduled = self.decay_schedule is not None
        if not has_gates(model):
            require(not (is_scaled or is_scheduled), f"--decay-scale and --decay-schedule need {SUPPORTED}.")
            return []
        require(not (is_scaled and is_scheduled), "Pass --decay-scale or --decay-schedule, not both.")
        if self.decay_scale is not None:
            scale_decay(model, self.decay_scale)
        callbacks: list[TrainerCallback] = [MemoryLengthCallback()]
        if self.decay_schedule is not None:
            start, end = self.decay_schedule
            callbacks.append(DecayScheduleCallback(start, end))
        return callbacks
