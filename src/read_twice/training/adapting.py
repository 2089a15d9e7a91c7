"""Puts a model under the LoRA that a command trains, with or without its gates."""

from typing import Any

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import PreTrainedModel, TrainerCallback, TrainerControl, TrainingArguments

from read_twice.modeling_gated_ssm.gates import adapter_gates, give_gates
from read_twice.modeling_gated_ssm.scaling import Gates, find_gates, has_gates
from read_twice.support.checks import require
from read_twice.training.job import TrainingJob

LEFT_OUT = {  # by model type, the projections that cannot have an adapter
    **dict.fromkeys(
        ("falcon_h1", "mamba2", "nemotron_h"), r".*\.out_proj"
    ),  # PEFT refuses these on transformers' class
    "zamba2": r".*\.shared_transformer\..*",  # layers share these weights, so merging would give each all the updates
}


def with_lora_on_projections(model: PreTrainedModel, rank: int | None) -> PreTrainedModel | PeftModel:
    """The model under an adapter on every projection that can have one, or as it is for None.

    A model that already has its adapter keeps it, to be trained further.
    """
    if rank is None:
        return model
    if isinstance(model, PeftModel):
        config = model.active_peft_config
        cure = "For a new adapter, merge this one first: `read-twice convert ADAPTER DST`."
        require(isinstance(config, LoraConfig), f"--lora trains an adapter further only if it is a LoRA. {cure}")
        require(
            config.r == rank, f"The adapter has rank {config.r}; pass --lora {config.r} to train it further. {cure}"
        )
        return model
    config = LoraConfig(
        task_type="CAUSAL_LM",
        r=rank,
        lora_alpha=2 * rank,
        target_modules="all-linear",
        exclude_modules=LEFT_OUT.get(getattr(model.config, "family", None) or model.config.model_type),
        target_parameters=_stacked_experts(model) or None,
    )
    return get_peft_model(model, config)


def _stacked_experts(model: PreTrainedModel) -> list[str]:
    """The ends of the names of the projections that are one parameter for all experts, and so no `nn.Linear`."""
    names = (name for name, weight in model.named_parameters() if weight.dim() == 3 and ".experts." in name)
    return sorted({name[name.index(".experts.") + 1 :] for name in names})


def require_trainable_gates(model: PreTrainedModel, job: TrainingJob, lora_rank: int | None) -> None:
    require(
        lora_rank and has_gates(model),
        "--train-gates needs --lora and a model with gates; without --lora, everything trains.",
    )
    require(
        find_gates(model).go_with_adapters or job.decay_schedule is None,
        "A hybrid's trained gates are kept as its decay scales, which --decay-schedule would overwrite. Drop one flag.",
    )


def adapted(
    model: PreTrainedModel, job: TrainingJob, rank: int | None, train_gates: bool
) -> tuple[Any, list[TrainerCallback]]:
    """The model to train, and the callbacks that it needs."""
    model = with_lora_on_projections(model, rank)
    if rank is None or not has_gates(model):
        return model, []
    gates = find_gates(model)
    if not gates.go_with_adapters:
        return model, [TrainedGatesCallback(gates)] if train_gates else []
    if train_gates or job.decay_scale is not None or job.decay_schedule is not None:
        give_gates(gates.model, [model.active_adapter])
    for gate in adapter_gates(gates.backbone, model.active_adapter):
        gate.requires_grad_(train_gates)
    return model, []


class TrainedGatesCallback(TrainerCallback):
    """Trains a hybrid's `A_log` beside an adapter. The change is recorded as its decay scales.

    `dt_bias` stays as it is. The adapter on the input projection moves the steps.
    """

    def __init__(self, gates: Gates) -> None:
        self.gates = gates
        self.logs = [holders[0].A_log.requires_grad_(True) for holders in gates.holders()]
        self.unscaled = self._table() - gates.recorded_scales().log()

    def _table(self) -> torch.Tensor:
        """[gated layers, heads]"""
        return torch.stack([log.detach().to("cpu", torch.float64) for log in self.logs])

    def on_step_end(self, args: TrainingArguments, state: Any, control: TrainerControl, **kwargs: Any) -> None:
        self.gates.config.decay_scales = (self._table() - self.unscaled).exp().tolist()
