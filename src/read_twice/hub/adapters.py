"""What PEFT needs to know about these models, and the settings that must travel with an adapter.

An adapter is only right on the base that it was trained on. Two things change that base without changing its files: a
decay scale, and JRT's left padding being turned off. Where either applies, the adapter gets a small record through
PEFT's `modules_to_save`, which is in force while that adapter is active. Other adapters are left as PEFT makes them.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from read_twice.hub.adapter_switch import AdapterSettings, Settings, SettingsSwitch, recorded_values

NAME = "adapter_settings"
UntypedModule: Any = nn.Module  # mypy would take each attribute of our models for a tensor or a module


def register_lora_targets(model_type: str, pattern: str) -> None:
    """What LoRA adapts when `target_modules` is not given."""
    try:
        from peft.utils import TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING as targets
    except ImportError:  # a Hub repository's copy of this code needs only transformers and torch
        return
    targets.setdefault(model_type, pattern)


def _adapted_layers(model: nn.Module) -> list[Any]:
    return [module for module in model.modules() if hasattr(type(module), "get_base_layer")]


def adapters_at_work(model: nn.Module) -> list[str]:
    """The active adapters, or none while they are turned off."""
    layers = _adapted_layers(model)
    return [] if not layers or layers[0].disable_adapters else list(layers[0].active_adapters)


class SettingsKeeper(UntypedModule):
    """Holds the adapters' records for one model. A subclass provides the first three methods, and may the fourth."""

    _switch: SettingsSwitch | None = None  # while any adapter has a record
    _loading_adapter = False

    def _adapted_model(self) -> Any:
        """The model that PEFT is given: this module, or one that holds it."""
        raise NotImplementedError

    def _new_settings(self) -> Settings:
        raise NotImplementedError

    def _needs_settings_carried(self, base: list[float]) -> bool:
        """Whether an adapter needs a record on a base with these settings."""
        raise NotImplementedError

    def _settle_settings(self) -> None:
        """Makes the changes that training has called for."""

    def _hold_records(self) -> None:
        self.add_module(NAME, AdapterSettings())
        self.register_state_dict_pre_hook(_before_saving)
        self.register_load_state_dict_pre_hook(_before_loading)

    def __setattr__(self, name: str, value: Any) -> None:
        """PEFT wraps the holder of the records, and unwraps it again, by assignment."""
        super().__setattr__(name, value)
        if name != NAME:
            return
        if not isinstance(value, AdapterSettings):
            devices = (parameter.device for parameter in self._adapted_model().parameters() if not parameter.is_meta)
            device = next(devices, torch.device("cpu"))
            self._switch = SettingsSwitch(value, self._new_settings(), device, self._settle_settings)
            self._switch.is_paused = self._loading_adapter
        elif self._switch is not None:
            self._switch.end(value)
            self._switch = None

    def train(self, mode: bool = True) -> Any:
        """As in torch.

        Args:
            mode: false is `eval()`.
        """
        if mode:  # in every process, where saving is in one
            self._carry_settings()
        return super().train(mode)

    def _adapter_configs(self) -> dict[str, Any]:
        return getattr(self._adapted_model(), "peft_config", {})

    def has_changed_settings(self) -> bool:
        """Whether an adapter that was saved now would need a record. For the package's own code, and may change."""
        return self._needs_settings_carried(self._new_settings().read())

    def _carry_settings(self) -> None:
        """Gives a record to each adapter that needs one. Not on attaching, since PEFT would look for it in a file."""
        if adapters := list(self._adapter_configs()):
            settings = self._new_settings() if self._switch is None else self._switch.settings
            if self._needs_settings_carried(settings.read_base()):
                self._give_records(adapters)

    def _give_records(self, adapters: list[str]) -> None:
        """Those that have none get the base's settings, and no longer follow it."""
        for adapter in adapters:
            config = self._adapter_configs()[adapter]
            has_one = self._switch is not None and adapter in self._switch.wrapper.modules_to_save
            if has_one or not hasattr(config, "modules_to_save"):
                continue
            config.modules_to_save = list(dict.fromkeys([*(config.modules_to_save or ()), NAME]))
            if self._switch is None:
                self._wrap_the_holder(adapter)
            assert self._switch is not None
            self._switch.set_values(adapter, self._switch.settings.read_base())
            if adapter in adapters_at_work(self._adapted_model()):
                self._switch.wrapper.set_adapter(adapter)

    def _wrap_the_holder(self, adapter: str) -> None:
        from peft.utils import ModulesToSaveWrapper

        wrapper = ModulesToSaveWrapper(self.get_submodule(NAME), adapter)
        layer = _adapted_layers(self._adapted_model())[0]
        wrapper.set_adapter([adapter] if adapter in layer.active_adapters else [])
        wrapper.enable_adapters(not layer.disable_adapters)
        setattr(self, NAME, wrapper)

    def _leave_changes_to_the_adapter(self) -> None:
        """After this, a change of settings is the active adapter's, if there is one."""
        if self._adapter_configs() and (self._switch is None or self._switch.in_force is None):
            self._give_records(adapters_at_work(self._adapted_model())[:1])

    def _require_one_setting_for_the_batch(self) -> None:
        if self._switch is None or not _mixing_hooks(self._switch.wrapper) or self._switch.all_agree:
            return
        for module in self._adapted_model().modules():  # PEFT leaves these behind when a call fails
            for key in _mixing_hooks(module):
                del module._forward_pre_hooks[key]
        raise ValueError(
            "`adapter_names` mixes adapters in one batch, but these have their own decay scale or left padding, which "
            "is the whole model's. Send each adapter its own batch, after `set_adapter`."
        )

    @contextmanager
    def _loading_through_transformers(self) -> Iterator[None]:
        """Its `load_adapter` bypasses `load_state_dict`, and so the hook that reads the record."""
        self._pause_switching(True)
        try:
            yield
        finally:
            self._pause_switching(False)

    def _pause_switching(self, is_paused: bool) -> None:
        self._loading_adapter = is_paused
        if self._switch is not None:
            self._switch.put_in_force(None)
            self._switch.is_paused = is_paused
            self._switch.follow()


