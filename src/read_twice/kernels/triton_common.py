"""What the Triton kernels of both operators share.

Prefill takes two passes. The first walks each sequence and stores the state at the start of every CHUNK tokens. The
second gives each TILE of queries its chunk's stored state plus exact attention over the tiles in between, so it fills
the card even for one sequence. Lengths are run-time values and offsets are 64-bit.
"""

import os
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

TILE = tl.constexpr(64)
CHUNK = 256
# Triton builds another binary when an address or a stride stops being a multiple of this. Such tensors are copied, so
# that a call runs the binary that was checked on packed tensors of its sizes.
SPECIALISED = 16


def padded(width: int) -> int:
    return max(16, triton.next_power_of_2(width))


class Launch:
    """What every launch derives from its values [batch, length, heads, width], its state and its spans."""

    def __init__(self, values: Tensor, state: Tensor, spans: Tensor | None) -> None:
        self.batch, self.length = values.shape[:2]
        self.sequences = state.shape[0]
        self.tasks = state.shape[0] * state.shape[1]
        self.is_whole, self.is_step = spans is None, spans is None and self.length == 1
        self.spans = None if spans is None else aligned(spans.to(values.device, torch.int64))
        self.tile_grid = (self.tasks * triton.cdiv(self.length, TILE.value),)
        # Long sums overflow float16, and the interpreter computes bfloat16 wrongly, so both go through float32.
        narrow = values.dtype == torch.bfloat16 and os.environ.get("TRITON_INTERPRET") != "1"
        self.stored = torch.bfloat16 if narrow else torch.float32
        self.mode = "bf16" if narrow else "ieee" if torch.version.hip else "tf32x3"

    def new_tokens(self, like: Tensor) -> Tensor:
        return like.new_empty(like.shape) if self.is_whole else like.new_zeros(like.shape)

    def new_slots(self, state: Tensor, every: int, dtype: torch.dtype) -> Tensor:
        """Room for as many stored states as `locate` can address, whatever the spans are."""
        return state.new_empty((self.batch * self.length // every + self.sequences + 1, *state.shape[1:]), dtype=dtype)


def aligned(tensor: Tensor) -> Tensor:
    """Contiguous, and at an address like that of a new tensor."""
    is_usual = tensor.is_contiguous() and tensor.data_ptr() % SPECIALISED == 0
    return tensor if is_usual else tensor.clone(memory_format=torch.contiguous_format)


def token_major(tensor: Tensor) -> Tensor:
    """The tensor with rows, heads and width packed, so that one token stride describes it. Copies only if needed."""
    batch, length, heads, width = tensor.shape
    stride, packed_stride = tensor.stride(1), heads * width
    rows_follow = batch == 1 or tensor.stride(0) == length * stride
    heads_follow = tensor.stride(3) == 1 and (heads == 1 or tensor.stride(2) == width)
    is_like_packed = (stride % SPECIALISED == 0, stride == 1) == (packed_stride % SPECIALISED == 0, packed_stride == 1)
    is_usual = rows_follow and heads_follow and is_like_packed and tensor.data_ptr() % SPECIALISED == 0
    return tensor if is_usual else tensor.new_empty(tensor.shape).copy_(tensor)


def on_device(tensor: Tensor) -> AbstractContextManager[Any]:
    return torch.cuda.device(tensor.device) if tensor.is_cuda else nullcontext()


@triton.jit
def locate(
    SPANS: tl.tensor, sequence: tl.tensor, length: tl.tensor, EVERY: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """A sequence's first token in the flattened batch, its length, and the slot of its first chunk state.

    Slots are distinct because spans are in order and each sequence adds at most one partial chunk.
    """
    if SPANS is None:
        first = sequence * length
        size = length
    else:
        first = tl.load(SPANS + 3 * sequence) * length + tl.load(SPANS + 3 * sequence + 1)
        size = tl.load(SPANS + 3 * sequence + 2).to(tl.int32)
    return first, size, first // EVERY + sequence


@triton.jit
def locate_tile(
    SPANS: tl.tensor, length: tl.tensor, HEADS: tl.constexpr, EVERY: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """The head and the tile of this program in `Launch.tile_grid`, then what `locate` gives for its sequence."""
    tiles = tl.cdiv(length, TILE)
    task = (tl.program_id(0) // tiles).to(tl.int64)
    first, size, slot = locate(SPANS, task // HEADS, length, EVERY)
    return task % HEADS, tl.program_id(0) % tiles, first, size, slot


@triton.jit
def load_tile(
    POINTER: tl.tensor, stride: tl.tensor, rows: tl.tensor, valid: tl.tensor, columns: tl.tensor, WIDTH: tl.constexpr
) -> tl.tensor:
    offsets = rows.to(tl.int64)[:, None] * stride + columns[None, :]
    return tl.load(POINTER + offsets, mask=valid[:, None] & (columns < WIDTH)[None, :], other=0.0)


@triton.jit
def store_tile(
    POINTER: tl.tensor,
    stride: tl.tensor,
    rows: tl.tensor,
    valid: tl.tensor,
    columns: tl.tensor,
    WIDTH: tl.constexpr,
    tile: tl.tensor,
) -> None:
    offsets = rows.to(tl.int64)[:, None] * stride + columns[None, :]
    tl.store(POINTER + offsets, tile.to(POINTER.dtype.element_ty), mask=valid[:, None] & (columns < WIDTH)[None, :])


@triton.jit
def dot(a: tl.tensor, b: tl.tensor, MODE: tl.constexpr) -> tl.tensor:
    if MODE == "bf16":
        result = tl.dot(a.to(tl.bfloat16), b.to(tl.bfloat16))
    else:
        result = tl.dot(a.to(tl.float32), b.to(tl.float32), input_precision=MODE)
    return result
