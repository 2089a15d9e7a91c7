"""Keeps a model's settings equal to those of its active adapter, and to its own when no adapter has any.

The settings change at the moment that PEFT switches, not at the next forward pass. A trainer may turn the adapter off
between a pass and its backward pass, which gradient checkpointing runs again.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor, nn

RECORD_VERSION = 1
TOGGLES = ("enable_adapters", "set_adapter", "delete_adapter")  # of PEFT's ModulesToSaveWrapper


class FrozenParameter(nn.Parameter):
    """A parameter that stays frozen when PEFT unfreezes its module."""

    def requires_grad_(self, mode: bool = True) -> "FrozenParameter":
        return self


class AdapterSettings(nn.Module):
    """PEFT makes a copy for each adapter. `record` is a version, then float64 bits that no change of dtype rounds.

    TRL takes the base as the reference for an adapter whose only parameters are an untrained LoRA's. So a record comes
    with `marker`, an empty parameter that is never saved.
    """

    record: Tensor | None

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("record", None)

    def write(self, values: list[float], device: torch.device) -> None:
        record = torch.tensor([RECORD_VERSION, *values], dtype=torch.float64, device="cpu")
        self.record = record.view(torch.int64).to(device)
        if "marker" not in self._parameters:  # `register_parameter` may be patched to move it to the meta device
            self._parameters["marker"] = FrozenParameter(torch.empty(0, device=device), requires_grad=False)

    def erase(self) -> None:
        self.record = None
        self._parameters.pop("marker", None)

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination.pop(f"{prefix}marker", None)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        marker = {f"{prefix}{name}": parameter for name, parameter in self._parameters.items()}
        super()._load_from_state_dict(state_dict | marker, prefix, *args, **kwargs)


def recorded_values(record: Tensor | None, count: int) -> list[float]:
    assert record is not None
    version, *values = record.cpu().view(torch.float64).tolist()
    if version != RECORD_VERSION or len(values) != count:
        raise ValueError("This adapter was saved for another model, or by a newer read-twice; check its base.")
    return values


class Settings(Protocol):
    """What an adapter may change about one model, as numbers."""

    def read(self) -> list[float]:
        """Those in force."""

    def read_base(self) -> list[float]:
        """The model's own, whether or not an adapter's are in force."""

    def lend(self, values: list[float]) -> None:
        """Puts an adapter's in force."""

    def take_back(self) -> None:
        """Undoes `lend` exactly."""


class SettingsSwitch:
    """Follows PEFT's wrapper around a model's `AdapterSettings`.

    The wrapper's original module mirrors the settings in force, so an adapter that is made from another's config, as
    TRL's reference is, starts from them.

    Attributes:
        in_force: the adapter whose settings the model has now.
        is_paused: while transformers loads an adapter, which fills its record behind our back.
    """

    def __init__(self, wrapper: Any, settings: Settings, device: torch.device, settle: Callable[[], None]) -> None:
        self.wrapper, self.settings, self.device, self.settle = wrapper, settings, device, settle
        self.in_force: str | None = None
        self.is_paused = False
        for holder in (wrapper.original_module, *wrapper.modules_to_save.values()):
            holder.write(settings.read(), device)
        for name in TOGGLES:
            setattr(wrapper, name, partial(self._toggle, name))
        self.follow()

    def _toggle(self, name: str, *args: Any, **kwargs: Any) -> None:
        self.settle()
        self.note()
        names_one_without_a_record = name == "set_adapter" and args and not self._with_records(args[0])
        if names_one_without_a_record:  # transformers, unlike PEFT, asks every wrapper for every adapter
            args = ([], *args[1:])
        getattr(type(self.wrapper), name)(self.wrapper, *args, **kwargs)
        self.follow()

    def _with_records(self, adapters: str | list[str]) -> list[str]:
        names = [adapters] if isinstance(adapters, str) else adapters
        return [name for name in names if name in self.wrapper.modules_to_save]

    def values_of(self, adapter: str) -> list[float]:
        return recorded_values(self.wrapper.modules_to_save[adapter].record, len(self.settings.read()))

    def note(self) -> None:
        """Writes down the settings in force, which training or the user may have changed."""
        if self.is_paused:
            return
        owners = [self.wrapper.modules_to_save[name] for name in self._with_records(self.in_force or [])]
        for holder in (self.wrapper.original_module, *owners):
            holder.write(self.settings.read(), self.device if holder.record.is_meta else holder.record.device)

    def follow(self) -> None:
        active = [] if self.wrapper.disable_adapters else self._with_records(self.wrapper.active_adapters)
        if not self.is_paused:
            self.put_in_force(active[0] if active else None)

    def put_in_force(self, adapter: str | None) -> None:
        if adapter == self.in_force:
            return
        if self.in_force is not None:
            self.note()
            self.settings.take_back()
            self.in_force = None
        if adapter is not None:
            self.settings.lend(self.values_of(adapter))
            self.in_force = adapter
        self.note()

    def set_values(self, adapter: str, values: list[float]) -> None:
        if adapter == self.in_force:
            self.put_in_force(None)
        self.wrapper.update(adapter)
        holder = self.wrapper.modules_to_save[adapter]
        holder.write(values, holder.record.device)
        self.follow()

    @property
    def all_agree(self) -> bool:
        self.note()
        return all(self.values_of(name) == self.settings.read_base() for name in self.wrapper.modules_to_save)

    def end(self, kept: AdapterSettings) -> None:
        """PEFT has put `kept` in its wrapper's place: a merged adapter's copy, or the original if it only unloaded."""
        self.settle()
        merged = [name for name, holder in self.wrapper.modules_to_save.items() if holder is kept]
        self.put_in_force(merged[0] if merged else None)
        kept.erase()