class CarriesSettings(SettingsKeeper, PreTrainedModel):
    """The base of our models with a head, each of which keeps its own adapters' records."""

    def __init__(self, config: Any) -> None:
        """Makes a model with random weights; `from_pretrained` loads one.

        Args:
            config: its shape.
        """
        super().__init__(config)
        self._hold_records()

    def _adapted_model(self) -> Any:
        return self

    def load_adapter(self, peft_model_id: str | None = None, adapter_name: str | None = None, **kwargs: Any) -> Any:
        """As in transformers. An adapter's own decay scale or left padding applies while it is active.

        Args:
            peft_model_id: the adapter's folder or hub id.
            adapter_name: the name to give it; by default "default".
            **kwargs: transformers' options.
        """
        with self._loading_through_transformers():
            return super().load_adapter(peft_model_id, adapter_name, **kwargs)


def _mixing_hooks(module: nn.Module) -> list[int]:
    """Those by which PEFT passes a call's `adapter_names` to the module."""
    return [key for key, hook in module._forward_pre_hooks.items() if "adapter_names" in getattr(hook, "keywords", ())]


def _before_saving(keeper: SettingsKeeper, *_: Any) -> None:
    if not keeper._loading_adapter:  # `load_adapter` lists the tensors while it works
        keeper._settle_settings()
        keeper._carry_settings()
        if keeper._switch is not None:
            keeper._switch.note()


def _before_loading(keeper: SettingsKeeper, state_dict: dict[str, Tensor], prefix: str, *_: Any) -> None:
    """A key names its adapter, unless that has no record yet, as when a run resumes."""
    for key, record in state_dict.items():
        if key.startswith(f"{prefix}{NAME}.") and "original_module" not in key:
            named = key.removeprefix(f"{prefix}{NAME}.").split(".")[1:-1]
            adapters = named or adapters_at_work(keeper._adapted_model())[:1]
            keeper._give_records([name for name in adapters if name in keeper._adapter_configs()])
            if adapters and keeper._switch is not None:
                keeper._switch.set_values(adapters[0], recorded_values(record, len(keeper._switch.settings.read())))
