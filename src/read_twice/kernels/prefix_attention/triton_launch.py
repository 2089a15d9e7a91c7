"""Allocates for and launches the Triton kernels of linear attention."""

from collections.abc import Sequence
from typing import Any

import torch
import triton
from torch import Tensor

from read_twice.kernels.prefix_attention.features import feature_table
from read_twice.kernels.prefix_attention.triton_backward import input_gradients_kernel, state_gradients_kernel
from read_twice.kernels.prefix_attention.triton_kernels import BLOCK, outputs_kernel, states_kernel, step_kernel
from read_twice.kernels.triton_common import CHUNK, TILE, Launch, aligned, on_device, padded, token_major


class _Attention(Launch):
    def __init__(self, args: Sequence[Any]) -> None:
        q, k, v, sums, norms, log_decay, spans = args
        super().__init__(v, sums, spans)
        self.q, self.k, self.v = None if q is None else token_major(q), token_major(k), token_major(v)
        self.strides = 0 if self.q is None else self.q.stride(1), self.k.stride(1), self.v.stride(1)
        self.state = aligned(sums.float()), aligned(norms.float())
        self.log_decay = None if log_decay is None else aligned(log_decay.float())
        self.table = feature_table(k.shape[3], v.device)
        heads, count, width = sums.shape[1:]
        self.sizes = {"HEADS": heads, "DIM": k.shape[3], "WIDTH": width, "COUNT": count, "WIDTH_TILE": padded(width)}
        self.options = self.sizes | {"DIM_TILE": padded(k.shape[3]), "MODE": self.mode}
        self.walk_grid = (self.tasks, triton.cdiv(count, BLOCK.value))

    def slots(self, every: int) -> tuple[Tensor, Tensor]:
        return self.new_slots(self.state[0], every, self.stored), self.new_slots(self.state[1], every, torch.float32)

    def step(self) -> tuple[Tensor, ...]:
        final, output = tuple(map(torch.empty_like, self.state)), self.new_tokens(self.v)
        step_kernel[(self.tasks,)](
            self.q, self.k, self.v, output, *self.state, *final, *self.table, self.log_decay, *self.strides,
            **self.sizes,
        )  # fmt: skip
        return *final, output

    def states(self, starts: Sequence[Tensor | None], every: int) -> tuple[Tensor, ...]:
        final = tuple(map(torch.empty_like, self.state))
        states_kernel[self.walk_grid](
            self.k, self.v, *self.state, *final, *starts, *self.table[:2], self.log_decay, self.spans,
            *self.strides[1:], self.length, EVERY=every, num_stages=2, **self.options,
        )  # fmt: skip
        return final

    def outputs(self, starts: Sequence[Tensor | None], every: int, output: Tensor, totals: Tensor | None) -> None:
        outputs_kernel[self.tile_grid](
            self.q, self.k, self.v, output, totals, *starts, *self.table, self.log_decay, self.spans, *self.strides,
            self.length, EVERY=every, num_stages=1, **self.options,
        )  # fmt: skip


def attend_triton(*args: Tensor | None) -> tuple[Tensor, ...]:
    call = _Attention(args)
    with on_device(call.v):
        if call.q is None:
            return call.states((None, None), CHUNK)
        if call.is_step:
            return call.step()
        starts, output = call.slots(CHUNK), call.new_tokens(call.v)
        final = call.states(starts, CHUNK)
        call.outputs(starts, CHUNK, output, None)
        return *final, output


def attend_triton_backward(
    args: Sequence[Any], d_sums: Tensor, d_norms: Tensor, d_output: Tensor | None = None
) -> tuple[Tensor | None, ...]:
    call, tile = _Attention(args), TILE.value
    starts: Sequence[Tensor | None] = (None, None)
    g = h = d_q = None
    with on_device(call.v):
        if call.q is not None and d_output is not None:  # the forward pass again, keeping what it had thrown away
            starts, output = call.slots(tile), call.new_tokens(call.v)
            totals = torch.ones(output.shape[:3], dtype=torch.float32, device=output.device)
            call.states(starts, tile)
            call.outputs(starts, tile, output, totals)
            scaled = d_output.float() / totals[..., None]
            g, h, d_q = (
                scaled.to(call.stored).contiguous(),
                -(scaled * output).sum(-1).contiguous(),
                call.new_tokens(call.q),
            )
        d_final = aligned(d_sums.float()), aligned(d_norms.float())
        d_state, d_ends = tuple(map(torch.empty_like, call.state)), call.slots(tile)
        d_k, d_v, shared = call.new_tokens(call.k), call.new_tokens(call.v), (*call.table, call.log_decay, call.spans)
        state_gradients_kernel[call.walk_grid](
            call.q, g, h, *d_final, *d_state, *d_ends, *shared, call.strides[0], call.length, num_stages=2,
            **call.options,
        )  # fmt: skip
        input_gradients_kernel[call.tile_grid](
            call.q, call.k, call.v, g, h, *starts, *d_ends, d_q, d_k, d_v, *shared, *call.strides, call.length,
            num_stages=1, **call.options,
        )  # fmt: skip
    return d_q, d_k, d_v, *d_state, None, None
