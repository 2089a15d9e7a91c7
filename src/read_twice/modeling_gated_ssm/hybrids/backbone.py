"""Works out, once a call, where the padding and the documents lie, and tells both kinds of layer.

A function stored on the module would keep pointing at it from `DataParallel`'s replicas, and a change to the class
would reach every model in the process.
"""

import functools
import inspect
from dataclasses import dataclass
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn

from read_twice.runtime.arguments import BOUNDARIES, document_starts
from read_twice.runtime.layout import Layout
from read_twice.support.checks import require

BOUND_FORWARDS = ("forward", "_old_forward")  # accelerate's hooks keep the method that they found under these names


class Fast(nn.Module):
    """The base of the mixins that hold a faster `forward`. In one, `super().forward` is the stock class's."""

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        """The subclass has its stock class's name, so pickle could not find it by that."""
        return _blank, type(self).__bases__, self.__getstate__()


def _blank(mixin: type, stock: type) -> nn.Module:
    return object.__new__(fast_class(mixin, stock))


@functools.cache
def fast_class(mixin: type, stock: type) -> type[nn.Module]:
    """It keeps the name, by which transformers, accelerate and FSDP recognise a module."""
    return type(stock.__name__, (mixin, stock), {"__module__": stock.__module__, "__doc__": stock.__doc__})


def has_stock_forward(module: nn.Module) -> bool:
    """Whether a call reaches the `forward` of the module's class, directly or through accelerate's hook."""
    own = vars(module).get("_old_forward" if "_hf_hook" in vars(module) else "forward")
    return own is None or getattr(own, "__func__", None) is type(module).forward


def make_fast(module: nn.Module, mixin: type) -> None:
    stock: Any = type(module)
    module.__class__ = fast_class(mixin, stock)
    for name in BOUND_FORWARDS:
        if getattr(vars(module).get(name), "__func__", None) is stock.forward:
            setattr(module, name, MethodType(type(module).forward, module))


CACHE_NAMES = ("cache", "past_key_values", "cache_params")  # by transformers' release and family


@dataclass(frozen=True)
class Boundaries:
    """What the mixers get as `boundaries`. A packed call has no padding to skip: each run of it is a document.

    Attributes:
        real: [batch, length], false on padding; None if there is none.
        positions: [batch, length], each token's index in its document; None unless some row holds several.
        spans: those documents, as the kernels take them. They cover the batch, in order.
    """

    real: Tensor | None = None
    positions: Tensor | None = None
    spans: Tensor | None = None

    def skipped(self, like: Tensor) -> Tensor | None:
        """Flags, [batch, length], on the tokens that must leave the states as they are."""
        return None if self.real is None or self.spans is not None else ~self.real.to(like.device)


NO_BOUNDARIES = Boundaries()


class FastBackbone(Fast):
    def __init_subclass__(cls) -> None:
        """Keeps the stock signature, which trainers read."""
        super().__init_subclass__()
        stock: Any = cls.__bases__[1]
        names = list(inspect.signature(stock.forward).parameters)[1:]

        @functools.wraps(stock.forward)
        def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
            return stock.forward(self, **with_boundaries(dict(**dict(zip(names, args, strict=False)), **kwargs)))

        cls.forward = forward


def with_boundaries(arguments: dict[str, Any]) -> dict[str, Any]:
    """A backbone's arguments, completed so that padding changes nothing and packed documents stay apart."""
    tokens = arguments.get("input_ids") if arguments.get("inputs_embeds") is None else arguments["inputs_embeds"]
    if tokens is None:  # transformers refuses this
        return arguments
    batch, length = tokens.shape[:2]
    cache = next((arguments[name] for name in CACHE_NAMES if arguments.get(name) is not None), None)
    mask = arguments.get("attention_mask")
    given = arguments.get("position_ids")
    if given is None:
        arguments["position_ids"] = _positions(mask, cache, tokens)
    if length == 1 and torch.compiler.is_compiling():  # a look at the mask would break the step's graph
        return arguments

    real, starts = _read_mask(mask, cache, tokens)
    flagged = [starts, document_starts(arguments, tokens)]
    arguments = {name: value for name, value in arguments.items() if name not in BOUNDARIES}
    positions = _text_positions(given)
    if length > 1 and positions is not None and mask is None:  # transformers' attention parts documents at any jump
        flagged.append(_changes(positions - torch.arange(length, device=positions.device)).expand(batch, length))
    if length > 1:
        flags = [each.to(tokens.device) for each in flagged if each is not None]
        starts = functools.reduce(torch.logical_or, flags) if flags else None
        layout = Layout(batch, length, tokens.new_zeros(batch, dtype=torch.long), real, positions, starts)
        if layout.packed:
            return _packed(arguments, layout, cache)
    return arguments if real is None else arguments | {"boundaries": Boundaries(real)}


