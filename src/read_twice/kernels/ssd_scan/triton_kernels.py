"""Triton kernels for the Mamba-2 scan; kernels/triton_common.py explains the two passes."""

import triton
import triton.language as tl

from read_twice.kernels.triton_common import TILE, dot, load_tile, locate, locate_tile, store_tile

BLOCK = tl.constexpr(32)  # state rows at a time
LOG_FLOOR = tl.constexpr(-30.0)  # as in spans.py


@triton.jit
def tile_steps(
    DT: tl.tensor, rate: tl.tensor, tokens: tl.tensor, real: tl.tensor, HEADS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """A tile's step sizes, its running log decay, and the log decay of the whole tile."""
    dt = tl.load(DT + tokens * HEADS, mask=real, other=0.0)
    log_decay = tl.maximum(-dt * rate, LOG_FLOOR)
    elapsed = tl.cumsum(log_decay, axis=0)
    return dt, elapsed, tl.min(elapsed, axis=0)


@triton.jit(do_not_specialize=["length"])
def states_kernel(
    X: tl.tensor, DT: tl.tensor, RATE: tl.tensor, B: tl.tensor, STATE: tl.tensor, NEW_STATE: tl.tensor,
    CHUNK_STATES: tl.tensor, SPANS: tl.tensor, x_stride: tl.tensor, b_stride: tl.tensor, length: tl.tensor,
    HEADS: tl.constexpr, PER_GROUP: tl.constexpr, SIZE: tl.constexpr, WIDTH: tl.constexpr, WIDTH_TILE: tl.constexpr,
    EVERY: tl.constexpr, MODE: tl.constexpr,
) -> None:  # fmt: skip
    """One program for each sequence, head and block of state rows."""
    task = tl.program_id(0).to(tl.int64)
    head = task % HEADS
    first, size, slot = locate(SPANS, task // HEADS, length, EVERY)
    rows, columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK), tl.arange(0, WIDTH_TILE)
    rate = tl.load(RATE + head)
    state = load_tile(STATE + task * SIZE * WIDTH, WIDTH, rows, rows < SIZE, columns, WIDTH)

    for start in range(0, size, TILE):
        if start % EVERY == 0:
            place = ((slot + start // EVERY) * HEADS + head) * SIZE * WIDTH
            store_tile(CHUNK_STATES + place, WIDTH, rows, rows < SIZE, columns, WIDTH, state)
        tokens = start + tl.arange(0, TILE)
        dt, elapsed, total = tile_steps(DT + head, rate, first + tokens, tokens < size, HEADS)
        x = load_tile(X + head * WIDTH, x_stride, first + tokens, tokens < size, columns, WIDTH)
        b = load_tile(B + head // PER_GROUP * SIZE, b_stride, first + tokens, tokens < size, rows, SIZE)
        keys = b.to(tl.float32) * (dt * tl.exp(total - elapsed))[:, None]
        state = state * tl.exp(total) + dot(tl.trans(keys), x, MODE)

    store_tile(NEW_STATE + task * SIZE * WIDTH, WIDTH, rows, rows < SIZE, columns, WIDTH, state)


@triton.jit(do_not_specialize=["length"])
def outputs_kernel(
    X: tl.tensor, DT: tl.tensor, RATE: tl.tensor, B: tl.tensor, C: tl.tensor, SKIP: tl.tensor, OUT: tl.tensor,
    CHUNK_STATES: tl.tensor, SPANS: tl.tensor, x_stride: tl.tensor, b_stride: tl.tensor, c_stride: tl.tensor,
    length: tl.tensor, HEADS: tl.constexpr, PER_GROUP: tl.constexpr, SIZE: tl.constexpr, WIDTH: tl.constexpr,
    WIDTH_TILE: tl.constexpr, EVERY: tl.constexpr, MODE: tl.constexpr,
) -> None:  # fmt: skip
    """One program for each sequence, head and tile of queries."""
    head, tile, first, size, slot = locate_tile(SPANS, length, HEADS, EVERY)
    start = tile * TILE
    if start >= size:
        return
    tokens, columns, group = start + tl.arange(0, TILE), tl.arange(0, WIDTH_TILE), head // PER_GROUP
    rate = tl.load(RATE + head)
    x = load_tile(X + head * WIDTH, x_stride, first + tokens, tokens < size, columns, WIDTH)
    output = x.to(tl.float32) * tl.load(SKIP + head)

    # Walks back from the queries' own tile. `elapsed` is the log decay from the start of the keys' tile to each query.
    elapsed = tl.zeros((TILE,), tl.float32)
    for back in range(0, start % EVERY + 1, TILE):
        keys = tokens - back
        dt, key_elapsed, total = tile_steps(DT + head, rate, first + keys, keys < size, HEADS)
        elapsed += tl.where(back == 0, key_elapsed, total)
        scores = tl.zeros((TILE, TILE), tl.float32)
        for block in range(0, SIZE, BLOCK):
            rows = block + tl.arange(0, BLOCK)
            c = load_tile(C + group * SIZE, c_stride, first + tokens, tokens < size, rows, SIZE)
            b = load_tile(B + group * SIZE, b_stride, first + keys, keys < size, rows, SIZE)
            scores += dot(c, tl.trans(b), MODE)
        scores *= tl.exp(tl.minimum(elapsed[:, None] - key_elapsed[None, :], 0.0)) * dt[None, :]
        values = load_tile(X + head * WIDTH, x_stride, first + keys, keys < size, columns, WIDTH)
        output += dot(tl.where(tokens[:, None] >= keys[None, :], scores, 0.0), values, MODE)

    place = ((slot + start // EVERY) * HEADS + head) * SIZE * WIDTH
    for block in range(0, SIZE, BLOCK):
        rows = block + tl.arange(0, BLOCK)
        c = load_tile(C + group * SIZE, c_stride, first + tokens, tokens < size, rows, SIZE)
        state = load_tile(CHUNK_STATES + place, WIDTH, rows, rows < SIZE, columns, WIDTH)
        output += dot(c.to(tl.float32) * tl.exp(elapsed)[:, None], state, MODE)

    store_tile(OUT + head * WIDTH, HEADS * WIDTH, first + tokens, tokens < size, columns, WIDTH, output)


@triton.jit
def step_kernel(
    X: tl.tensor, DT: tl.tensor, RATE: tl.tensor, B: tl.tensor, C: tl.tensor, SKIP: tl.tensor, OUT: tl.tensor,
    STATE: tl.tensor, NEW_STATE: tl.tensor, x_stride: tl.tensor, b_stride: tl.tensor, c_stride: tl.tensor,
    HEADS: tl.constexpr, PER_GROUP: tl.constexpr, SIZE: tl.constexpr, WIDTH: tl.constexpr, WIDTH_TILE: tl.constexpr,
) -> None:  # fmt: skip
    """The decode step: one program for each row and head updates and reads the state in one pass."""
    task = tl.program_id(0).to(tl.int64)
    row, head, columns = task // HEADS, task % HEADS, tl.arange(0, WIDTH_TILE)
    x = tl.load(X + row * x_stride + head * WIDTH + columns, mask=columns < WIDTH, other=0.0).to(tl.float32)
    dt = tl.load(DT + task)
    decay = tl.exp(-dt * tl.load(RATE + head))
    output = x * tl.load(SKIP + head)
    for block in range(0, SIZE, BLOCK):
        rows = block + tl.arange(0, BLOCK)
        b = tl.load(B + row * b_stride + head // PER_GROUP * SIZE + rows, mask=rows < SIZE, other=0.0).to(tl.float32)
        c = tl.load(C + row * c_stride + head // PER_GROUP * SIZE + rows, mask=rows < SIZE, other=0.0).to(tl.float32)
        state = load_tile(STATE + task * SIZE * WIDTH, WIDTH, rows, rows < SIZE, columns, WIDTH)
        state = state * decay + (b * dt)[:, None] * x[None, :]
        store_tile(NEW_STATE + task * SIZE * WIDTH, WIDTH, rows, rows < SIZE, columns, WIDTH, state)
        output += tl.sum(c[:, None] * state, axis=0)
    tl.store(OUT + task * WIDTH + columns, output.to(OUT.dtype.element_ty), mask=columns < WIDTH)
