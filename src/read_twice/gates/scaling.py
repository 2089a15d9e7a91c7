"""Scales the decay of any model's gates, and has its adapters carry the scale."""

from typing import Any

import torch
from torch import Tensor, nn

from read_twice.gates.finder import Gates, find_gates
from read_twice.hub.adapters import NAME, SettingsKeeper, adapters_at_work
from read_twice.modeling_gated_ssm.gates import (
    Indices,
    ScaleSettings,
    differs_from_stored,
    move_gates,
    scaling_base_and_active_adapter,
)
from read_twice.support.checks import require, require_positive

KEEPER = "read_twice"  # part of the record's key, so PEFT names this package when it meets a record that it cannot use


def scale_decay(model: nn.Module, scale: float, layers: Indices = None, heads: Indices = None) -> None:
    """Multiplies the decay rate of the chosen layers and heads by `scale`, in place: A_log += log(scale).

    Calls compound, and `config.decay_scales` records the product, with a row for each layer that has gates. Under PEFT
    it scales the base and the active adapter, and an adapter is saved with its scale.

    Args:
        model: a GatedSSM, or any transformers model with Mamba-2 or Gated DeltaNet layers, or a wrapper around one.
        scale: a positive number. Below 1 the model forgets more slowly.
        layers: one index or several, counting all of the model's layers from 0. By default all that have gates.
        heads: likewise, of the heads in those layers.
    """
    gates = find_gates(model)
    if gates.is_ours:
        gates.model.scale_decay(scale, layers, heads)
        return
    require_positive("scale", scale)
    chosen = gates.select(layers, heads)
    with scaling_base_and_active_adapter(keeper_of(gates)):
        scales = gates.recorded_scales()
        _move(gates, torch.where(chosen, scales * scale, scales))


def set_training_scales(gates: Gates, scales: Tensor) -> None:
    """Makes `scales`, [gated layers, heads], the recorded ones: the active adapter's alone, if there is one."""
    keeper_of(gates)._leave_changes_to_the_adapter()
    _move(gates, scales)


def resume_training_scales(gates: Gates, scales: Tensor) -> None:
    """Takes up those of a checkpoint. It holds scaled gates, unless they were frozen under an adapter."""
    if adapters_at_work(gates.model):
        keeper_of(gates)._leave_changes_to_the_adapter()
        move_gates(gates.config, gates.holders(), scales)
    else:
        gates.config.decay_scales = scales.tolist()


def _move(gates: Gates, scales: Tensor) -> None:
    move_gates(gates.config, gates.holders(adapters_at_work(gates.model)), scales)


def keeper_of(gates: Gates) -> SettingsKeeper:
    """What keeps the adapters' scales. Our models do so themselves; any other gets a module for it, with no weights."""
    keeper = next((module for module in gates.model.modules() if isinstance(module, SettingsKeeper)), None)
    if keeper is not None:
        return keeper
    configs = getattr(gates.model, "peft_config", {}).values()
    require(
        not any(NAME in (getattr(config, "modules_to_save", None) or ()) for config in configs),
        "This adapter has a decay scale, which was lost in loading it. Load the base again, call "
        "`read_twice.scale_decay(base, 1.0)`, and then load the adapter.",
    )
    return ScaleKeeper.attach(gates)


class ScaleKeeper(SettingsKeeper):
    """Does for a model of transformers' what `CarriesSettings` does for ours."""

    def __init__(self, gates: Gates) -> None:
        super().__init__()
        self.gates = gates
        self.stored_scales = getattr(gates.config, "decay_scales", None)  # those of an adapter's base checkpoint
        self._hold_records()

    @classmethod
    def attach(cls, gates: Gates) -> "ScaleKeeper":
        keeper = cls(gates)
        gates.model.add_module(KEEPER, keeper.train(gates.model.training))
        gates.model.load_adapter = keeper.load_adapter
        gates.holders()[0][0].register_forward_pre_hook(keeper.check_batch)
        return keeper

    def _adapted_model(self) -> Any:
        return self.gates.model

    def _new_settings(self) -> ScaleSettings:
        return ScaleSettings(self.gates.config, self.gates.holders())

    def _needs_settings_carried(self, base: list[float]) -> bool:
        return differs_from_stored(base, self.stored_scales)

    def _carry_settings(self) -> None:
        model = self.gates.model
        if not self._adapter_configs() and not self._loading_adapter and adapters_at_work(model):
            require(
                not self._needs_settings_carried(self._new_settings().read()),
                f"The decay of a {type(model).__name__} was scaled, but the adapter is on a model around it and would "
                "not carry the scale. Give `scale_decay` that whole model.",
            )
        super()._carry_settings()

    def load_adapter(self, *args: Any, **kwargs: Any) -> Any:
        """Stands in for the model's own."""
        with self._loading_through_transformers():
            return type(self.gates.model).load_adapter(self.gates.model, *args, **kwargs)

    def check_batch(self, *_: Any) -> None:
        self._require_one_setting_for_the_batch()
