"""Triton kernels for the backward pass of linear attention. Here a chunk is one tile.

An output is a numerator over a total. G is the gradient of the numerators and H that of the totals; both, and Q, are
None when the forward pass only absorbed keys.
"""

import triton
import triton.language as tl

from read_twice.kernels.prefix_attention.triton_kernels import BLOCK, component, picker
from read_twice.kernels.triton_common import TILE, dot, load_tile, locate, locate_tile, store_tile


@triton.jit(do_not_specialize=["length"])
def state_gradients_kernel(
    Q: tl.tensor, G: tl.tensor, H: tl.tensor, D_FINAL_SUMS: tl.tensor, D_FINAL_NORMS: tl.tensor, D_SUMS: tl.tensor,
    D_NORMS: tl.tensor, D_END_SUMS: tl.tensor, D_END_NORMS: tl.tensor, FIRST: tl.tensor, SECOND: tl.tensor,
    WEIGHT: tl.tensor, LOG_DECAY: tl.tensor, SPANS: tl.tensor, q_stride: tl.tensor, length: tl.tensor,
    HEADS: tl.constexpr, DIM: tl.constexpr, WIDTH: tl.constexpr, COUNT: tl.constexpr, DIM_TILE: tl.constexpr,
    WIDTH_TILE: tl.constexpr, MODE: tl.constexpr,
) -> None:  # fmt: skip
    """Walks each sequence backwards, and stores the gradient of the state at the end of every tile."""
    task = tl.program_id(0).to(tl.int64)
    head = task % HEADS
    first, size, slot = locate(SPANS, task // HEADS, length, TILE)
    features = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    used, local, columns = features < COUNT, tl.arange(0, TILE), tl.arange(0, WIDTH_TILE)
    d_sums = load_tile(D_FINAL_SUMS + task * COUNT * WIDTH, WIDTH, features, used, columns, WIDTH)
    d_norms = tl.load(D_FINAL_NORMS + task * COUNT + features, mask=used, other=0.0)
    for back in range(0, tl.cdiv(size, TILE)):
        tile = tl.cdiv(size, TILE) - 1 - back
        place = ((slot + tile) * HEADS + head) * COUNT
        store_tile(D_END_SUMS + place * WIDTH, WIDTH, features, used, columns, WIDTH, d_sums)
        tl.store(D_END_NORMS + place + features, d_norms, mask=used)
        if LOG_DECAY is not None:
            d_sums *= tl.exp(tl.load(LOG_DECAY + head) * tl.minimum(size - tile * TILE, TILE))
        if Q is not None:
            tokens, real = first + tile * TILE + local, tile * TILE + local < size
            q = load_tile(Q + head * DIM, q_stride, tokens, real, tl.arange(0, DIM_TILE), DIM)
            queries = component(q, FIRST, features, COUNT, MODE) * component(q, SECOND, features, COUNT, MODE)
            queries *= tl.load(WEIGHT + features, mask=used, other=0.0)[None, :]
            d_norms += tl.sum(queries * tl.load(H + tokens * HEADS + head, mask=real, other=0.0)[:, None], axis=0)
            if LOG_DECAY is not None:
                queries *= tl.exp(tl.load(LOG_DECAY + head) * (local + 1))[:, None]
            g = load_tile(G + head * WIDTH, HEADS * WIDTH, tokens, real, columns, WIDTH)
            d_sums += dot(tl.trans(queries), g, MODE)
    store_tile(D_SUMS + task * COUNT * WIDTH, WIDTH, features, used, columns, WIDTH, d_sums)
    tl.store(D_NORMS + task * COUNT + features, d_norms, mask=used)


@triton.jit
def _through_features(
    x: tl.tensor, d_features: tl.tensor, FIRST: tl.tensor, SECOND: tl.tensor, features: tl.tensor, COUNT: tl.constexpr,
    MODE: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The gradient of x, given that of a block of its features: the product rule on each pair."""
    left, _ = picker(x, FIRST, features, COUNT)
    right, _ = picker(x, SECOND, features, COUNT)
    by_left = dot(d_features * component(x, SECOND, features, COUNT, MODE), tl.trans(left), MODE)
    return by_left + dot(d_features * component(x, FIRST, features, COUNT, MODE), tl.trans(right), MODE)


@triton.jit(do_not_specialize=["length"])
def input_gradients_kernel(
    Q: tl.tensor, K: tl.tensor, V: tl.tensor, G: tl.tensor, H: tl.tensor, SUMS: tl.tensor, NORMS: tl.tensor,
    D_END_SUMS: tl.tensor, D_END_NORMS: tl.tensor, D_Q: tl.tensor, D_K: tl.tensor, D_V: tl.tensor, FIRST: tl.tensor,
    SECOND: tl.tensor, WEIGHT: tl.tensor, LOG_DECAY: tl.tensor, SPANS: tl.tensor, q_stride: tl.tensor,
    k_stride: tl.tensor, v_stride: tl.tensor, length: tl.tensor,
    HEADS: tl.constexpr, DIM: tl.constexpr, WIDTH: tl.constexpr, COUNT: tl.constexpr, DIM_TILE: tl.constexpr,
    WIDTH_TILE: tl.constexpr, MODE: tl.constexpr,
) -> None:  # fmt: skip
    """One program for each sequence, head and tile. SUMS and NORMS are the states at the tiles' starts."""
    head, tile, first, size, slot = locate_tile(SPANS, length, HEADS, TILE)
    if tile * TILE >= size:
        return
    local, dims, columns = tl.arange(0, TILE), tl.arange(0, DIM_TILE), tl.arange(0, WIDTH_TILE)
    tokens, real = first + tile * TILE + local, tile * TILE + local < size
    log_decay = 0.0 if LOG_DECAY is None else tl.load(LOG_DECAY + head)
    leaving = tl.exp(log_decay * tl.maximum(tl.minimum(size - tile * TILE, TILE) - 1 - local, 0))[:, None]
    k = load_tile(K + head * DIM, k_stride, tokens, real, dims, DIM)
    v = load_tile(V + head * WIDTH, v_stride, tokens, real, columns, WIDTH)
    d_k, d_v = tl.zeros((TILE, DIM_TILE), tl.float32), tl.zeros((TILE, WIDTH_TILE), tl.float32)
    place = ((slot + tile) * HEADS + head) * COUNT

    if Q is not None:
        q = load_tile(Q + head * DIM, q_stride, tokens, real, dims, DIM)
        g = load_tile(G + head * WIDTH, HEADS * WIDTH, tokens, real, columns, WIDTH)
        h = tl.load(H + tokens * HEADS + head, mask=real, other=0.0)[:, None]
        z, distance = dot(q, tl.trans(k), MODE) * DIM**-0.5, local[:, None] - local[None, :]
        fade = tl.exp(log_decay * tl.maximum(distance, 0))
        d_z = tl.where(distance >= 0, (dot(g, tl.trans(v), MODE) * fade + h) * (1 + z) * DIM**-0.5, 0.0)
        d_q = dot(d_z, k, MODE)
        d_k += dot(tl.trans(d_z), q, MODE)
        d_v += dot(tl.trans(tl.where(distance >= 0, ((0.5 * z + 1) * z + 1) * fade, 0.0)), g, MODE)
        for block in range(0, COUNT, BLOCK):
            features = block + tl.arange(0, BLOCK)
            sums = load_tile(SUMS + place * WIDTH, WIDTH, features, features < COUNT, columns, WIDTH)
            d_queries = dot(g, tl.trans(sums), MODE) * tl.exp(log_decay * (local + 1))[:, None]
            d_queries += h * tl.load(NORMS + place + features, mask=features < COUNT, other=0.0)[None, :]
            d_queries *= tl.load(WEIGHT + features, mask=features < COUNT, other=0.0)[None, :]
            d_q += _through_features(q, d_queries, FIRST, SECOND, features, COUNT, MODE)
        store_tile(D_Q + head * DIM, HEADS * DIM, tokens, real, dims, DIM, d_q)

    for block in range(0, COUNT, BLOCK):
        features = block + tl.arange(0, BLOCK)
        d_sums = load_tile(D_END_SUMS + place * WIDTH, WIDTH, features, features < COUNT, columns, WIDTH)
        d_keys = dot(v, tl.trans(d_sums), MODE) * leaving
        d_keys += tl.load(D_END_NORMS + place + features, mask=features < COUNT, other=0.0)[None, :]
        d_k += _through_features(k, d_keys, FIRST, SECOND, features, COUNT, MODE)
        keys = component(k, FIRST, features, COUNT, MODE) * component(k, SECOND, features, COUNT, MODE)
        d_v += dot(keys * leaving, d_sums, MODE)
    store_tile(D_K + head * DIM, HEADS * DIM, tokens, real, dims, DIM, d_k)
    store_tile(D_V + head * WIDTH, HEADS * WIDTH, tokens, real, columns, WIDTH, d_v)
