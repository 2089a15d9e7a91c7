"""Allocates for and launches the Triton kernels of the Mamba-2 scan."""

from collections.abc import Sequence
from typing import Any

import torch
import triton
from torch import Tensor

from read_twice.kernels.ssd_scan.gradients import finish
from read_twice.kernels.ssd_scan.triton_backward import input_gradients_kernel, state_gradients_kernel
from read_twice.kernels.ssd_scan.triton_kernels import BLOCK, outputs_kernel, states_kernel, step_kernel
from read_twice.kernels.triton_common import CHUNK, TILE, Launch, aligned, on_device, padded, token_major


class _Scan(Launch):
    def __init__(self, args: Sequence[Any]) -> None:
        x, dt, rate, b, c, skip, state, spans = args
        super().__init__(x, state, spans)
        self.x, self.b, self.c = map(token_major, (x, b, c))
        self.dt, self.rate, self.skip, self.state = (aligned(tensor.float()) for tensor in (dt, rate, skip, state))
        self.inputs = self.x, self.dt, self.rate, self.b, self.c, self.skip
        self.strides = self.x.stride(1), self.b.stride(1), self.c.stride(1)
        heads, size, width = state.shape[1:]
        self.sizes = {"HEADS": heads, "PER_GROUP": heads // b.shape[2], "SIZE": size, "WIDTH": width}
        self.sizes["WIDTH_TILE"] = padded(width)
        self.walk_grid = (self.tasks, triton.cdiv(size, BLOCK.value))

    def states(self, every: int) -> tuple[Tensor, Tensor]:
        """The states at the start of every `every` tokens, and the final one."""
        starts, final = self.new_slots(self.state, every, self.stored), torch.empty_like(self.state)
        states_kernel[self.walk_grid](
            *self.inputs[:4], self.state, final, starts, self.spans, *self.strides[:2], self.length,
            EVERY=every, MODE=self.mode, num_stages=2, **self.sizes,
        )  # fmt: skip
        return starts, final


def scan_triton(*args: Tensor | None) -> tuple[Tensor, ...]:
    call = _Scan(args)
    output = call.new_tokens(call.x)
    with on_device(output):
        if call.is_step:
            final = torch.empty_like(call.state)
            step_kernel[(call.tasks,)](*call.inputs, output, call.state, final, *call.strides, **call.sizes)
        else:
            starts, final = call.states(CHUNK)
            outputs_kernel[call.tile_grid](
                *call.inputs, output, starts, call.spans, *call.strides, call.length,
                EVERY=CHUNK, MODE=call.mode, num_stages=1, **call.sizes,
            )  # fmt: skip
    return final, output


def scan_triton_backward(args: Sequence[Any], d_final: Tensor, d_output: Tensor) -> tuple[Tensor | None, ...]:
    call, d_output = _Scan(args), token_major(d_output)
    d_x, d_state, scalars = call.new_tokens(call.x), torch.empty_like(call.state), call.dt.new_zeros(*call.dt.shape, 3)
    d_b, d_c = call.dt.new_zeros(call.b.shape), call.dt.new_zeros(call.c.shape)
    with on_device(d_x):
        starts, _ = call.states(TILE.value)
        d_ends = torch.empty_like(starts)
        state_gradients_kernel[call.walk_grid](
            d_output, call.dt, call.rate, call.c, aligned(d_final.float()), d_state, d_ends, call.spans,
            d_output.stride(1), call.strides[2], call.length, MODE=call.mode, num_stages=2, **call.sizes,
        )  # fmt: skip
        input_gradients_kernel[call.tile_grid](
            *call.inputs, d_output, starts, d_ends, d_x, scalars, d_b, d_c, call.spans, *call.strides,
            d_output.stride(1), call.length, MODE=call.mode, num_stages=1, **call.sizes,
        )  # fmt: skip
    return finish(call.dt, call.rate, d_x, scalars, d_b, d_c, d_state)
