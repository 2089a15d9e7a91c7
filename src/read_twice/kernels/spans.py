"""Sequences inside a batch, and the loops over them that the torch paths share.

Operators take tensors of shape [batch, length, ...] and `spans`: an int64 tensor [sequences, 3] that holds each
sequence's row, start and length. Spans do not overlap, each has its own state, and outputs outside
them are zero.
`None` stands for one sequence a row, of full length.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

States = tuple[Tensor, ...]
Step = Callable[[Sequence[Tensor], States], tuple[Tensor | None, States]]
# exp(-30) is 1e-13. The floor keeps products of decays out of the slow subnormal range, and running sums small
# enough to subtract accurately.
LOG_FLOOR = -30.0


def fade(log_decay: Tensor) -> Tensor:
    return log_decay.clamp(LOG_FLOOR, 0).exp()


def row_spans(lengths: Tensor) -> Tensor:
    """One sequence a row, made of the row's first `lengths` tokens."""
    rows = torch.arange(lengths.shape[0], device=lengths.device)
    return torch.stack([rows, torch.zeros_like(rows), lengths], dim=1)


def example_spans(device: torch.device, length: int) -> Tensor:
    """Of one row that is padded, if it is long enough, for an operator's check on first use."""
    return torch.tensor([[0, 0, max(1, length - 5)]], device=device)


def list_spans(spans: Tensor | None, batch: int, length: int) -> list[list[int]]:
    return [[row, 0, length] for row in range(batch)] if spans is None else spans.tolist()


def check_shapes(**expected: tuple[Tensor | None, Sequence[int]]) -> None:
    for name, (tensor, shape) in expected.items():
        if tensor is not None and tuple(tensor.shape) != tuple(shape):
            raise ValueError(f"`{name}` has shape {tuple(tensor.shape)}, but the other inputs need {tuple(shape)}.")


def scan_chunks(
    step: Step, inputs: Sequence[Tensor], states: States, spans: Tensor | None, size: int
) -> tuple[Tensor | None, States]:
    """Calls `step(chunks, states)` on consecutive chunks of all sequences at once.

    Chunks are [sequences, at most `size`, ...], with zeros past a sequence's end. Sequences that have ended leave the
    batch, so the work is linear in the number of tokens however uneven the lengths are.
    """
    if spans is None:
        outputs = []
        for chunks in zip(*(tensor.split(size, dim=1) for tensor in inputs), strict=True):
            output, states = step(chunks, states)
            outputs += [] if output is None else [output]
        return (torch.cat(outputs, dim=1) if outputs else None), states

    batch, length = inputs[0].shape[:2]
    size = min(size, length)
    order = spans[:, 2].argsort(descending=True, stable=True)
    rows, starts, lengths = spans[order].unbind(1)
    chunk_counts = ((lengths + size - 1) // size).clamp(min=1)
    active = torch.arange(int(chunk_counts[0]), device=spans.device)[:, None] < chunk_counts
    chunk, sequence = active.nonzero(as_tuple=True)
    offsets = chunk[:, None] * size + torch.arange(size, device=spans.device)
    inside = offsets < lengths[sequence, None]
    # Index `batch * length` is one extra token of zeros.
    index = torch.where(inside, (rows * length + starts)[sequence, None] + offsets, batch * length).flatten()
    counts = active.sum(1).tolist()

    def gather(tensor: Tensor) -> Sequence[Tensor]:
        flat = torch.cat([tensor.flatten(0, 1), tensor.new_zeros(1, *tensor.shape[2:])])
        return flat.index_select(0, index).unflatten(0, (-1, size)).split(counts)

    states = tuple(state[order] for state in states)
    outputs = []
    ended = []
    for count, chunks in zip(counts, zip(*map(gather, inputs), strict=True), strict=True):
        if count < states[0].shape[0]:
            ended.append(tuple(state[count:] for state in states))
            states = tuple(state[:count] for state in states)
        output, states = step(chunks, states)
        outputs += [] if output is None else [output]
    states = tuple(torch.cat(parts)[order.argsort()] for parts in zip(states, *reversed(ended), strict=True))
    if not outputs:
        return None, states
    joined = torch.cat(outputs).flatten(0, 1)
    scattered = joined.new_zeros(batch * length + 1, *joined.shape[1:]).index_add(0, index, joined)
    return scattered[:-1].unflatten(0, (batch, length)), states


def check_attention_shapes(q: Tensor, keys: Tensor, values: Tensor, positions: Tensor | None) -> None:
    """Refuses keys, values or positions that do not fit the queries."""
    batch, length, heads, width = q.shape
    span, groups = keys.shape[1:3]
    if heads % groups or span < length:
        raise ValueError(f"`keys` of shape {tuple(keys.shape)} do not fit queries of shape {tuple(q.shape)}.")
    check_shapes(
        keys=(keys, (batch, span, groups, width)), values=(values, keys.shape), positions=(positions, (batch, length))
    )
