"""Attention over all earlier tokens: window attention whose window never fills."""

import torch
from torch import Tensor
from torch.nn import functional as F

from read_twice.kernels.dispatch import Operator, example_tensors, needs_gradient
from read_twice.kernels.spans import check_attention_shapes
from read_twice.kernels.window_attention.native import window_native
from read_twice.kernels.window_attention.reference import window_reference

NO_SINKS = None, None, None, None


def attend_full(q: Tensor, keys: Tensor, values: Tensor, positions: Tensor | None) -> Tensor:
    """Each query attends to its own token and to all earlier ones of its document.

    Args:
        q: [batch, length, heads, width].
        keys: [batch, earlier + length, groups, width], oldest first. They end with the queries' own tokens.
        values: likewise.
        positions: [batch, length], each token's index in its document. None if each row's document starts at key 0.

    Returns:
        The output, shaped like q.
    """
    check_attention_shapes(q, keys, values, positions)
    width = q.shape[3]
    args = q, keys, values, positions
    if torch.compiler.is_compiling() or (needs_gradient(*args) and FULL_ATTENTION.choose(q.device)[0] == "cpu"):
        return _full_fused(*args)[0]
    return FULL_ATTENTION(q, width, *args)[0]


def _own_places(q: Tensor, keys: Tensor) -> Tensor:
    """[batch, length], the index of each query's own key."""
    return torch.arange(keys.shape[1] - q.shape[1], keys.shape[1], device=q.device).expand(q.shape[:2])


def _full_reference(q: Tensor, keys: Tensor, values: Tensor, positions: Tensor | None) -> tuple[Tensor, ...]:
    """The window's reference, with enough unused slots before the keys that no token leaves it."""
    positions = _own_places(q, keys) if positions is None else positions
    unused = (0, 0, 0, 0, q.shape[1], 0)
    return window_reference(q, F.pad(keys, unused), F.pad(values, unused), positions, *NO_SINKS)


def _full_fused(q: Tensor, keys: Tensor, values: Tensor, positions: Tensor | None) -> tuple[Tensor, ...]:
    dtype = torch.float32 if q.is_cpu else q.dtype  # narrow types are very slow on most CPUs
    q_by_head, k_by_head, v_by_head = (part.to(dtype).transpose(1, 2) for part in (q, keys, values))
    if positions is None and keys.shape[1] == q.shape[1]:
        output = F.scaled_dot_product_attention(q_by_head, k_by_head, v_by_head, is_causal=True, enable_gqa=True)
    else:
        own_places = _own_places(q, keys)
        reach = own_places if positions is None else positions
        distance = own_places[..., None] - torch.arange(keys.shape[1], device=q.device)  # [batch, length, keys]
        visible = (distance >= 0) & (distance <= reach[..., None])
        output = F.scaled_dot_product_attention(q_by_head, k_by_head, v_by_head, visible[:, None], enable_gqa=True)
    return (output.transpose(1, 2).to(q.dtype),)


def _full_native(q: Tensor, keys: Tensor, values: Tensor, positions: Tensor | None) -> tuple[Tensor, ...]:
    positions = _own_places(q, keys) if positions is None else positions
    return window_native(q, keys, values, positions, *NO_SINKS, is_full=True)


def _full_sizes(q: Tensor, keys: Tensor, *_: Tensor | None) -> tuple[int, ...]:
    return q.shape[2] // keys.shape[2], q.shape[3]


def _full_example(
    device: torch.device, dtype: torch.dtype, length: int, per_group: int = 2, width: int = 64
) -> tuple[Tensor | None, ...]:
    queries = (1, length, per_group, width), dtype, False
    tokens = (1, 70 + length, 1, width), torch.float32, False
    return *example_tensors(device, queries, tokens, tokens), torch.arange(65, 65 + length, device=device)[None]


FULL_ATTENTION = Operator(
    "full attention",
    {"reference": _full_reference, "torch": _full_fused, "cpu": _full_native},
    _full_example,
    follows_autocast=True,
    sizes=_full_sizes,
)
