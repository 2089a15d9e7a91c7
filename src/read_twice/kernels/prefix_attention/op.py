"""The entry points of prefix linear attention.

The paper's operator is `absorb` on the encoder's keys and values, then `attend` from the state that leaves.

Shapes: q and k are [batch, length, heads, f]; v is [batch, length, heads, width]. A state is two float32 tensors, the
sums [sequences, heads, features, width] and the norms [sequences, heads, features]. No input is written to.
"""

from typing import Any

import torch
from torch import Tensor

from read_twice.kernels.dispatch import Operator, example_tensors, in_full_precision, needs_gradient, operator_name
from read_twice.kernels.prefix_attention.chunked import attend_chunked
from read_twice.kernels.prefix_attention.features import feature_count, keeping_no_tables, query_features
from read_twice.kernels.prefix_attention.native import attend_native, attend_native_backward
from read_twice.kernels.prefix_attention.reference import attend_reference
from read_twice.kernels.spans import check_shapes, example_spans

State = tuple[Tensor, Tensor]


def empty_state(sequences: int, heads: int, feature_dim: int, width: int, device: torch.device) -> State:
    sums = torch.zeros(sequences, heads, feature_count(feature_dim), width, dtype=torch.float32, device=device)
    return sums, sums.new_zeros(sums.shape[:3])


def attend(
    q: Tensor, k: Tensor, v: Tensor, state: State, spans: Tensor | None = None, log_decay: Tensor | None = None
) -> tuple[Tensor, State]:
    """Causal linear attention that continues `state`. `log_decay`, a constant for each head, fades the sums only."""
    sums, norms, output = _run(q, k, v, *state, log_decay, spans)
    return output, (sums, norms)


def attend_grouped(q: Tensor, k: Tensor, v: Tensor, state: State, spans: Tensor | None = None) -> tuple[Tensor, State]:
    """`attend` for queries that have several heads to each head of k, v and the state."""
    if q.shape[1] == 1 and q.is_cpu and not torch.compiler.is_compiling():  # copying the state would be most of a step
        state = absorb(k, v, state, spans)
        (output,) = in_full_precision(_read_state, q.device, q, *state, spans)
        return output.to(v.dtype), state
    size = q.shape[2] // k.shape[2]
    sums, norms = (part.repeat_interleave(size, dim=1) for part in state)
    k, v = (part.repeat_interleave(size, dim=2) for part in (k, v))
    output, (sums, norms) = attend(q, k, v, (sums, norms), spans)
    return output, (sums[:, ::size].contiguous(), norms[:, ::size].contiguous())


def _read_state(q: Tensor, sums: Tensor, norms: Tensor, spans: Tensor | None) -> tuple[Tensor]:
    """The output for one token a row, which the state already holds."""
    features = query_features(q[:, 0].float()).unflatten(1, (sums.shape[1], -1))
    totals = features @ norms[..., None]
    if spans is not None:
        totals = totals.masked_fill(spans[:, 2, None, None, None] == 0, torch.inf)
    return ((features @ sums / totals).flatten(1, 2)[:, None],)


def absorb(k: Tensor, v: Tensor, state: State, spans: Tensor | None = None, log_decay: Tensor | None = None) -> State:
    """The state that `attend` would leave, without computing outputs."""
    sums, norms = _run(None, k, v, *state, log_decay, spans)
    return sums, norms


def _run(
    q: Tensor | None, k: Tensor, v: Tensor, sums: Tensor, norms: Tensor, log_decay: Tensor | None, spans: Tensor | None
) -> tuple[Tensor, ...]:
    batch, length, heads, width = v.shape
    feature_dim = k.shape[-1]
    state_shape = (batch if spans is None else spans.shape[0], heads, feature_count(feature_dim))
    check_shapes(
        k=(k, (batch, length, heads, feature_dim)),
        q=(q, k.shape),
        sums=(sums, (*state_shape, width)),
        norms=(norms, state_shape),
        log_decay=(log_decay, (heads,)),
        spans=(spans, (state_shape[0], 3)),
    )
    args = q, k, v, sums, norms, log_decay, spans
    if not torch.compiler.is_compiling():
        return PREFIX_ATTENTION(v, width, *args)
    if needs_gradient(*args):
        return in_full_precision(attend_chunked, v.device, *args)
    return tuple(_opaque(*args))


@torch.library.custom_op(operator_name("prefix_attention"), mutates_args=())
def _opaque(
    q: Tensor | None, k: Tensor, v: Tensor, sums: Tensor, norms: Tensor, log_decay: Tensor | None, spans: Tensor | None
) -> list[Tensor]:
    """What `torch.compile` and `torch.export` see: one node, for any length and back end."""
    with keeping_no_tables():
        outputs = PREFIX_ATTENTION(v, v.shape[-1], q, k, v, sums, norms, log_decay, spans)
    return [output.contiguous() for output in outputs]


@_opaque.register_fake
def _opaque_shapes(q: Tensor | None, k: Tensor, v: Tensor, sums: Tensor, norms: Tensor, *_: object) -> list[Tensor]:
    return [tensor.new_empty(tensor.shape) for tensor in ((sums, norms) if q is None else (sums, norms, v))]


def _attend_triton(*args: Tensor) -> tuple[Tensor, ...]:
    from read_twice.kernels.prefix_attention.triton_launch import attend_triton

    return attend_triton(*args)


def _attend_triton_backward(*args: Any) -> tuple[Tensor | None, ...]:
    from read_twice.kernels.prefix_attention.triton_launch import attend_triton_backward

    return attend_triton_backward(*args)


def _attention_sizes(q: Tensor | None, k: Tensor, v: Tensor, *_: Tensor | None) -> tuple[int, ...]:
    return *k.shape[2:], v.shape[3]


def _example(
    device: torch.device, dtype: torch.dtype, length: int, heads: int = 1, feature_dim: int = 16, width: int = 64
) -> tuple[Tensor | None, ...]:
    q, k, v = (((1, length, heads, size), dtype, False) for size in (feature_dim, feature_dim, width))
    state = (1, heads, feature_count(feature_dim))
    *tensors, norms = example_tensors(
        device, q, k, v, ((*state, width), torch.float32, False), (state, torch.float32, True)
    )
    norms[..., 0] += 10  # as in a real state, every total stays positive
    return *tensors, norms, None, None


def _decay_and_spans(device: torch.device, length: int, heads: int, *_: int) -> dict[int, Tensor]:
    return {5: torch.full((heads,), -0.01, device=device), 6: example_spans(device, length)}


PREFIX_ATTENTION = Operator(
    "prefix linear attention",
    {"reference": attend_reference, "torch": attend_chunked, "cpu": attend_native, "triton": _attend_triton},
    _example,
    {"cpu": attend_native_backward, "triton": _attend_triton_backward},
    sizes=_attention_sizes,
    optional=_decay_and_spans,
)
