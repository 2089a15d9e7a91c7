"""Saves and loads models that users have changed, so that the code that comes back is the code that ran.

A subclass or a registered part is saved as `custom_<model_type>.py`, which `config.custom_code` describes. A folder's
own code runs only with `trust_remote_code=True`, and a folder that needs it is refused without.
"""

import copy
import functools
import warnings
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch import nn
from transformers import PreTrainedModel
from transformers.dynamic_module_utils import get_class_from_dynamic_module

from read_twice.configuration.registry import REGISTERED
from read_twice.conversion.remote_code import GENERATED, auto_map, file_names, is_as_generated, remote_files
from read_twice.conversion.source import Source
from read_twice.conversion.users_source import UsersModule
from read_twice.kernels.layer_ops.op import LAYER_STEPS
from read_twice.kernels.mirror import Survey, recorded_digests, survey
from read_twice.runtime.backbone import RecurrentBackbone
from read_twice.runtime.causal_lm import BACKBONE_METHODS, HEAD_METHODS, RecurrentCausalLM
from read_twice.runtime.parts import Part, register
from read_twice.support.authorship import is_our_code, is_users_code, module_name_of
from read_twice.support.checks import require

# Our classes by model type and Auto class; set by the package root.
AUTO_CLASSES: dict[str, dict[str, type]] = {}
TRUST = "Read its .py files, and pass `trust_remote_code=True` (--trust-remote-code)"


def _written_class(module: nn.Module) -> type:
    """Its class, without those that FSDP or a parametrisation derives from it."""
    own = type(module)
    return next((kind for kind in own.__mro__ if not module_name_of(kind).startswith("torch.")), own)


def _is_custom(module: nn.Module) -> bool:
    kind = _written_class(module)
    return is_users_code(kind) or (not is_our_code(kind) and any(map(is_our_code, kind.__mro__)))


def _is_ours(module: nn.Module) -> bool:
    return is_our_code(_written_class(module))


def _parts_of(model: nn.Module) -> dict[str, type]:
    parts = (each for each in model.modules() if isinstance(each, Part) and hasattr(each, "registered_as"))
    return {part.registered_as: _written_class(part) for part in parts}


# Saving


class Code(NamedTuple):
    """The files that run a model, by name, and the fields of its config that point to them."""

    files: dict[str, str]
    fields: dict[str, Any]


def code_to_save(model: PreTrainedModel) -> Code:
    if (custom := _custom_code(model)) is not None:
        return custom
    model_type = model.cache_class.model_type
    classes = AUTO_CLASSES[model_type]
    files = remote_files(classes, model_type, is_released=not _has_edited_source(model))
    return Code(files, {"auto_map": auto_map(classes, model_type), "custom_code": None})


def is_changed(model: PreTrainedModel) -> bool:
    """Whether it computes anything that the released code does not. Another library's class would leave that out."""
    if not is_our_code(_written_class(model)) or any(map(_is_custom, model.modules())):
        return True
    return _has_edited_source(model) or bool(_assigned_method(model))


def _custom_code(model: PreTrainedModel) -> Code | None:
    """None for a model that has no class of the user's."""
    model_type = model.cache_class.model_type
    try:
        assigned = _assigned_method(model)
        require(assigned is None, f"{assigned} was assigned; subclass instead")
        is_custom = any(map(_is_custom, model.modules()))
        return _custom_files(model, AUTO_CLASSES[model_type], f"custom_{model_type}") if is_custom else None
    except ValueError as error:
        raise ValueError(
            f"This model cannot be saved with its code: {error}. To keep only its weights, use "
            "`torch.save(model.state_dict(), path)`."
        ) from None


def _our_layer_classes(model: PreTrainedModel) -> set[type]:
    return set(filter(is_our_code, map(_written_class, model.base_model.layers.modules())))


def _surveys_beside_layers(model: PreTrainedModel) -> list[Survey]:
    """Those of the head, the backbone, and the operators that the layers call."""
    operators = (*model.base_model.operators, LAYER_STEPS)
    of_operators = [survey(function) for operator in operators for _, function in operator.plain_functions]
    return [survey(RecurrentCausalLM, HEAD_METHODS), survey(RecurrentBackbone, BACKBONE_METHODS), *of_operators]


def _assigned_method(model: PreTrainedModel) -> str | None:
    surveys = [*map(survey, _our_layer_classes(model)), *_surveys_beside_layers(model)]
    found = {binding.title: binding.value for each in surveys for binding in each.bindings.values()}
    for name, module in model.base_model.layers.named_modules(prefix="layers"):
        found |= {f"{name}.{key}": each for key, each in vars(module).items() if hasattr(type(module), key)}
    for title, value in found.items():
        function = getattr(value, "func", None) or getattr(value, "__func__", value)
        if callable(function) and is_users_code(function):
            return title
    return None


def _has_edited_source(model: PreTrainedModel) -> bool:
    mirrored = (kind for kind in _our_layer_classes(model) if f"{kind.__name__}.forward" in recorded_digests())
    return any(each.edit for each in (*map(survey, mirrored), *_surveys_beside_layers(model)))


