"""Gate control: the lever of "On the Importance of Gating" (arXiv 2609.16540)."""

import math
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

from read_twice.configuration.base import require, require_positive
from read_twice.modeling_gated_ssm.mixer import GateBias

Selection = int | Iterable[int] | None


def _indices(name: str, selection: Selection, count: int) -> list[int]:
    if selection is None:
        return list(range(count))
    chosen = [selection] if isinstance(selection, int) else [int(index) for index in selection]
    require(
        chosen and all(-count <= index < count for index in chosen),
        f"`{name}` must name at least one of the {count} {name}, counting from 0, not {chosen}.",
    )
    return sorted({index % count for index in chosen})


def scale_decay(config: Any, blocks: nn.ModuleList, scale: float, layers: Selection, heads: Selection) -> None:
    require_positive("scale", scale)
    chosen_layers = _indices("layers", layers, config.num_hidden_layers)
    chosen_heads = _indices("heads", heads, config.num_heads)
    shift = torch.zeros(config.num_heads)
    shift[chosen_heads] = math.log(scale)
    # PEFT keeps a frozen gate and a trained copy; both move, so the scale holds with the adapter on or off.
    gates = [module for index in chosen_layers for module in blocks[index].modules() if isinstance(module, GateBias)]
    require(
        not any(gate.A_log.is_meta for gate in gates),
        "Some gates are offloaded. Scale the decay and save the model before loading it with a `device_map`.",
    )
    with torch.no_grad():
        for gate in gates:
            gate.A_log.add_(_like(shift, gate.A_log))
    scales = config.decay_scales or [[1.0] * config.num_heads] * config.num_hidden_layers
    config.decay_scales = [
        [old * scale if layer in chosen_layers and head in chosen_heads else old for head, old in enumerate(row)]
        for layer, row in enumerate(scales)
    ]


def _like(values: torch.Tensor, parameter: Any) -> torch.Tensor:
    """The values on the parameter's device and, under FSDP2, sharded as it is."""
    if not hasattr(parameter, "device_mesh"):
        return values.to(parameter.device)
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(values, parameter.device_mesh, parameter.placements)
