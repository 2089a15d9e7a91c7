"""What every foreign format needs: checked config fields, and tensors matched against the model's own."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from read_twice.configuration.base import RecurrentConfig
from read_twice.runtime.pretrained import name_some
from read_twice.support.checks import require, require_integer

# For each foreign tensor, the names of ours that it holds, stacked along its first axis.
NameMap = dict[str, tuple[str, ...]]


@dataclass
class Translation:
    """A foreign config in our terms. Where each tensor is one of ours, `name_of` gives its name in place of `names`."""

    config: RecurrentConfig
    names: NameMap
    generation: dict[str, Any] = field(default_factory=dict)
    name_of: Callable[[str], str] | None = None


def require_supported(fields: dict[str, Any], where: str, **supported: Any) -> None:
    """Refuses settings that describe another architecture. A field that is absent or null has the supported value."""
    for name, value in supported.items():
        found = fields.get(name)
        require(found is None or found == value, f"{where} sets `{name}` to {found!r}; only {value!r} is supported.")


def integer(fields: dict[str, Any], name: str, default: int | None = None) -> int:
    value = default if fields.get(name) is None else fields[name]
    require(value is not None, f"config.json lacks `{name}`.")
    require_integer(name, value)
    return int(value)  # type: ignore[arg-type]


def section(fields: dict[str, Any], name: str) -> dict[str, Any]:
    value = fields.get(name) or {}
    require(isinstance(value, dict), f"`{name}` in config.json must be an object, not {value!r}.")
    return value


def round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple


def clean_names(tensors: dict[str, Any]) -> dict[str, Tensor]:
    """Drops what a training run adds: a `model.` in front of every name, and its metrics."""
    cleaned = {}
    for original, tensor in tensors.items():
        if "metrics" not in original:
            name = original.removeprefix("model.")
            require(name not in cleaned, f"The checkpoint holds {name} twice, with and without `model.`.")
            require(isinstance(tensor, Tensor), f"The checkpoint's {original} is not a tensor; save a `state_dict`.")
            cleaned[name] = tensor
    return cleaned


def same_names(foreign: str, ours: str, bias: bool = False) -> NameMap:
    return {f"{foreign}.{kind}": (f"{ours}.{kind}",) for kind in (("weight", "bias") if bias else ("weight",))}


def translate_tensors(
    tensors: dict[str, Tensor], names: NameMap, shapes: dict[str, torch.Size], tied: bool, source: str
) -> dict[str, Tensor]:
    """Renames and splits the tensors, or raises an error that names, in the file's terms, those that do not fit."""
    tensors = dict(tensors)
    names = dict(names)
    if tied:
        embedding = next(name for name, ours in names.items() if ours == ("model.embed_tokens.weight",))
        del names["lm_head.weight"]
        head = tensors.pop("lm_head.weight", None)
        if head is not None:
            require(
                torch.equal(head, tensors.setdefault(embedding, head)),
                f"The config of {source} ties lm_head.weight to {embedding}, but they differ. Untie them there.",
            )
    expected = {name: (sum(shapes[part][0] for part in ours), *shapes[ours[0]][1:]) for name, ours in names.items()}
    faults = {
        "missing": names.keys() - tensors.keys(),
        "unexpected": tensors.keys() - names.keys(),
        "misshapen": [
            f"{name} {tuple(tensor.shape)} instead of {expected[name]}"
            for name, tensor in tensors.items()
            if name in names and tuple(tensor.shape) != expected[name]
        ],
        "not floating point": [name for name in names if name in tensors and not tensors[name].is_floating_point()],
    }
    listed = "; ".join(f"{kind}: {name_some(found)}" for kind, found in faults.items() if found)
    require(not listed, f"The weights of {source} do not fit its config ({listed}). Use the config saved with them.")
    translated: dict[str, Tensor] = {}
    for name, ours in names.items():
        parts = tensors.pop(name).split([shapes[part][0] for part in ours])
        translated |= {
            part: tensor.clone() if len(ours) > 1 else tensor for part, tensor in zip(ours, parts, strict=True)
        }
    return translated
