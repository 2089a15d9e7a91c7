"""Triton kernels for the scan's backward pass; gradients.py gives the equations. Here a chunk is one tile."""

import triton
import triton.language as tl

from read_twice.kernels.ssd_scan.triton_kernels import BLOCK, LOG_FLOOR, tile_steps
from read_twice.kernels.triton_common import TILE, dot, load_tile, locate, locate_tile, store_tile


@triton.jit(do_not_specialize=["length"])
def state_gradients_kernel(
    D_OUT: tl.tensor, DT: tl.tensor, RATE: tl.tensor, C: tl.tensor, D_FINAL: tl.tensor, D_STATE: tl.tensor,
    D_ENDS: tl.tensor, SPANS: tl.tensor, out_stride: tl.tensor, c_stride: tl.tensor, length: tl.tensor,
    HEADS: tl.constexpr, PER_GROUP: tl.constexpr, SIZE: tl.constexpr, WIDTH: tl.constexpr, WIDTH_TILE: tl.constexpr,
    MODE: tl.constexpr,
) -> None:  # fmt: skip
    """Walks each sequence backwards, and stores the gradient of the state at the end of every tile."""
    task = tl.program_id(0).to(tl.int64)
    head = task % HEADS
    first, size, slot = locate(SPANS, task // HEADS, length, TILE)
    rows, columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK), tl.arange(0, WIDTH_TILE)
    gradient = load_tile(D_FINAL + task * SIZE * WIDTH, WIDTH, rows, rows < SIZE, columns, WIDTH)
    for back in range(0, tl.cdiv(size, TILE)):
        tile = tl.cdiv(size, TILE) - 1 - back
        place = ((slot + tile) * HEADS + head) * SIZE * WIDTH
        store_tile(D_ENDS + place, WIDTH, rows, rows < SIZE, columns, WIDTH, gradient)
        tokens = tile * TILE + tl.arange(0, TILE)
        _, elapsed, total = tile_steps(DT + head, tl.load(RATE + head), first + tokens, tokens < size, HEADS)
        d_out = load_tile(D_OUT + head * WIDTH, out_stride, first + tokens, tokens < size, columns, WIDTH)
        c = load_tile(C + head // PER_GROUP * SIZE, c_stride, first + tokens, tokens < size, rows, SIZE)
        gradient = gradient * tl.exp(total) + dot(tl.trans(c.to(tl.float32) * tl.exp(elapsed)[:, None]), d_out, MODE)
    store_tile(D_STATE + task * SIZE * WIDTH, WIDTH, rows, rows < SIZE, columns, WIDTH, gradient)


@triton.jit(do_not_specialize=["length"])
def input_gradients_kernel(
    X: tl.tensor, DT: tl.tensor, RATE: tl.tensor, B: tl.tensor, C: tl.tensor, SKIP: tl.tensor, D_OUT: tl.tensor,
    STARTS: tl.tensor, D_ENDS: tl.tensor, D_X: tl.tensor, SCALARS: tl.tensor, D_B: tl.tensor, D_C: tl.tensor,
    SPANS: tl.tensor, x_stride: tl.tensor, b_stride: tl.tensor, c_stride: tl.tensor, out_stride: tl.tensor,
    length: tl.tensor, HEADS: tl.constexpr, PER_GROUP: tl.constexpr, SIZE: tl.constexpr, WIDTH: tl.constexpr,
    WIDTH_TILE: tl.constexpr, MODE: tl.constexpr,
) -> None:  # fmt: skip
    """One program for each sequence, head and tile. The heads of a group add into D_B and D_C atomically."""
    head, tile, first, size, slot = locate_tile(SPANS, length, HEADS, TILE)
    if tile * TILE >= size:
        return
    local, columns, group = tl.arange(0, TILE), tl.arange(0, WIDTH_TILE), head // PER_GROUP
    tokens, real = first + tile * TILE + local, tile * TILE + local < size
    rate = tl.load(RATE + head)
    dt, elapsed, total = tile_steps(DT + head, rate, tokens, real, HEADS)
    x = load_tile(X + head * WIDTH, x_stride, tokens, real, columns, WIDTH)
    d_out = load_tile(D_OUT + head * WIDTH, out_stride, tokens, real, columns, WIDTH)
    fade = tl.where(local[:, None] >= local[None, :], tl.exp(tl.minimum(elapsed[:, None] - elapsed[None, :], 0.0)), 0.0)
    pairs = dot(d_out, tl.trans(x), MODE) * fade * dt[None, :]
    leaving = tl.exp(total - elapsed)

    scores, d_written = tl.zeros((TILE, TILE), tl.float32), tl.zeros((TILE, WIDTH_TILE), tl.float32)
    read, written, overlap = (
        tl.zeros((TILE,), tl.float32),
        tl.zeros((TILE,), tl.float32),
        tl.zeros((BLOCK,), tl.float32),
    )
    place = ((slot + tile) * HEADS + head) * SIZE * WIDTH
    for block in range(0, SIZE, BLOCK):
        rows = block + tl.arange(0, BLOCK)
        b = load_tile(B + group * SIZE, b_stride, tokens, real, rows, SIZE)
        c = load_tile(C + group * SIZE, c_stride, tokens, real, rows, SIZE)
        start = load_tile(STARTS + place, WIDTH, rows, rows < SIZE, columns, WIDTH)
        d_end = load_tile(D_ENDS + place, WIDTH, rows, rows < SIZE, columns, WIDTH)
        scores += dot(c, tl.trans(b), MODE)
        d_written += dot(b, d_end, MODE)
        overlap += tl.sum(start.to(tl.float32) * d_end.to(tl.float32), axis=1)
        d_c = dot(d_out, tl.trans(start), MODE) * tl.exp(elapsed)[:, None]
        d_b = dot(x, tl.trans(d_end), MODE) * (leaving * dt)[:, None]
        read += tl.sum(d_c * c.to(tl.float32), axis=1)
        written += tl.sum(d_b * b.to(tl.float32), axis=1)
        offsets = (tokens[:, None] * (HEADS // PER_GROUP) + group) * SIZE + rows[None, :]
        inside = real[:, None] & (rows < SIZE)[None, :]
        tl.atomic_add(D_C + offsets, d_c + dot(pairs, b, MODE), mask=inside, sem="relaxed")
        tl.atomic_add(D_B + offsets, d_b + dot(tl.trans(pairs), c, MODE), mask=inside, sem="relaxed")

    d_written = d_written * leaving[:, None] + dot(tl.trans(scores * fade), d_out, MODE)
    x, d_out = x.to(tl.float32), d_out.to(tl.float32)
    d_x = d_written * dt[:, None] + d_out * tl.load(SKIP + head)
    store_tile(D_X + head * WIDTH, HEADS * WIDTH, tokens, real, columns, WIDTH, d_x)

    crossing = tl.cumsum(pairs * scores, axis=0, reverse=True) + written[None, :]
    by_decay = tl.sum(tl.where(local[:, None] > local[None, :], crossing, 0.0), axis=1)
    by_decay += tl.cumsum(read, axis=0, reverse=True) + tl.exp(total) * tl.sum(overlap)
    scalars = SCALARS + (tokens * HEADS + head) * 3
    tl.store(scalars, tl.sum(x * d_written, axis=1), mask=real)
    tl.store(scalars + 1, tl.where(-dt * rate > LOG_FLOOR, by_decay, 0.0), mask=real)
    tl.store(scalars + 2, tl.sum(x * d_out, axis=1), mask=real)
