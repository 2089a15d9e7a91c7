"""Gate control: the lever of "On the Importance of Gating" (arXiv 2609.16540)."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedModel

from read_twice.configuration.gated_ssm import GatedSSMConfig
from read_twice.hub.adapters import SettingsKeeper, adapters_at_work
from read_twice.modeling_gated_ssm.mixer import GateBias
from read_twice.support.checks import require

Indices = int | Iterable[int] | None
Holders = list[list[Any]]  # for each gated layer, the modules that hold an `A_log`


def chosen_indices(name: str, selection: Indices, count: int) -> list[int]:
    if selection is None:
        return list(range(count))
    chosen = [selection] if isinstance(selection, int) else [int(index) for index in selection]
    require(
        chosen and all(-count <= index < count for index in chosen),
        f"`{name}` must name at least one of the {count} {name}, counting from 0, not {chosen}.",
    )
    return [index % count for index in chosen]


def chosen_heads(config: GatedSSMConfig, layers: Indices, heads: Indices) -> Tensor:
    """Flags of shape [layers, heads]."""
    heads_per_layer, _ = config.head_shape
    chosen = torch.zeros(config.num_hidden_layers, heads_per_layer, dtype=torch.bool, device="cpu")
    rows = torch.tensor(chosen_indices("layers", layers, config.num_hidden_layers), device="cpu")
    chosen[rows[:, None], chosen_indices("heads", heads, heads_per_layer)] = True
    return chosen


def recorded_scales(config: GatedSSMConfig) -> Tensor:
    heads_per_layer, _ = config.head_shape
    scales = config.decay_scales or [[1.0] * heads_per_layer] * config.num_hidden_layers
    return torch.tensor(scales, dtype=torch.float64, device="cpu")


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
    """Each layer's own gate, and the copies of it that PEFT trains for these adapters."""
    return [
        [gate for name, gate in block.named_modules() if isinstance(gate, GateBias) and serves_adapters(name, adapters)]
        for block in backbone.layers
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


def differs_from_stored(scales: list[float], stored: list[list[float]] | None) -> bool:
    """Whether flat scales are not those that a checkpoint's config recorded."""
    return scales != ([1.0] * len(scales) if stored is None else [scale for layer in stored for scale in layer])


class ScaleSettings:
    """The decay scales as an adapter's `Settings`. An adapter's copies of the gates are saved already scaled."""

    def __init__(self, config: PreTrainedConfig, gates: Holders) -> None:
        self.config, self.gates = config, gates
        self.base: tuple[list[list[float]] | None, list[Tensor]] | None = None  # its scales and A_log, while lent

    def read(self) -> list[float]:
        return scales_for(self.config, self.gates).flatten().tolist()

    def read_base(self) -> list[float]:
        return self.read() if self.base is None else self._as_table(self.base[0]).flatten().tolist()

    def _as_table(self, scales: list[Any] | None) -> Tensor:
        ones = torch.ones_like(scales_for(self.config, self.gates))
        return ones if scales is None else ones.new_tensor(scales).view_as(ones)

    def lend(self, values: list[float]) -> None:
        logs = [gate.A_log.detach().clone() for (gate,) in self.gates]
        base = getattr(self.config, "decay_scales", None), logs
        move_gates(self.config, self.gates, self._as_table(values))
        self.base = base

    @torch.no_grad()
    def take_back(self) -> None:
        """Moving back would round, and the base would then refuse its own saved states."""
        assert self.base is not None
        (scales, logs), has_moved = self.base, self.read() != self.read_base()
        move_gates(self.config, self.gates, self._as_table(scales))
        for (gate,), log in zip(self.gates, logs, strict=True):
            if has_moved and not gate.A_log.requires_grad:
                gate.A_log.copy_(_like(log, gate.A_log))
        self.config.decay_scales, self.base = scales, None

    def scale_base(self, factors: Tensor) -> None:
        """While an adapter's scales are in force, multiplies those that `take_back` will restore."""
        if self.base is not None:
            scales, logs = self.base
            shifted = [log + _like(shift, log) for log, shift in zip(logs, factors.log().float(), strict=True)]
            self.base = (self._as_table(scales) * factors).tolist(), shifted


@contextmanager
def scaling_base_and_active_adapter(keeper: SettingsKeeper) -> Iterator[None]:
    """Around a change of scales. The base gets the same factors, and inactive adapters keep the scales they had."""
    keeper._give_records(list(keeper._adapter_configs()))
    settings = None if keeper._switch is None else keeper._switch.settings
    if not isinstance(settings, ScaleSettings):
        yield
        return
    before = scales_for(settings.config, settings.gates)
    yield
    settings.scale_base(scales_for(settings.config, settings.gates) / before)


def _like(values: Tensor, parameter: Any) -> Tensor:
    """The values on the parameter's device and, under FSDP2, sharded as it is."""
    if hasattr(values, "device_mesh") or not hasattr(parameter, "device_mesh"):
        return values.to(parameter.device)
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(values, parameter.device_mesh, parameter.placements, src_data_rank=None)
