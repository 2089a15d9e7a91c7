"""Calls flash-linear-attention's Triton kernels of the gated delta rule."""

import torch
from fla.ops.gated_delta_rule import chunk_gated_delta_rule, fused_recurrent_gated_delta_rule
from torch import Tensor


def delta_fla(
    q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor, state: Tensor, spans: Tensor | None
) -> tuple[Tensor, ...]:
    batch, length = v.shape[:2]
    if spans is None and length:
        return _call(q, k, v, log_decay, beta, state, None)
    if spans is None or not bool(spans[:, 2].any()):
        return state.clone(), torch.zeros_like(v)

    # Its sequences of different lengths lie end to end in one row, and here none of them is empty.
    used = spans[:, 2].nonzero()[:, 0]
    rows, starts, lengths = spans[used].unbind(1)
    bounds = torch.nn.functional.pad(lengths.cumsum(0), (1, 0))
    shifts = (rows * length + starts - bounds[:-1]).repeat_interleave(lengths)
    places = shifts + torch.arange(len(shifts), device=spans.device)  # of each token, in the flattened batch
    q, k, values, log_decay, beta = (tensor.flatten(0, 1)[None, places] for tensor in (q, k, v, log_decay, beta))
    final, joined = _call(q, k, values, log_decay, beta, state[used], bounds)
    output = v.new_zeros(batch * length, *v.shape[2:]).index_copy(0, places, joined[0])
    return state.index_copy(0, used, final), output.view_as(v)


def _call(
    q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor, state: Tensor, bounds: Tensor | None
) -> tuple[Tensor, Tensor]:
    is_step = v.shape[1] == 1 and not torch.is_grad_enabled()  # that kernel has no gradients
    kernel = fused_recurrent_gated_delta_rule if is_step else chunk_gated_delta_rule
    heads_per_group = v.shape[2] // k.shape[2]  # its earlier releases want a key for every head
    output, final = kernel(
        q.to(v.dtype).repeat_interleave(heads_per_group, dim=2),
        k.to(v.dtype).repeat_interleave(heads_per_group, dim=2),
        v,
        g=log_decay,
        beta=beta.to(v.dtype),
        scale=1.0,
        initial_state=state,
        output_final_state=True,
        cu_seqlens=bounds,
    )
    return final, output
