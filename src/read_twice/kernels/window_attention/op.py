"""The entry point of window attention."""

from typing import NamedTuple

import torch
from torch import Tensor

from read_twice.kernels.dispatch import Operator, example_tensors, needs_gradient
from read_twice.kernels.spans import check_attention_shapes, check_shapes
from read_twice.kernels.window_attention.blocked import window_blocked
from read_twice.kernels.window_attention.native import window_native
from read_twice.kernels.window_attention.reference import window_reference


class SinkInputs(NamedTuple):
    """Each document's first tokens, which a query sees once they have left its window.

    Attributes:
        queries: [batch, length, heads, width], with which the sinks are scored.
        keys: [sequences, sinks, groups, width].
        values: likewise.
        documents: [batch, length], each token's sequence. None if every row is one.
    """

    queries: Tensor
    keys: Tensor
    values: Tensor
    documents: Tensor | None = None


def attend_window(
    q: Tensor, keys: Tensor, values: Tensor, positions: Tensor, sinks: SinkInputs | None = None
) -> tuple[Tensor, Tensor | None]:
    """Each query attends to its own token and to at most `memory` earlier ones of its document, and to any sinks.

    Shapes: q is [batch, length, heads, width]. keys and values are [batch, memory + length, groups, width], oldest
    first, and end with the queries' own tokens; consecutive heads share a group. positions is [batch, length], each
    token's index in its document. No input is written to.

    Returns the output, shaped like q, and with `sinks` their share of each query's attention, [batch, length, heads].
    """
    check_attention_shapes(q, keys, values, positions)
    batch, length, _, width = q.shape
    groups = keys.shape[2]
    if sinks is not None:
        sequences = batch if sinks.documents is None else sinks.keys.shape[0]
        check_shapes(
            sink_queries=(sinks.queries, q.shape),
            sink_keys=(sinks.keys, (sequences, sinks.keys.shape[1], groups, width)),
            sink_values=(sinks.values, sinks.keys.shape),
            documents=(sinks.documents, (batch, length)),
        )
    args = q, keys, values, positions, *(sinks or (None, None, None, None))
    if torch.compiler.is_compiling() or (needs_gradient(*args) and WINDOW_ATTENTION.choose(q.device)[0] == "cpu"):
        results = window_blocked(*args)
    else:
        results = WINDOW_ATTENTION(q, width, *args)
    return results[0], None if sinks is None else results[1]


def _window_sizes(q: Tensor, keys: Tensor, *_: Tensor | None) -> tuple[int, ...]:
    return q.shape[2] // keys.shape[2], q.shape[3]


def _window_example(
    device: torch.device, dtype: torch.dtype, length: int, per_group: int = 2, width: int = 64
) -> tuple[Tensor | None, ...]:
    memory = 70
    queries = ((1, length, per_group, width), dtype, False)
    sinks = ((1, 2, 1, width), torch.float32, False)
    tokens = ((1, memory + length, 1, width), torch.float32, False)
    q, keys, values, *for_sinks = example_tensors(device, queries, tokens, tokens, queries, sinks, sinks)
    return q, keys, values, torch.arange(memory + 5, memory + 5 + length, device=device)[None], *for_sinks, None


WINDOW_ATTENTION = Operator(
    "window attention",
    {"reference": window_reference, "torch": window_blocked, "cpu": window_native},
    _window_example,
    follows_autocast=True,
    sizes=_window_sizes,
)
