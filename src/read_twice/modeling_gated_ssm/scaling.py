"""Finds and scales the forget gates of Mamba-2 and Gated DeltaNet layers, in our models and in transformers'.

In all of them a head keeps exp(-exp(A_log) softplus(dt + dt_bias)) of its state at each token.
"""

import functools
import os
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel

from read_twice.modeling_gated_ssm.gates import (
    Holders,
    Indices,
    adapter_gates,
    chosen_gates,
    differs_from_stored,
    gates_by_layer,
    move_gates,
    other_tags,
    scale_tags,
    scales_for,
    serves_adapters,
)
from read_twice.modeling_gated_ssm.model import GatedSSMModel
from read_twice.runtime.pretrained import adapted_layers, adapters_at_work
from read_twice.support.checks import require, require_positive

SUPPORTED = (
    "a model with Mamba-2 or Gated DeltaNet layers, such as GatedSSM, Mamba-2, Granite 4.0-H, Falcon-H1, Nemotron-H, "
    "Bamba, Zamba2, Qwen3-Next or Qwen3.5"
)
DT_PROJECTIONS = ("in_proj", "in_proj_ba", "in_proj_a", "a_proj")  # a mixer of transformers' gets dt from one of these


@dataclass(frozen=True)
class Gates:
    """The gates of one model.

    Attributes:
        model: the transformers model, without whatever wrapped it.
        backbone: the part of it that holds the layers.
        layers: the indices of the layers that have gates. Every table has a row for each of them.
    """

    model: PreTrainedModel
    backbone: PreTrainedModel
    layers: list[int]

    @property
    def is_ours(self) -> bool:
        return isinstance(self.backbone, GatedSSMModel)

    @property
    def go_with_adapters(self) -> bool:
        """Whether an adapter can carry its own copy of them, which every class that loads its base will use."""
        return self.is_ours and self.backbone.scale_guard is None

    @property
    def config(self) -> PreTrainedConfig:
        """The one that records the scales."""
        return self.backbone.config

    def holders(self, adapters: Sequence[str] = ()) -> Holders:
        """For each layer, the module with its `A_log`, and the copies of it that PEFT trains for these adapters."""
        if self.is_ours:
            return gates_by_layer(self.backbone, adapters)
        mixers = _mixers_by_layer(self.backbone, adapters)
        return [mixers[layer] for layer in self.layers]

    def recorded_scales(self) -> Tensor:
        """The product of all scaling so far, [gated layers, heads]."""
        return scales_for(self.config, self.holders())

    def select(self, layers: Indices, heads: Indices) -> Tensor:
        """Flags of shape [gated layers, heads]. `layers` count among all of the model's, attention included."""
        heads_per_layer = self.recorded_scales().shape[1]
        return chosen_gates(self.config.num_hidden_layers, self.layers, heads_per_layer, layers, heads)


def find_gates(model: nn.Module) -> Gates:
    """The gates of a model, or of a wrapper around one, such as a PEFT model. Refuses a model that has none."""
    nested = [part for part in model.modules() if isinstance(part, PreTrainedModel) and _gated_layers(part)]
    require(nested, f"{type(model).__name__} has no forget gates. That takes {SUPPORTED}.")
    return Gates(nested[0], nested[-1], _gated_layers(nested[-1]))


def has_gates(model: nn.Module) -> bool:
    return bool(_gated_layers(model))


def _gated_layers(model: nn.Module) -> list[int]:
    ours = next((part for part in model.modules() if isinstance(part, GatedSSMModel)), None)
    return sorted(_mixers_by_layer(model)) if ours is None else ours.config.gated_layers


def _mixers_by_layer(model: nn.Module, adapters: Sequence[str] = ()) -> dict[int, list[Any]]:
    mixers: dict[Any, list[Any]] = defaultdict(list)
    for name, module in model.named_modules():
        if _is_gated_mixer(module) and serves_adapters(name, adapters):
            mixers[module.layer_idx].append(module)
    return mixers


