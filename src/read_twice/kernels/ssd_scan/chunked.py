"""The Mamba-2 scan in chunks: a masked matrix product inside a chunk, the state between chunks."""

from collections.abc import Sequence

import torch
from torch import Tensor

from read_twice.kernels.spans import LOG_FLOOR, States, fade, scan_chunks

CHUNK = 64


def scan_chunked(
    x: Tensor, dt: Tensor, rate: Tensor, b: Tensor, c: Tensor, skip: Tensor, state: Tensor, spans: Tensor | None
) -> tuple[Tensor, ...]:
    return scan_gated(x, dt, dt, rate, b, c, skip, state, spans)


def scan_gated(
    x: Tensor,
    dt: Tensor,
    decay_dt: Tensor,
    rate: Tensor,
    b: Tensor,
    c: Tensor,
    skip: Tensor,
    state: Tensor,
    spans: Tensor | None,
) -> tuple[Tensor, ...]:
    """The scan in which a token writes with the step `dt`, and its gate is exp(-decay_dt rate)."""
    if x.shape[1] == 0:
        return state.clone(), x.clone()
    groups, width = b.shape[2], x.shape[3]

    def step(chunks: Sequence[Tensor], states: States) -> tuple[Tensor, States]:
        # Letters: s sequence, g group, h head in its group, t token, n state, p width. The state is [s, g, n, h, p],
        # so that reading it and writing it are one matrix product each for all the heads of a group.
        (state,) = states
        x, dt, decay_dt, b, c = (chunk.float() for chunk in chunks)
        log_decay = (-decay_dt * rate).clamp(min=LOG_FLOOR)
        elapsed = log_decay.cumsum(1).unflatten(2, (groups, -1)).transpose(1, 2)  # s g t h
        written = (x * dt[..., None]).unflatten(2, (groups, -1)).transpose(1, 2)  # s g t h p
        b, c = b.transpose(1, 2), c.transpose(1, 2)  # s g t n

        by_head = elapsed.mT.contiguous()
        scores = (c @ b.mT).tril()[:, :, None] * fade(by_head[..., :, None] - by_head[..., None, :])  # s g h t t
        inside = (scores @ written.transpose(2, 3)).transpose(2, 3)
        past = (c @ state.flatten(3)).unflatten(3, (-1, width))
        output = torch.addcmul(inside, past, fade(elapsed)[..., None]).transpose(1, 2).flatten(2, 3)

        total = elapsed[:, :, -1:]
        update = (b.mT @ (written * fade(total - elapsed)[..., None]).flatten(3)).unflatten(3, (-1, width))
        return torch.addcmul(output, x, skip[:, None]), (torch.addcmul(update, state, fade(total)[..., None]),)

    grouped = state.unflatten(1, (groups, -1)).transpose(2, 3)
    output, (grouped,) = scan_chunks(step, (x, dt, decay_dt, b, c), (grouped,), spans, CHUNK)
    assert output is not None
    return grouped.transpose(2, 3).flatten(1, 2).contiguous(), output.to(x.dtype)
