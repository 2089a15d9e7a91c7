"""Triton kernels for linear attention with Taylor features; kernels/triton_common.py explains the two passes."""

import triton
import triton.language as tl

from read_twice.kernels.triton_common import TILE, dot, load_tile, locate, locate_tile, store_tile

BLOCK = tl.constexpr(32)  # features at a time


@triton.jit
def picker(x: tl.tensor, INDEX: tl.tensor, features: tl.tensor, COUNT: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """A 0/1 matrix and a row, such that x @ matrix + row picks columns of [1, x]. Features past COUNT are zero."""
    index = tl.load(INDEX + features, mask=features < COUNT, other=-1).to(tl.int32)[None, :]
    return tl.where(tl.arange(0, x.shape[1])[:, None] + 1 == index, 1.0, 0.0), tl.where(index == 0, 1.0, 0.0)


@triton.jit
def component(
    x: tl.tensor, INDEX: tl.tensor, features: tl.tensor, COUNT: tl.constexpr, MODE: tl.constexpr
) -> tl.tensor:
    """One factor of each feature, by a matrix product, which needs no gather."""
    matrix, row = picker(x, INDEX, features, COUNT)
    return dot(x, matrix, MODE) + row


@triton.jit(do_not_specialize=["length"])
def states_kernel(
    K: tl.tensor, V: tl.tensor, SUMS: tl.tensor, NORMS: tl.tensor, NEW_SUMS: tl.tensor, NEW_NORMS: tl.tensor,
    CHUNK_SUMS: tl.tensor, CHUNK_NORMS: tl.tensor, FIRST: tl.tensor, SECOND: tl.tensor, LOG_DECAY: tl.tensor,
    SPANS: tl.tensor, k_stride: tl.tensor, v_stride: tl.tensor, length: tl.tensor,
    HEADS: tl.constexpr, DIM: tl.constexpr, WIDTH: tl.constexpr, COUNT: tl.constexpr, DIM_TILE: tl.constexpr,
    WIDTH_TILE: tl.constexpr, EVERY: tl.constexpr, MODE: tl.constexpr,
) -> None:  # fmt: skip
    """One program for each sequence, head and block of features. CHUNK_SUMS is None when no outputs are wanted."""
    task = tl.program_id(0).to(tl.int64)
    head = task % HEADS
    first, size, slot = locate(SPANS, task // HEADS, length, EVERY)
    features = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    used, dims, columns = features < COUNT, tl.arange(0, DIM_TILE), tl.arange(0, WIDTH_TILE)
    sums = load_tile(SUMS + task * COUNT * WIDTH, WIDTH, features, used, columns, WIDTH)
    norms = tl.load(NORMS + task * COUNT + features, mask=used, other=0.0)

    for start in range(0, size, TILE):
        if CHUNK_SUMS is not None:  # noqa: SIM102 (only the outer test is known at compile time)
            if start % EVERY == 0:
                place = ((slot + start // EVERY) * HEADS + head) * COUNT
                store_tile(CHUNK_SUMS + place * WIDTH, WIDTH, features, used, columns, WIDTH, sums)
                tl.store(CHUNK_NORMS + place + features, norms, mask=used)
        tokens = start + tl.arange(0, TILE)
        real = tokens < size
        k = load_tile(K + head * DIM, k_stride, first + tokens, real, dims, DIM)
        v = load_tile(V + head * WIDTH, v_stride, first + tokens, real, columns, WIDTH)
        keys = component(k, FIRST, features, COUNT, MODE) * component(k, SECOND, features, COUNT, MODE)
        keys = tl.where(real[:, None], keys, 0.0)
        norms += tl.sum(keys, axis=0)
        if LOG_DECAY is not None:
            log_decay, end = tl.load(LOG_DECAY + head), tl.minimum(start + TILE, size)
            sums *= tl.exp(log_decay * (end - start))
            keys *= tl.exp(log_decay * tl.maximum(end - 1 - tokens, 0))[:, None]
        sums += dot(tl.trans(keys), v, MODE)

    store_tile(NEW_SUMS + task * COUNT * WIDTH, WIDTH, features, used, columns, WIDTH, sums)
    tl.store(NEW_NORMS + task * COUNT + features, norms, mask=used)


@triton.jit(do_not_specialize=["length"])
def outputs_kernel(
    Q: tl.tensor, K: tl.tensor, V: tl.tensor, OUT: tl.tensor, TOTALS: tl.tensor, CHUNK_SUMS: tl.tensor,
    CHUNK_NORMS: tl.tensor,
    FIRST: tl.tensor, SECOND: tl.tensor, WEIGHT: tl.tensor, LOG_DECAY: tl.tensor, SPANS: tl.tensor,
    q_stride: tl.tensor, k_stride: tl.tensor, v_stride: tl.tensor, length: tl.tensor,
    HEADS: tl.constexpr, DIM: tl.constexpr, WIDTH: tl.constexpr, COUNT: tl.constexpr, DIM_TILE: tl.constexpr,
    WIDTH_TILE: tl.constexpr, EVERY: tl.constexpr, MODE: tl.constexpr,
) -> None:  # fmt: skip
    """One program for each sequence, head and tile of queries."""
    head, tile, first, size, slot = locate_tile(SPANS, length, HEADS, EVERY)
    start = tile * TILE
    if start >= size:
        return
    tokens, dims, columns = start + tl.arange(0, TILE), tl.arange(0, DIM_TILE), tl.arange(0, WIDTH_TILE)
    q = load_tile(Q + head * DIM, q_stride, first + tokens, tokens < size, dims, DIM)
    output = tl.zeros((TILE, WIDTH_TILE), tl.float32)
    total = tl.zeros((TILE,), tl.float32)

    place = ((slot + start // EVERY) * HEADS + head) * COUNT
    for block in range(0, COUNT, BLOCK):
        features = block + tl.arange(0, BLOCK)
        used = features < COUNT
        queries = component(q, FIRST, features, COUNT, MODE) * component(q, SECOND, features, COUNT, MODE)
        queries *= tl.load(WEIGHT + features, mask=used, other=0.0)[None, :]
        total += tl.sum(queries * tl.load(CHUNK_NORMS + place + features, mask=used, other=0.0)[None, :], axis=1)
        output += dot(queries, load_tile(CHUNK_SUMS + place * WIDTH, WIDTH, features, used, columns, WIDTH), MODE)

    chunk_start = start // EVERY * EVERY
    if LOG_DECAY is not None:
        output *= tl.exp(tl.load(LOG_DECAY + head) * (tokens - chunk_start + 1))[:, None]
    for key_start in range(chunk_start, start + 1, TILE):
        keys = key_start + tl.arange(0, TILE)
        k = load_tile(K + head * DIM, k_stride, first + keys, keys < size, dims, DIM)
        v = load_tile(V + head * WIDTH, v_stride, first + keys, keys < size, columns, WIDTH)
        z = dot(q, tl.trans(k), MODE) * DIM**-0.5
        distance = tokens[:, None] - keys[None, :]
        scores = tl.where(distance >= 0, (0.5 * z + 1) * z + 1, 0.0)
        total += tl.sum(scores, axis=1)
        if LOG_DECAY is not None:
            scores *= tl.exp(tl.load(LOG_DECAY + head) * tl.maximum(distance, 0))
        output += dot(scores, v, MODE)

    if TOTALS is not None:
        tl.store(TOTALS + (first + tokens) * HEADS + head, total, mask=tokens < size)
    store_tile(
        OUT + head * WIDTH, HEADS * WIDTH, first + tokens, tokens < size, columns, WIDTH, output / total[:, None]
    )


@triton.jit
def _token_features(X: tl.tensor, first: tl.tensor, second: tl.tensor) -> tl.tensor:
    left = tl.load(X + first - 1, mask=first > 0, other=0.0).to(tl.float32)
    right = tl.load(X + second - 1, mask=second > 0, other=0.0).to(tl.float32)
    return tl.where(first > 0, left, 1.0) * tl.where(second > 0, right, 1.0)


@triton.jit
def step_kernel(
    Q: tl.tensor, K: tl.tensor, V: tl.tensor, OUT: tl.tensor, SUMS: tl.tensor, NORMS: tl.tensor, NEW_SUMS: tl.tensor,
    NEW_NORMS: tl.tensor, FIRST: tl.tensor, SECOND: tl.tensor, WEIGHT: tl.tensor, LOG_DECAY: tl.tensor,
    q_stride: tl.tensor, k_stride: tl.tensor, v_stride: tl.tensor,
    HEADS: tl.constexpr, DIM: tl.constexpr, WIDTH: tl.constexpr, COUNT: tl.constexpr, WIDTH_TILE: tl.constexpr,
) -> None:  # fmt: skip
    """The decode step: one program for each row and head updates and reads the state in one pass."""
    task = tl.program_id(0).to(tl.int64)
    row, head, columns = task // HEADS, task % HEADS, tl.arange(0, WIDTH_TILE)
    v = tl.load(V + row * v_stride + head * WIDTH + columns, mask=columns < WIDTH, other=0.0).to(tl.float32)
    output = tl.zeros((WIDTH_TILE,), tl.float32)
    total = tl.zeros((BLOCK,), tl.float32)
    for block in range(0, COUNT, BLOCK):
        features = block + tl.arange(0, BLOCK)
        used = features < COUNT
        first, second = tl.load(FIRST + features, mask=used, other=0), tl.load(SECOND + features, mask=used, other=0)
        key = _token_features(K + row * k_stride + head * DIM, first, second)
        query = _token_features(Q + row * q_stride + head * DIM, first, second)
        query *= tl.load(WEIGHT + features, mask=used, other=0.0)
        sums = load_tile(SUMS + task * COUNT * WIDTH, WIDTH, features, used, columns, WIDTH)
        if LOG_DECAY is not None:
            sums *= tl.exp(tl.load(LOG_DECAY + head))
        sums += key[:, None] * v[None, :]
        norms = tl.load(NORMS + task * COUNT + features, mask=used, other=0.0) + key
        store_tile(NEW_SUMS + task * COUNT * WIDTH, WIDTH, features, used, columns, WIDTH, sums)
        tl.store(NEW_NORMS + task * COUNT + features, norms, mask=used)
        output += tl.sum(query[:, None] * sums, axis=0)
        total += query * norms
    tl.store(OUT + task * WIDTH + columns, (output / tl.sum(total)).to(OUT.dtype.element_ty), mask=columns < WIDTH)
