"""Gate control: the lever of "On the Importance of Gating" (arXiv 2609.16540)."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel

from read_twice.configuration.gated_ssm import GatedSSMConfig
from read_twice.runtime.pretrained import adapted_layers, adapters_at_work
from read_twice.support.checks import require

Indices = int | Iterable[int] | None
GATES = "gate_bias"  # as PEFT's `modules_to_save` names them
SCALE_TAG = "decay-scale:"
Holders = list[list[Any]]  # for each gated layer, the modules that hold an `A_log`


class ScalableGate(nn.Module):
    """A forget gate of ours. Each head decays at the rate exp(`A_log`)."""

    A_log: nn.Parameter


def chosen_indices(name: str, selection: Indices, count: int) -> list[int]:
    if selection is None:
        return list(range(count))
    chosen = [selection] if isinstance(selection, int) else [int(index) for index in selection]
    require(
        chosen and all(-count <= index < count for index in chosen),
        f"`{name}` must name at least one of the {count} {name}, counting from 0, not {chosen}.",
    )
    return [index % count for index in chosen]


def chosen_gates(depth: int, gated_layers: list[int], heads_per_layer: int, layers: Indices, heads: Indices) -> Tensor:
    """Flags of shape [gated layers, heads]. `layers` count among all `depth` of the model's, attention included."""
    named = gated_layers if layers is None else chosen_indices("layers", layers, depth)
    without_gates = sorted(set(named) - set(gated_layers))
    require(not without_gates, f"`layers` names {without_gates}, but only these have gates: {gated_layers}.")
    chosen = torch.zeros(len(gated_layers), heads_per_layer, dtype=torch.bool, device="cpu")
    rows = torch.tensor([gated_layers.index(layer) for layer in named], device="cpu")
    chosen[rows[:, None], chosen_indices("heads", heads, heads_per_layer)] = True
    return chosen


def recorded_scales(config: GatedSSMConfig) -> Tensor:
    heads_per_layer, _ = config.head_shape
    scales = config.decay_scales or [[1.0] * heads_per_layer] * len(config.gated_layers)
    return torch.tensor(scales, dtype=torch.float64, device="cpu")


def described_scale(config: PreTrainedConfig) -> str | None:
    """The decay scale in words, such as "0.1" or "0.1 to 1". None if no gate has one."""
    scales = [scale for layer in getattr(config, "decay_scales", None) or () for scale in layer]
    ends = list(dict.fromkeys(f"{scale:.4g}" for scale in (min(scales, default=1), max(scales, default=1))))
    return None if ends == ["1"] else " to ".join(ends)


def scale_tags(config: PreTrainedConfig) -> list[str]:
    scale = described_scale(config)
    return [] if scale is None else [SCALE_TAG + scale.replace(" ", "-")]


def other_tags(tags: list[str] | None) -> list[str]:
    """Those of a card's tags that give no decay scale."""
    return [tag for tag in tags or () if not tag.startswith(SCALE_TAG)]


def gated_mixers(backbone: PreTrainedModel) -> list[Any]:
    """The mixer of each of a GatedSSM's layers that has gates."""
    return [backbone.layers[index].mixers[0] for index in backbone.config.gated_layers]


def scales_for(config: PreTrainedConfig, gates: Holders) -> Tensor:
    """The scales that any model's config records for these gates, [gated layers, heads]."""
    shape = len(gates), len(gates[0][0].A_log)
    recorded = getattr(config, "decay_scales", None)
    scales = torch.tensor(recorded or [[1.0] * shape[1]] * shape[0], dtype=torch.float64, device="cpu")
    require(
        scales.shape == shape,
        f"`config.decay_scales` should hold {shape[0]} layers of {shape[1]} heads. Set it to None if layers were cut.",
    )
    return scales


def serves_adapters(name: str, adapters: Sequence[str]) -> bool:
    """Whether the module of this name is the model's own, or a copy that PEFT trains for one of these adapters."""
    _, is_copy, rest = name.partition("modules_to_save.")
    return not is_copy or rest.partition(".")[0] in adapters


def gates_by_layer(backbone: PreTrainedModel, adapters: Sequence[str] = ()) -> Holders:
    """Each gated layer's own gate, and the copies of it that PEFT trains for these adapters."""
    return [
        [
            gate
            for name, gate in mixer.named_modules()
            if isinstance(gate, ScalableGate) and serves_adapters(name, adapters)
        ]
        for mixer in gated_mixers(backbone)
    ]


