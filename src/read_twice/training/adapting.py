"""Puts a model under the LoRA that a command trains, with or without its gates."""

from typing import Any

import torch
from transformers import PreTrainedModel, TrainerCallback, TrainerControl, TrainingArguments

from read_twice.configuration.base import RecurrentConfig
from read_twice.gates.finder import Gates, find_gates, has_gates
from read_twice.gates.scaling import keeper_of
from read_twice.support.checks import require
from read_twice.training.job import Job
from read_twice.training.run import with_lora, with_lora_on_projections


def require_trainable_gates(model: PreTrainedModel, job: Job, lora_rank: int | None) -> None:
    require(
        lora_rank and has_gates(model),
        "--train-gates needs --lora and a model with gates; without --lora, everything trains.",
    )
    require(
        find_gates(model).is_ours or job.decay_schedule is None,
        "A hybrid's trained gates are kept as its decay scales, which --decay-schedule would overwrite. Drop one flag.",
    )


def adapted(
    model: PreTrainedModel, rank: int | None, train_gates: bool, names_targets: bool = False
) -> tuple[Any, list[TrainerCallback]]:
    """The model to train, and the callbacks that it needs. Our models know their targets, unless `names_targets`."""
    adapt = with_lora if isinstance(model.config, RecurrentConfig) and not names_targets else with_lora_on_projections
    if not train_gates or find_gates(model).is_ours:
        return adapt(model, rank, modules_to_save=["gate_bias"] if train_gates else None), []
    keeper_of(find_gates(model))
    wrapped = adapt(model, rank)
    return wrapped, [TrainedGatesCallback(find_gates(wrapped))]


class TrainedGatesCallback(TrainerCallback):
    """Trains a hybrid's `A_log` beside an adapter. PEFT cannot save it, but a change to it is a decay scale.

    `dt_bias` has no such place, and stays as it is. The adapter on the input projection moves the steps.
    """

    def __init__(self, gates: Gates) -> None:
        self.gates, self.logs = gates, [holders[0].A_log.requires_grad_(True) for holders in gates.holders()]
        keeper_of(gates)._leave_changes_to_the_adapter()
        self.unscaled = self._table() - gates.recorded_scales().log()

    def _table(self) -> torch.Tensor:
        """[gated layers, heads]"""
        return torch.stack([log.detach().to("cpu", torch.float64) for log in self.logs])

    def on_step_end(self, args: TrainingArguments, state: Any, control: TrainerControl, **kwargs: Any) -> None:
        self.gates.config.decay_scales = (self._table() - self.unscaled).exp().tolist()
