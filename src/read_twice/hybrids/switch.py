"""Switches one of transformers' recurrent models to our kernels."""

from typing import TypeVar

import transformers
from torch import nn

from read_twice.core.backbone import RecurrentBackbone
from read_twice.hybrids.backbone import FastBackbone
from read_twice.hybrids.check import RecordedCall, gives_the_same, record_calls
from read_twice.hybrids.layers import FastCentredNorm, FastLinear, FastNorm
from read_twice.hybrids.mixers import FastDeltaNet, FastMamba2, FastMixer
from read_twice.hybrids.mlp import FastMLP
from read_twice.hybrids.native_attention import FastAttention
from read_twice.hybrids.subclass import Fast, has_stock_forward, make_fast
from read_twice.support.checks import require
from read_twice.support.versions import NEWEST_TESTED, warn_if_untested

Model = TypeVar("Model", bound=nn.Module)

SUPPORTED = "Mamba-2, Granite 4.0-H, Falcon-H1, Nemotron-H, Bamba, Zamba2, Qwen3-Next and Qwen3.5"
PACKING_NEEDS = f"--packing needs a JRT or GatedSSM model, or one of {SUPPORTED}."
# The names of transformers' classes, by what replaces their `forward`.
CLASSES: dict[type[Fast], tuple[str, ...]] = {
    FastBackbone: (
        "Mamba2Model", "GraniteMoeHybridModel", "FalconH1Model", "NemotronHModel", "BambaModel", "Zamba2Model",
        "Qwen3NextModel", "Qwen3_5TextModel", "Qwen3_5MoeTextModel",
    ),
    FastMamba2: (
        "Mamba2Mixer", "GraniteMoeHybridMambaLayer", "FalconH1Mixer", "NemotronHMamba2Mixer", "BambaMixer",
        "Zamba2MambaMixer",
    ),
    FastDeltaNet: ("Qwen3NextGatedDeltaNet", "Qwen3_5GatedDeltaNet", "Qwen3_5MoeGatedDeltaNet"),
    FastMLP: ("GraniteMoeHybridMLP", "FalconH1MLP", "BambaMLP", "Qwen3NextMLP", "Qwen3_5MLP", "Qwen3_5MoeMLP"),
    FastAttention: ("GraniteMoeHybridAttention", "FalconH1Attention", "NemotronHAttention", "BambaAttention"),
    FastNorm: tuple(
        f"{family}RMSNorm{kind}"
        for family in ("Mamba2", "GraniteMoeHybrid", "FalconH1", "NemotronH", "Bamba", "Zamba2")
        for kind in ("", "Gated")
    ),
    FastCentredNorm: ("Qwen3NextRMSNorm", "Qwen3_5RMSNorm", "Qwen3_5MoeRMSNorm"),
}  # fmt: skip
MIXINS = {name: mixin for mixin, names in CLASSES.items() for name in names}


class KernelMismatchError(ValueError):
    """The installed transformers computes a layer otherwise than our kernels do."""


def use_fast_kernels(model: Model) -> Model:
    """Switches this model, and no other, to our scan and convolution, and on a CPU to our norms and projections.

    Its weights, cache and saved files stay transformers'. Afterwards padding anywhere in a row changes nothing, and
    packed documents stay apart. On a transformers older than 5.27 it warns, and changes nothing.

    It first compares one switched module of each kind with the stock one, and refuses if they differ.

    Args:
        model: transformers' Mamba-2, Granite 4.0-H, Falcon-H1, Nemotron-H, Bamba, Zamba2, Qwen3-Next or Qwen3.5, or a
            wrapper around one. Our own models run these kernels already, and are left as they are.

    Returns:
        The same model.
    """
    if any(isinstance(module, RecurrentBackbone) for module in model.modules()):
        return model
    require(is_hybrid(model), f"Our kernels serve transformers' own {SUPPORTED}, not {type(model).__name__}.")
    warn_if_untested()
    changes = [(module, mixin) for module in model.modules() if (mixin := _mixin_for(module))]
    for module, mixin in changes:
        _require_replaceable(module, mixin)
    changes = [change for change in changes if has_stock_forward(change[0])]  # a norm may run another library's kernel
    calls, before = _stock_calls(changes), [(module, type(module), dict(vars(module))) for module, _ in changes]
    for module, mixin in changes:
        make_fast(module, mixin)
    if differing := [type(call.module).__name__ for call in calls if not gives_the_same(call)]:
        for module, stock, attributes in before:
            module.__class__ = stock
            vars(module).update(attributes)
        raise KernelMismatchError(
            f"Our kernels do not compute what `{differing[0]}` does in transformers {transformers.__version__}, so the "
            f"model is unchanged. Use it as it is, upgrade read-twice, or install transformers "
            f"{NEWEST_TESTED['transformers']}."
        )
    return model


def _stock_calls(changes: list[tuple[nn.Module, type[Fast]]]) -> list[RecordedCall]:
    """A call of the first module of each class that is about to change. None if the weights are not at hand."""
    backbone = next((module for module, mixin in changes if mixin is FastBackbone), None)
    if backbone is None or not _has_whole_weights(backbone):
        return []
    inside = set(backbone.modules())
    firsts = {type(module): (module, mixin) for module, mixin in reversed(changes) if module in inside}
    in_step = [module for module, mixin in firsts.values() if mixin is FastAttention]  # it changes only a decode step
    in_prompt = [module for module, mixin in firsts.values() if mixin not in (FastAttention, FastBackbone)]
    return record_calls(backbone, in_prompt, in_step)


def _has_whole_weights(backbone: nn.Module) -> bool:
    is_sharded = any(hasattr(module, "unshard") for module in backbone.modules())
    is_offloaded = any(hasattr(module, "_hf_hook") for module in backbone.modules())
    are_absent = any((weight.is_meta and not is_offloaded) or not weight.numel() for weight in backbone.parameters())
    return not (is_sharded or are_absent)


def is_hybrid(model: nn.Module) -> bool:
    """Whether it is, or wraps, one of transformers' models that `use_fast_kernels` serves."""
    mixins = {_mixin_of_class(type(module)) for module in model.modules()}
    return FastBackbone in mixins and bool(mixins & {FastMamba2, FastDeltaNet})


def keeps_documents_apart(model: nn.Module) -> bool:
    """Whether it is one of ours, or a hybrid that has been switched."""
    return any(isinstance(module, RecurrentBackbone | FastBackbone) for module in model.modules())


def _mixin_of_class(kind: type) -> type[Fast] | None:
    """A repository's own code may use the same names for other layers."""
    if kind is nn.Linear:
        return FastLinear
    return MIXINS.get(kind.__name__) if kind.__module__.startswith("transformers.models.") else None


def _mixin_for(module: nn.Module) -> type[Fast] | None:
    return None if isinstance(module, Fast) else _mixin_of_class(type(module))


def _require_replaceable(module: nn.Module, mixin: type[Fast]) -> None:
    name = type(module).__name__
    if issubclass(mixin, FastMixer | FastBackbone):
        require(
            has_stock_forward(module),
            f"Another library has replaced `{name}.forward`. Load the model again, without `use_kernels=True`, and "
            "call `use_fast_kernels` first.",
        )
    if issubclass(mixin, FastMixer):
        require(module.activation in ("silu", "swish"), f"Our convolution ends in silu, not in {module.activation}.")
