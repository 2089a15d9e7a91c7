"""Scales the decay of any model's gates, and keeps an adapter from losing the scale."""

import functools
import os
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from read_twice.core.adapters import adapted_layers, adapters_at_work
from read_twice.gates.finder import Gates, find_gates
from read_twice.modeling_gated_ssm.gates import Indices, differs_from_stored, move_gates
from read_twice.support.checks import require, require_positive

GATES_FILE = "gates.safetensors"  # beside the adapter in a training run's checkpoint of a hybrid


def scale_decay(model: nn.Module, scale: float, layers: Indices = None, heads: Indices = None) -> None:
    """Multiplies the decay rate of the chosen layers and heads by `scale`, in place: A_log += log(scale).

    Calls compound, and `config.decay_scales` records the product, with a row for each layer that has gates. Under PEFT
    it scales the base and the active adapter. A GatedSSM's adapter is saved with the scaled gates. Another model's
    cannot be, so training or saving one is then refused: save the scaled model, and adapt that copy.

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
    scales = gates.recorded_scales()
    set_scales(gates, torch.where(chosen, scales * scale, scales))


def set_scales(gates: Gates, scales: Tensor) -> None:
    """Moves the model's own gates and the active adapter's, so that the recorded scales become `scales`."""
    if not gates.is_ours:
        guard_of(gates)
    move_gates(gates.config, gates.holders(adapters_at_work(gates.model)), scales)


class ScaleGuard:
    """Refuses to train or save an adapter on one of transformers' models whose decay was scaled since it was loaded.

    Its `A_log` is in no module of its own, so PEFT cannot save it with the adapter.

    Attributes:
        will_merge: set by a run that writes the merged model, and keeps the gates in its checkpoints.
    """

    def __init__(self, gates: Gates) -> None:
        self.gates = gates
        self.stored_scales = getattr(gates.config, "decay_scales", None)
        self.will_merge = False
        gates.backbone.register_state_dict_pre_hook(functools.partial(ScaleGuard._check, self))
        gates.backbone.get_input_embeddings().register_forward_pre_hook(self._check_training)

    @property
    def has_changed(self) -> bool:
        return differs_from_stored(self.gates.config, self.stored_scales)

    def _check_training(self, embeddings: nn.Module, *_: Any) -> None:
        if embeddings.training and torch.is_grad_enabled():
            self._check()

    def _check(self, *_: Any) -> None:
        require(
            self.will_merge or not self.has_changed or not adapted_layers(self.gates.model),
            f"An adapter cannot carry the decay scale of a {type(self.gates.model).__name__}. Scale the base and save "
            "it first, as `read-twice convert --decay-scale` does, and adapt that copy. Or call `merge_and_unload()` "
            "before saving, or train with `read-twice sft`, which writes the merged model.",
        )


def guard_of(gates: Gates) -> ScaleGuard:
    if not hasattr(gates.backbone, "_scale_guard"):
        gates.backbone._scale_guard = ScaleGuard(gates)
    return gates.backbone._scale_guard


def save_gates(gates: Gates, path: str | os.PathLike[str]) -> None:
    logs = torch.stack([holders[0].A_log.detach().cpu() for holders in gates.holders()])
    save_file({"A_log": logs, "decay_scales": gates.recorded_scales()}, path)


@torch.no_grad()
def load_gates(gates: Gates, path: str | os.PathLike[str]) -> None:
    guard_of(gates)
    saved = load_file(path)
    for holders, log in zip(gates.holders(), saved["A_log"], strict=True):
        holders[0].A_log.copy_(log)
    gates.config.decay_scales = saved["decay_scales"].tolist()
