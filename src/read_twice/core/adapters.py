"""What PEFT must know about these models, and what they must know about its adapters."""

from typing import Any

from torch import nn


def register_lora_targets(model_type: str, pattern: str) -> None:
    """What LoRA adapts when `target_modules` is not given."""
    try:
        from peft.utils import TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING as targets
    except ImportError:  # a Hub repository's copy of this code needs only transformers and torch
        return
    targets.setdefault(model_type, pattern)


def adapted_layers(model: nn.Module) -> list[Any]:
    return [module for module in model.modules() if hasattr(type(module), "get_base_layer")]


def adapters_at_work(model: nn.Module) -> list[str]:
    """The active adapters, or none while they are turned off."""
    layers = adapted_layers(model)
    return [] if not layers or layers[0].disable_adapters else list(layers[0].active_adapters)