def _custom_files(model: PreTrainedModel, classes: dict[str, type], file: str) -> Code:
    require(not _has_edited_source(model), "it has both your classes and edits to read-twice's; move those into yours")
    own = _written_class(model)
    with torch.device("meta"):
        rebuilt = own(copy.deepcopy(model.config))
    built = {name: type(module).__name__ for name, module in rebuilt.named_modules()}
    for name, module in model.named_modules():
        kind = _written_class(module).__name__
        place = name.replace(".original_module", "").replace("._checkpoint_wrapped_module", "")
        is_built = built.get(place) == kind or ".modules_to_save." in name
        require(is_built or not _is_custom(module), f"{name} was set to a {kind}; do that in a subclass's `__init__`")

    parts = _parts_of(model)
    if not is_our_code(own):
        classes = {auto: own for auto, kind in classes.items() if issubclass(own, kind)}
        classes["AutoConfig"] = own.config_class  # type: ignore[attr-defined]
    module = UsersModule()
    for each in (*parts.values(), *classes.values()):
        module.add(each.__name__, each)
    described = {
        "model": None if is_our_code(own) else f"{file}.{own.__name__}",
        "parts": {name: f"{file}.{part.__name__}" for name, part in parts.items()},
    }
    fields = {"auto_map": {auto: f"{file}.{kind.__name__}" for auto, kind in classes.items()}, "custom_code": described}
    text = f"{GENERATED} from the model's own classes. It needs that package.\n\n{module.text}"
    return Code({f"{file}.py": text}, fields)


def check_before_training(model: PreTrainedModel) -> None:
    """Reads the user's source while it is as it was imported, and says now if a checkpoint would be refused."""
    try:
        _custom_code(model)
    except ValueError as error:
        warnings.warn(str(error), stacklevel=3)


# Loading


def class_to_load(cls: Any, name: str, options: dict[str, Any]) -> Any:
    """The class that computes what this checkpoint's own code does: `cls`, or a trusted one from the folder."""
    source = Source(name, options)
    fields = source.read_json("config.json") or {}
    model_type = cls.cache_class.model_type
    if fields.get("model_type") != model_type:
        return cls
    is_trusted = options.get("trust_remote_code") is True
    imported = functools.partial(get_class_from_dynamic_module, pretrained_model_name_or_path=name, **source.options)
    custom = options.get("custom_code", fields.get("custom_code")) or {}
    for part, reference in custom.get("parts", {}).items():
        if is_trusted:
            register(part, imported(reference))
        require(part in REGISTERED, f"{name} uses {part!r}, a part of its own. {TRUST}, or register your own copy.")
    if not is_our_code(cls):
        return cls
    if custom.get("model"):
        require(is_trusted, f"{name} was saved by the subclass {custom['model']}. {TRUST}, or load it with that class.")
        found = imported(custom["model"])
        return found if issubclass(found, cls) else cls  # which then refuses it
    if not (
        fields.get("auto_map") and not fields.get("custom_code") and _has_edited_code(source, model_type, is_trusted)
    ):
        return cls
    require(is_trusted, f"The code in {name} was edited. {TRUST}, or delete those files to use read-twice's own.")
    auto = next(auto for auto, kind in AUTO_CLASSES[model_type].items() if kind is cls)
    return imported(fields["auto_map"][auto])


def _has_edited_code(source: Source, model_type: str, is_trusted: bool) -> bool:
    for name in file_names(model_type):
        if (path := source.find(name)) is None:
            continue
        text = path.read_text("utf-8-sig")
        is_untouched = is_as_generated(text)
        if is_untouched is None and is_trusted:
            warnings.warn(
                f"The code in {source.name} is an earlier release's, so edits to it cannot be told, and read-twice's "
                "own runs instead. To edit it, save the model again first.",
                stacklevel=5,
            )
            return False
        if is_untouched is False and text != remote_files(AUTO_CLASSES[model_type], model_type, False).get(name):
            return True
    return False


def start_new_weights(model: PreTrainedModel, missing: Sequence[str], *arguments: Any) -> list[str]:
    """Gives the weights that the user's code adds to a checkpoint a new model's values. Returns the other `missing`."""
    saved = model.config.custom_code or {}
    own = type(model)
    require(
        not (saved.get("model") and is_our_code(own)),
        f"These weights are those of the subclass {saved.get('model')}, not of a {own.__name__}. Load them with that "
        "class, or pass `custom_code=None` to leave its code out.",
    )
    if not any(map(_is_custom, model.modules())):
        return list(missing)
    is_saved_code = str(saved.get("model")).endswith(f".{own.__name__}") or is_our_code(own)
    is_saved_code &= _parts_of(model).keys() <= saved.get("parts", {}).keys()
    with torch.device("meta"):
        stock = next(filter(is_our_code, own.__mro__))(model.config.without_seams())
    new = set() if is_saved_code else set(missing) - stock.state_dict().keys()
    unsaved = (name for name, _ in model.named_non_persistent_buffers())  # which transformers leaves empty
    new |= {name for name in unsaved if not _is_ours(model.get_submodule(name.rpartition(".")[0]))}
    if new:
        fresh = own(copy.deepcopy(model.config), *arguments)
        for name in sorted(new):
            with torch.no_grad(), suppress(RuntimeError):  # a quantised one stays missing
                target = model.get_parameter_or_buffer(name)
                target.copy_(fresh.get_parameter_or_buffer(name).view_as(target))
                missing = [each for each in missing if each != name]
    return list(missing)