def _is_gated_mixer(module: nn.Module) -> bool:
    """Mamba-1 and Kimi's delta attention have an `A_log` too, but decay each channel apart."""
    log = module._parameters.get("A_log")
    bias = module._parameters.get("dt_bias")
    if log is None or bias is None or log.dim() != 1 or log.shape != bias.shape:
        return False
    return hasattr(module, "layer_idx") and dt_projection(module) is not None


def dt_projection(mixer: nn.Module) -> nn.Module | None:
    """The projection whose output holds dt, in a mixer of transformers'."""
    return next((mixer._modules[name] for name in DT_PROJECTIONS if name in mixer._modules), None)


def time_steps(mixer: Any, projected: Tensor) -> Tensor:
    """Each token's step size, [batch, length, heads], from the output of `dt_projection`."""
    heads = len(mixer.A_log)
    if hasattr(mixer, "in_proj_ba"):  # Qwen3-Next: for each key head, its write strengths and then its dt
        dt = projected.unflatten(-1, (mixer.num_k_heads, 2, -1))[..., 1, :].flatten(-2)
    else:
        dt = projected[..., -heads:]
    if hasattr(mixer, "mup_vector"):  # Falcon-H1
        dt = dt * mixer.mup_vector[..., -heads:]
    steps = nn.functional.softplus(dt.float() + mixer.dt_bias)
    limit = getattr(mixer, "time_step_limit", None)
    return steps if limit is None else steps.clamp(*limit)


GATES_FILE = "gates.safetensors"  # beside the adapter in a training run's checkpoint of a hybrid


def scale_decay(model: nn.Module, scale: float, layers: Indices = None, heads: Indices = None) -> None:
    """Multiplies the decay rate of the chosen layers and heads by `scale`, in place: A_log += log(scale).

    Calls compound, and `config.decay_scales` records the product, with a row for each layer that has gates. Under PEFT
    it scales the base and the active adapter. A GatedSSM's adapter is saved with the scaled gates. transformers' own
    classes cannot load those, so on a hybrid's published files, training or saving one is then refused: save the scaled
    model, and adapt that copy.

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
    gates.model.model_tags = other_tags(gates.model.model_tags) + scale_tags(gates.config)


class ScaleGuard:
    """Refuses to train or save an adapter whose base is in one of transformers' formats, and has been scaled.

    There `A_log` is in no module of its own, so PEFT could not load it from the adapter.

    Attributes:
        will_merge: set by a run that writes the merged model, and keeps the gates in its checkpoints.
    """

    def __init__(self, gates: Gates) -> None:
        self.gates = gates
        self.stored_scales = getattr(gates.backbone, "stored_scales", getattr(gates.config, "decay_scales", None))
        self.will_merge = False
        if not gates.is_ours:  # ours call `check` themselves
            gates.backbone.register_state_dict_pre_hook(functools.partial(ScaleGuard.check, self))
            gates.backbone.get_input_embeddings().register_forward_pre_hook(self._check_training)

    @property
    def has_changed(self) -> bool:
        return differs_from_stored(self.gates.config, self.stored_scales)

    def _check_training(self, embeddings: nn.Module, *_: Any) -> None:
        if embeddings.training and torch.is_grad_enabled():
            self.check()

    def check(self, *_: Any) -> None:
        model = self.gates.model
        adapters = getattr(model, "peft_config", ()) if self.gates.is_ours else ()
        has_own_gates = any(adapter_gates(self.gates.backbone, adapter) for adapter in adapters)
        require(
            self.will_merge or not (self.has_changed or has_own_gates) or not adapted_layers(model),
            "An adapter cannot carry a decay scale or gates to a base in transformers' format. Write the base in ours, "
            "as `read-twice convert --decay-scale` or `save_pretrained` does, and adapt that copy. Or call "
            "`merge_and_unload()` before saving, or train with `read-twice sft`, which writes the merged model.",
        )


def guard_of(gates: Gates) -> ScaleGuard:
    """The guard of these gates, which is set up if they have none yet."""
    if getattr(gates.backbone, "scale_guard", None) is None:
        gates.backbone.scale_guard = ScaleGuard(gates)
    return gates.backbone.scale_guard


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
