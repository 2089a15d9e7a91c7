"""Compares switched modules with transformers' own, whose code a new release may have changed."""

import copy
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import DynamicCache, PreTrainedModel
from transformers.utils import logging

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
    cache, last = DynamicCache(config=backbone.config), ids[:, -1:]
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
        found, expected = _first_tensor(call.module(*call.args, **call.kwargs)).float(), call.output.float()
    is_narrow = any(tensor.element_size() < 4 for tensor in (call.output, *call.module.parameters()))
    tolerance = NARROW_TOLERANCE if is_narrow or torch.is_autocast_enabled(found.device.type) else FLOAT32_TOLERANCE
    return found.shape == expected.shape and not bool((found - expected).norm() > tolerance * expected.norm())