def _positions(mask: Any, cache: Any, tokens: Tensor) -> Tensor:
    """Stock models count padding too, and Bamba starts again at 0 in every call."""
    length = tokens.shape[1]
    if isinstance(mask, Tensor) and mask.dim() == 2 and mask.shape[1] >= length:
        return (mask.to(tokens.device).bool().cumsum(1)[:, -length:] - 1).clamp(min=0)
    past = 0 if cache is None else cache.get_seq_length()
    return (torch.arange(length, device=tokens.device) + past).expand(len(tokens), length)


def _text_positions(given: Tensor | None) -> Tensor | None:
    """Qwen3.5 may get three rows of positions in an image, with or without one for the text before them."""
    if given is None or given.dim() == 2:
        return given
    return given[0] if len(given) == 4 else None


def _changes(numbers: Tensor) -> Tensor:
    return numbers.diff(dim=1, prepend=numbers[:, :1]) != 0


def _read_mask(mask: Any, cache: Any, tokens: Tensor) -> tuple[Tensor | None, Tensor | None]:
    """Flags on this call's real tokens, or None if all are; and on those at which the mask begins a document."""
    batch, length = tokens.shape[:2]
    mask = mask.get("linear_attention") if isinstance(mask, dict) else mask
    if mask is None:
        return None, None
    require(
        isinstance(mask, Tensor) and mask.dim() in (2, 4),
        "Recurrent layers need an `attention_mask` that is a tensor of two or four dimensions.",
    )
    if mask.dim() == 2:
        numbers = mask[:, -length:].to(tokens.device).long()
        real = numbers != 0
        starts = _changes(numbers.cummax(1).values) if length > 1 else None  # some collators number the documents
    else:
        seen = mask[:, 0] > _hidden_value(mask) / 2
        seen = seen.to(tokens.device).expand(batch, -1, -1)
        past = 0 if cache is None else int(cache.get_seq_length())
        real = seen.diagonal(past, 1, 2)
        starts = real & ~seen.tril(past - 1).any(2)  # a token that sees none before it
    return None if real.all() else real, starts


def _hidden_value(mask: Tensor) -> float:
    """What a mask of four dimensions holds where a token may not see another."""
    return torch.finfo(mask.dtype).min if mask.is_floating_point() else 0


def _packed(arguments: dict[str, Any], layout: Layout, cache: Any) -> dict[str, Any]:
    """Attention keeps documents apart only when it has positions that restart, no mask and no cache."""
    require(
        cache is None and not arguments.get("use_cache"),
        "A cache holds one sequence a row, but this call packs several documents into a row. Pass `use_cache=False`.",
    )
    starts = layout.positions == 0
    real = layout.mask
    if real is not None:
        starts = layout.restore(starts, starts[:, 0]) & real
        require(
            not (_changes(real.long()) & real & ~starts).any(),
            "A packed row has padding inside a document. Pad only between documents, or at the ends.",
        )
        layout = Layout(layout.batch, layout.length, layout.past, starts=starts | _changes(real.long()))
    positions = layout.positions
    given = arguments["position_ids"]
    sizes = layout.document_spans[:, 2]
    ends = torch.nn.functional.pad(sizes.cumsum(0), (1, 0)).int()
    longest = int(sizes.max())
    mask: Any = arguments.get("attention_mask")
    if isinstance(mask, Tensor) and mask.dim() == 4:  # it may say more than where the documents lie
        documents: Any = layout.documents
        is_apart = documents[:, None, :, None] != documents[:, None, None, :]
        mask = mask.masked_fill(is_apart.to(mask.device), _hidden_value(mask))
    else:
        mask = None
    return arguments | {
        "boundaries": Boundaries(real, positions, layout.spans),
        "position_ids": positions if given.dim() == 2 else torch.cat([positions[None], given[-3:]]),
        "attention_mask": mask,
        "use_cache": False,
        # For flash attention, to which Granite passes no positions.
        **{"cu_seq_lens_q": ends, "cu_seq_lens_k": ends, "max_length_q": longest, "max_length_k": longest},
    }
