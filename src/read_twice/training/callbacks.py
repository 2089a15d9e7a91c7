"""Callbacks for transformers' Trainer."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle
from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments
from transformers.utils import ModelOutput

from read_twice.modeling_gated_ssm.gates import Indices, give_gates, scale_adapter
from read_twice.modeling_gated_ssm.memory import DecayMeter
from read_twice.modeling_gated_ssm.scaling import find_gates, set_scales
from read_twice.runtime.pretrained import adapters_at_work
from read_twice.support.checks import require, require_positive
from read_twice.training.collators import DataCollatorForJRT


def _report(state: TrainerState, logs: dict[str, float], values: dict[str, float]) -> None:
    """Trainer has copied `logs` into its history by the time callbacks see it."""
    logs.update(values)
    state.log_history[-1].update(values)


class JRTCallback(TrainerCallback):
    """Logs `ntp_loss` and `mlm_loss`, and has the collator draw new prefixes and masks in each epoch.

    Args:
        collator: the run's collator. Without it, every epoch draws the same prefixes and masks.
    """

    def __init__(self, collator: DataCollatorForJRT | None = None) -> None:
        self.collator = collator
        self.parts: dict[bool, list[torch.Tensor]] = {True: [], False: []}  # by whether the model was training
        self.handle: RemovableHandle | None = None

    def on_init_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, model: nn.Module, **kwargs: Any
    ) -> None:
        """Starts collecting the losses, so that `evaluate` logs them without any training."""
        self._watch(model)

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, model: nn.Module, **kwargs: Any
    ) -> None:
        """Watches the model that is about to train, in case Trainer has made a new one."""
        self._watch(model)

    def _watch(self, model: nn.Module) -> None:
        if self.handle is not None:
            self.handle.remove()
        self.handle = model.register_forward_hook(self._collect)

    def _collect(self, model: nn.Module, inputs: tuple[torch.Tensor, ...], output: ModelOutput) -> None:
        if getattr(output, "mlm_loss", None) is not None:
            self.parts[model.training].append(torch.stack([output.ntp_loss, output.mlm_loss]))

    def on_epoch_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        """Tells the collator the epoch."""
        if self.collator is not None:
            self.collator.epoch = int((state.epoch or 0) + 1e-9)

    def on_log(
        self,
        args: TrainingArguments,
        state: TrainerState,
        control: TrainerControl,
        logs: dict[str, float],
        **kwargs: Any,
    ) -> None:
        """Adds the means of both parts since the last log, beside a training or an evaluation loss."""
        for key in [key for key in logs if key.endswith("loss") and key != "train_loss"]:
            if parts := self.parts[key == "loss"]:
                ntp, mlm = torch.stack([part.cpu() for part in parts]).unbind(1)  # from any replica's device
                losses = {"ntp_loss": ntp, "mlm_loss": mlm[mlm != 0]}  # a batch without masked tokens has no such loss
                means = {key[:-4] + name: each.mean().item() for name, each in losses.items() if len(each)}
                _report(state, logs, means)
                parts.clear()


class DecayScheduleCallback(TrainerCallback):
    """Moves the decay scale of Mamba-2 or Gated DeltaNet layers during training, on top of what the gates learn.

    The scale goes geometrically from `start` to `end`. Scales are absolute: what `config.decay_scales` records.
    Under a GatedSSM's adapter, only that adapter's copies of the gates move, and the config is left as it is.

    Args:
        start: the first scale, or a function from progress, 0 to 1, to the scale, which then replaces `end` too.
        end: the last scale.
        fraction: the share of the steps over which the scale moves. It is held afterwards.
        layers: the index or indices of the layers to move; by default all that have gates.
        heads: likewise, of the heads in those layers.
    """

    def __init__(
        self,
        start: float | Callable[[float], float],
        end: float = 1.0,
        fraction: float = 1.0,
        layers: Indices = None,
        heads: Indices = None,
    ) -> None:
        for name, value in (("start", 1 if callable(start) else start), ("end", end), ("fraction", fraction)):
            require_positive(name, value)
        require(fraction <= 1, f"`fraction` is a share of the steps, so it must be at most 1, not {fraction}.")
        self.start = start
        self.end = end
        self.fraction = fraction
        self.layers = layers
        self.heads = heads

    def _scale(self, state: TrainerState) -> float:
        progress = min(1.0, state.global_step / (state.max_steps * self.fraction))
        if callable(self.start):
            require_positive("scale", scale := self.start(progress))
            return scale
        return math.pow(self.start, 1 - progress) * math.pow(self.end, progress)

    def _scales(self, state: TrainerState) -> torch.Tensor:
        return self.gates.recorded_scales().masked_fill(self.chosen, self._scale(state))

    def on_init_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, model: nn.Module, **kwargs: Any
    ) -> None:
        """Gives an adapter its gates before Trainer loads a checkpoint that has them."""
        gates = find_gates(model)
        if gates.go_with_adapters and (adapters := adapters_at_work(gates.model)):
            give_gates(gates.model, adapters[:1])

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, model: nn.Module, **kwargs: Any
    ) -> None:
        """Sets the first scale, or takes up that of a resumed run."""
        self.gates = find_gates(model)
        self.chosen = self.gates.select(self.layers, self.heads)
        self.adapter = next(iter(adapters_at_work(self.gates.model)), None)
        self.in_force = self._scales(state) if state.global_step else self.gates.recorded_scales()
        if state.global_step and self.adapter is None:  # Trainer restores the gates, but not the config
            self.gates.config.decay_scales = self.in_force.tolist()
        self.on_step_end(args, state, control)

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any) -> None:
        """Moves the gates to this step's scale."""
        scales = self._scales(state)
        if self.adapter is not None and self.gates.go_with_adapters:
            scale_adapter(self.gates.model, self.adapter, scales / self.in_force)
        else:
            set_scales(self.gates, scales)
        self.in_force = scales

    def on_log(
        self,
        args: TrainingArguments,
        state: TrainerState,
        control: TrainerControl,
        logs: dict[str, float],
        **kwargs: Any,
    ) -> None:
        """Adds `decay_scale` beside a training loss."""
        if "loss" in logs:
            _report(state, logs, {"decay_scale": self._scale(state)})


class MemoryLengthCallback(TrainerCallback):
    """Logs the memory lengths of a model's gated heads on this process's training batches since the last log.

    Args:
        per_head: also logs every head, as `memory_length_layer0_head0` and so on.

    Attributes:
        history: for each logged step, the whole table, [gated layers, heads].
    """

    def __init__(self, per_head: bool = False) -> None:
        self.per_head = per_head
        self.history: dict[int, torch.Tensor] = {}

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, model: nn.Module, **kwargs: Any
    ) -> None:
        """Starts measuring."""
        self.meter = DecayMeter(model, training_only=True)

    def on_train_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        """Removes the hooks that measure."""
        self.meter.close()

    def on_log(
        self,
        args: TrainingArguments,
        state: TrainerState,
        control: TrainerControl,
        logs: dict[str, float],
        **kwargs: Any,
    ) -> None:
        """Adds `memory_length_min`, `_median` and `_max` beside a training loss."""
        if "loss" not in logs or not self.meter.totals:
            return
        table = self.history[state.global_step] = self.meter.read()
        values = {"min": table.min(), "median": table.quantile(0.5), "max": table.max()}
        if self.per_head:
            rows = zip(self.meter.layers, table, strict=True)
            values |= {f"layer{layer}_head{head}": value for layer, row in rows for head, value in enumerate(row)}
        _report(state, logs, {f"memory_length_{name}": float(value) for name, value in values.items()})
