"""Wraps the few public methods of PEFT that would otherwise go wrong in silence. Other models pass through unchanged.

A base model hears of none of these calls, so there is no method of ours to override.
"""

import copy
import functools
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

from huggingface_hub import file_exists
from peft import PeftModel
from peft.tuners.tuners_utils import BaseTuner
from torch import nn

from read_twice.configuration.base import RecurrentConfig
from read_twice.conversion.adapters import untie_if_adapted
from read_twice.core.quantized_layers import QuantizedLinear
from read_twice.gates.finder import find_gates, has_gates
from read_twice.gates.scaling import ScaleKeeper
from read_twice.hub.adapters import NAME, SettingsKeeper
from read_twice.hub.cards import CARD_FILE, add_licence
from read_twice.hub.upload import TOKENIZER_FILE, find_tokenizer
from read_twice.support.checks import require

Method = Callable[..., Any]
DEQUANTIZE = "Call `model.dequantize()` first."


def _is_quantized(model: nn.Module) -> bool:
    return any(isinstance(module, QuantizedLinear) for module in model.modules())


def _keeper_in(model: nn.Module) -> SettingsKeeper | None:
    return next((module for module in model.modules() if isinstance(module, SettingsKeeper)), None)


def _init(init: Method, self: PeftModel, model: Any, peft_config: Any, *args: Any, **kwargs: Any) -> None:
    _take_up_scale(model, peft_config)
    init(self, model, peft_config, *args, **kwargs)


def _add_adapter(add: Method, self: PeftModel, adapter_name: str, peft_config: Any, *args: Any, **kwargs: Any) -> None:
    _take_up_scale(self.base_model, peft_config)
    add(self, adapter_name, peft_config, *args, **kwargs)


def _loses_its_scale(model: nn.Module, config: Any) -> bool:
    return NAME in (getattr(config, "modules_to_save", None) or ()) and _keeper_in(model) is None and has_gates(model)


def _take_up_scale(model: nn.Module, config: Any) -> None:
    """A class of transformers' has no place for an adapter's decay scale, until it is given one."""
    if _loses_its_scale(model, config):
        ScaleKeeper.attach(find_gates(model))


def _inject_adapter(
    inject: Method, self: BaseTuner, model: nn.Module, adapter_name: str, *args: Any, **kwargs: Any
) -> Any:
    config = self.peft_config[adapter_name]
    require(
        not (getattr(config, "use_dora", False) and _is_quantized(model)), f"DoRA needs float weights. {DEQUANTIZE}"
    )
    if _loses_its_scale(model, config):
        warnings.warn(
            "This adapter has a decay scale, which transformers' own loading drops. Load it with "
            "`PeftModel.from_pretrained`, or call `read_twice.scale_decay(base, 1.0)` before `load_adapter`.",
            stacklevel=3,
        )
    return inject(self, model, adapter_name, *args, **kwargs)


def _merge_and_unload(merge: Method, self: BaseTuner, *args: Any, **kwargs: Any) -> Any:
    if _is_quantized(self.model):
        warnings.warn("Integers cannot hold the update, so the merged model has float weights.", stacklevel=3)
        self.model.dequantize()
    return merge(self, *args, **kwargs)


def _merge_adapter(merge: Method, self: BaseTuner, *args: Any, **kwargs: Any) -> Any:
    require(not _is_quantized(self.model), f"Integers cannot hold an adapter's update. {DEQUANTIZE}")
    return merge(self, *args, **kwargs)


def _save_pretrained(save: Method, self: PeftModel, *args: Any, **kwargs: Any) -> Any:
    keeper = _keeper_in(self) if self.active_peft_config.is_prompt_learning else None
    if keeper is not None and keeper.has_changed_settings():
        warnings.warn(
            "A learned prompt cannot carry its model's decay scale or left padding. Save the base too, with "
            "`model.get_base_model().save_pretrained`, and load the prompt onto that.",
            stacklevel=3,
        )
    return save(self, *args, **kwargs)


def _push_to_hub(push: Method, self: PeftModel, repo_id: str, *args: Any, **kwargs: Any) -> Any:
    """Nobody else has a base that is a folder here, so an adapter on one is merged into a copy of it."""
    base = self.get_base_model()
    if not isinstance(getattr(base, "config", None), RecurrentConfig):
        return push(self, repo_id, *args, **kwargs)
    name, config = self.active_peft_config.base_model_name_or_path, self.active_peft_config
    if name and not Path(name).exists():
        return _push_adapter(push, self, repo_id, *args, **kwargs)
    require(
        not config.is_prompt_learning,
        f"This prompt's base, {name or 'a new model'}, is not on the Hub, and a prompt cannot be merged. Push the "
        "base, set `model.active_peft_config.base_model_name_or_path` to its id, and push again.",
    )
    warnings.warn(
        f"The adapter's base, {name or 'a new model'}, is not on the Hub, so both are pushed merged.", stacklevel=3
    )
    twin = copy.deepcopy(self)
    if _is_quantized(twin):
        twin.get_base_model().dequantize()
    untie_if_adapted(twin.get_base_model())
    return twin.merge_and_unload().push_to_hub(repo_id, *args, **kwargs)


def _push_adapter(
    push: Method, model: PeftModel, repo_id: str, *args: Any, tokenizer: Any = None, **kwargs: Any
) -> Any:
    """With a tokenizer, and its base's licence in its card."""
    base, upload = model.get_base_model(), model._upload_modified_files

    def complete(folder: str, repo_id: str, *more: Any, **options: Any) -> Any:
        own, token = tokenizer, options.get("token")
        if own is None and not file_exists(repo_id, TOKENIZER_FILE, token=token):
            own = find_tokenizer(Path(folder), base.name_or_path, base.config.tokenizer_id)
        if own is not None:
            own.save_pretrained(folder)
        add_licence(Path(folder, CARD_FILE), base.config, model.active_peft_config.base_model_name_or_path, token)
        return upload(folder, repo_id, *more, **options)

    vars(model)["_upload_modified_files"] = complete
    try:
        return push(model, repo_id, *args, **kwargs)
    finally:
        del vars(model)["_upload_modified_files"]


@functools.cache
def install() -> None:
    for owner, name, hook in (
        (PeftModel, "__init__", _init),
        (PeftModel, "add_adapter", _add_adapter),
        (PeftModel, "save_pretrained", _save_pretrained),
        (PeftModel, "push_to_hub", _push_to_hub),
        (BaseTuner, "inject_adapter", _inject_adapter),
        (BaseTuner, "merge_and_unload", _merge_and_unload),
        (BaseTuner, "merge_adapter", _merge_adapter),
    ):
        setattr(owner, name, _wrapped(getattr(owner, name), hook))


def _wrapped(method: Method, hook: Method) -> Method:
    return functools.wraps(method)(lambda *args, **kwargs: hook(method, *args, **kwargs))