def set_scales(backbone: PreTrainedModel, scales: Tensor) -> None:
    """`move_gates` for a GatedSSM's own gates and the active adapter's copies."""
    move_gates(backbone.config, gates_by_layer(backbone, adapters_at_work(backbone)), scales)


def move_gates(config: PreTrainedConfig, gates: Holders, scales: Tensor) -> None:
    """Moves A_log so that the recorded scales become `scales`, of shape [gated layers, heads]."""
    shifts = (scales / scales_for(config, gates)).log().float()
    require(bool(shifts.isfinite().all()), "The decay scale has left the range of a float; use a milder one.")
    if not shifts.any():
        return
    moves = [(gate, shift) for layer, shift in zip(gates, shifts, strict=True) for gate in layer]
    require(
        not any(gate.A_log.is_meta for gate, _ in moves),
        "Some gates are offloaded. Scale the decay and save the model before loading it with a `device_map`.",
    )
    for gate, shift in moves:
        _shift(gate, shift)
    config.decay_scales = scales.tolist()


@torch.no_grad()
def _shift(gate: Any, shift: Tensor) -> None:
    """What half precision rounds away is kept for the next shift, or a schedule's small steps would all be lost."""
    log = gate.A_log
    if log.dtype.itemsize >= 4:
        log.add_(_like(shift, log))
        return
    exact = log.float() + _like(shift, log) + _like(getattr(gate, "rounded_shift", torch.zeros_like(shift)), log)
    log.copy_(exact)
    gate.rounded_shift = exact - log.float()


def differs_from_stored(config: PreTrainedConfig, stored: list[list[float]] | None) -> bool:
    """Whether the config's scales are no longer those that its checkpoint recorded."""

    def flat(scales: list[list[float]] | None) -> list[float] | None:
        values = [scale for layer in scales or () for scale in layer]
        return None if set(values) <= {1.0} else values

    return flat(getattr(config, "decay_scales", None)) != flat(stored)


def adapter_gates(backbone: PreTrainedModel, adapter: str) -> list[ScalableGate]:
    """Each layer's copy of its gate for this adapter. Empty if the adapter uses the base's."""
    return [gate for _, *copies in gates_by_layer(backbone, [adapter]) for gate in copies]


def give_gates(model: PreTrainedModel, adapters: Iterable[str]) -> None:
    """Gives these adapters frozen copies of the gates, unless they have some. PEFT saves and loads the copies."""
    from peft.utils import ModulesToSaveWrapper

    for adapter in adapters:
        if adapter_gates(model.base_model, adapter):
            continue
        config = model.peft_config[adapter]
        require(
            hasattr(config, "modules_to_save"),
            "This kind of adapter cannot carry a decay scale. Save the scaled model, and adapt that copy.",
        )
        config.modules_to_save = [*(config.modules_to_save or ()), GATES]
        lora = adapted_layers(model)[0]
        for mixer in gated_mixers(model.base_model):
            gate = mixer.gate_bias
            trained = {weight for weight in gate.parameters() if weight.requires_grad}
            is_wrapped = isinstance(gate, ModulesToSaveWrapper)
            original = gate.original_module if is_wrapped else gate
            hooks = original._forward_hooks  # the copy shares these, which PEFT would copy with all that they hold
            original._forward_hooks = type(hooks)()
            if is_wrapped:
                gate.update(adapter)
            else:
                gate = mixer.gate_bias = ModulesToSaveWrapper(gate, adapter)
            original._forward_hooks = gate.modules_to_save[adapter]._forward_hooks = hooks
            gate.set_adapter([name for name in lora.active_adapters if name in gate.modules_to_save][:1])
            gate.enable_adapters(not lora.disable_adapters)
            for weight in gate.parameters():
                weight.requires_grad_(weight in trained)


def scale_adapter(model: PreTrainedModel, adapter: str, factors: Tensor) -> None:
    """Multiplies the decay rates of one adapter alone by `factors`, [layers, heads]."""
    give_gates(model, [adapter])
    for gate, shift in zip(adapter_gates(model.base_model, adapter), factors.log().float(), strict=True):
        _shift(gate, shift)


def _like(values: Tensor, parameter: Any) -> Tensor:
    """The values on the parameter's device and, under FSDP2, sharded as it is."""
    if hasattr(values, "device_mesh") or not hasattr(parameter, "device_mesh"):
        return values.to(parameter.device)
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(values, parameter.device_mesh, parameter.placements, src_data_rank=None)
