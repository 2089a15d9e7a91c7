"""Linear attention over features that the caller has computed. It has only a torch path."""

from collections.abc import Sequence

import torch
from torch import Tensor

from read_twice.kernels.dispatch import in_full_precision
from read_twice.kernels.prefix_attention.chunked import CHUNK
from read_twice.kernels.spans import States, scan_chunks


def attend_features(
    q: Tensor, k: Tensor, v: Tensor, state: States, spans: Tensor | None = None, log_decay: Tensor | None = None
) -> tuple[Tensor, States]:
    """As `attend`, but q and k are [batch, length, heads, features], and a token's score is their product."""
    *end, output = in_full_precision(_attend_features, v.device, q, k, v, *state, log_decay, spans)
    return output, tuple(end)


def absorb_features(
    k: Tensor, v: Tensor, state: States, spans: Tensor | None = None, log_decay: Tensor | None = None
) -> States:
    """The state that `attend_features` would leave."""
    return in_full_precision(_attend_features, v.device, None, k, v, *state, log_decay, spans)


def _attend_features(
    q: Tensor | None, k: Tensor, v: Tensor, sums: Tensor, norms: Tensor, log_decay: Tensor | None, spans: Tensor | None
) -> tuple[Tensor, ...]:
    rates = sums.new_zeros(k.shape[2]) if log_decay is None else log_decay

    def step(chunks: Sequence[Tensor], states: States) -> tuple[Tensor | None, States]:
        sums, norms = states
        real, keys, values, *queries = (chunk.transpose(1, 2).float() for chunk in chunks)  # [sequences, heads, t, ...]
        elapsed = real.cumsum(2) * rates[:, None, None]
        output = None
        if queries:
            scores = (queries[0] @ keys.mT).tril()
            total = scores.sum(-1, keepdim=True) + queries[0] @ norms[..., None]
            recent = (scores * (elapsed - elapsed.mT).clamp(max=0).exp()) @ values
            past = (queries[0] @ sums) * elapsed.exp()
            output = ((recent + past) / torch.where(total == 0, 1, total)).transpose(1, 2)  # zero past a sequence's end
        whole = elapsed[:, :, -1:]
        sums = sums * whole.exp() + keys.mT @ (values * (whole - elapsed).exp())
        return output, (sums, norms + keys.sum(2))

    inputs = [k.new_ones(*k.shape[:3], 1), k, v] + ([] if q is None else [q])
    output, states = scan_chunks(step, inputs, (sums, norms), spans, CHUNK)
    return states if output is None else (*states, output.to(v.dtype))
