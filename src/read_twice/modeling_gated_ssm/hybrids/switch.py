"""Switches one of transformers' recurrent models to our kernels, once they agree with its own modules."""

import copy
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, NamedTuple, TypeVar

import torch
import transformers
from torch import Tensor, nn
from transformers import DynamicCache, PreTrainedModel
from transformers.utils import logging

from read_twice.modeling_gated_ssm.hybrids.attention import FastAttention
from read_twice.modeling_gated_ssm.hybrids.backbone import Fast, FastBackbone, has_stock_forward, make_fast
from read_twice.modeling_gated_ssm.hybrids.layers import FastCentredNorm, FastLinear, FastMLP, FastNorm
from read_twice.modeling_gated_ssm.hybrids.mixers import FastDeltaNet, FastMamba2, FastMixer
from read_twice.runtime.backbone import RecurrentBackbone
from read_twice.support.checks import require
from read_twice.support.dependencies import NEWEST_TESTED, warn_if_untested

PROMPT_TOKENS = 7
FLOAT32_TOLERANCE, NARROW_TOLERANCE = 0.01, 0.1  # of the output's norm


class RecordedCall(NamedTuple):
    module: nn.Module
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    output: Tensor


class _Finished(Exception):
    """Ends a forward pass once it has reached every module that is wanted."""


@contextmanager
def _in_inference(root: nn.Module) -> Iterator[None]:
    modes = {module: module.training for module in root.modules()}
    root.eval()
    verbosity = logging.get_verbosity()
    logging.set_verbosity_error()  # the stock layers would say that they are slow
    try:
        with torch.no_grad():
            yield
    finally:
        logging.set_verbosity(verbosity)
        for module, is_training in modes.items():
            module.training = is_training


def record_calls(backbone: PreTrainedModel, in_prompt: list[nn.Module], in_step: list[nn.Module]) -> list[RecordedCall]:
    """Each module's first call while the backbone reads a short prompt, or else takes the step after it."""
    ids = torch.arange(1, PROMPT_TOKENS + 2)[None] % backbone.config.vocab_size
    ids = ids.to("cpu" if backbone.device.type == "meta" else backbone.device)
    cache = DynamicCache(config=backbone.config)
    last = ids[:, -1:]
    with _in_inference(backbone):
        of_prompt = _record(backbone, in_prompt + in_step, {"input_ids": ids[:, :-1], "cache": cache})
        step = {"input_ids": last, "position_ids": torch.full_like(last, PROMPT_TOKENS), "cache": cache}
        of_step = _record(backbone, in_step, step) if in_step else []
    return [call for call in of_prompt if call.module in in_prompt] + of_step


def _record(backbone: nn.Module, modules: list[nn.Module], inputs: Mapping[str, Any]) -> list[RecordedCall]:
    given: dict[nn.Module, Any] = {}
    calls: dict[nn.Module, RecordedCall] = {}

    def before(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if module not in given:
            given[module] = copy.deepcopy((args, kwargs))  # the call writes to the cache

    def after(module: nn.Module, _: Any, output: Any) -> None:
        args, kwargs = given[module]
        calls.setdefault(module, RecordedCall(module, args, kwargs, _first_tensor(output).clone()))
        if len(calls) == len(modules):
            raise _Finished

    with ExitStack() as hooks, suppress(_Finished):
        for module in modules:
            hooks.enter_context(module.register_forward_pre_hook(before, with_kwargs=True))
            hooks.enter_context(module.register_forward_hook(after))
        backbone(**inputs, use_cache=True)
    return list(calls.values())


def _first_tensor(output: Any) -> Tensor:
    return output if isinstance(output, Tensor) else output[0]


def gives_the_same(call: RecordedCall) -> bool:
    """Whether the module, as it is now, repeats its recorded output."""
    with _in_inference(call.module):
        found = _first_tensor(call.module(*call.args, **call.kwargs)).float()
        expected = call.output.float()
    is_narrow = any(tensor.element_size() < 4 for tensor in (call.output, *call.module.parameters()))
    tolerance = NARROW_TOLERANCE if is_narrow or torch.is_autocast_enabled(found.device.type) else FLOAT32_TOLERANCE
    return found.shape == expected.shape and not bool((found - expected).norm() > tolerance * expected.norm())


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
    calls = _stock_calls(changes)
    before = [(module, type(module), dict(vars(module))) for module, _ in changes]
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
