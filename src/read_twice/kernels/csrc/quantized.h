// x W^T for int8 and int4 weights, in the tiles that kernels/quantized/format.py describes.
// x is rounded to eight bits in groups of 32. Every number of rows, and every instruction set, adds in the same order.
#pragma once

#include <type_traits>

#include "linear.h"
#include "rounded_rows.h"

namespace {

constexpr Index TILE = 16;  // outputs that lie side by side

// One projection's outputs, a band of tiles at a time.
struct QuantizedProduct {
    const RoundedRows& x;
    Weights weight, bias;
    float* out;
    Index outputs;

    static constexpr Index VECTORS_A_TILE = TILE / LANES;
    static constexpr Index BAND = LANES == 16 ? 3 : 1;  // tiles
    static constexpr Index ROWS = LANES == 4 ? 2 : 4;
    // One row is bound by memory. A Zen 3 reads it fastest as four far streams, which its own prefetcher follows
    // (18 GB/s against 11). A Zen 5 does well with one, fetched AHEAD bytes early.
    static constexpr Index STREAMS = LANES == 8 ? 4 : 1;
    static constexpr Index AHEAD = LANES == 16 ? 4096 : 2048;

    Index tiles() const { return (outputs + TILE - 1) / TILE; }
    Index bands() const { return (tiles() + BAND - 1) / BAND; }
    Index scale_bytes() const { return weight.kind == INT8 ? 64 : (x.groups + 1) / 2 * 64; }
    Index tile_bytes() const { return scale_bytes() + x.groups * GROUP * TILE / (weight.kind == INT8 ? 1 : 2); }

    void run_bands(Index first, Index last) const {
        const Index end = std::min(last * BAND, tiles());
        if (weight.kind == INT8) run_tiles<INT8>(first * BAND, end);
        else run_tiles<INT4>(first * BAND, end);
    }

    const char* start_of(Index tile) const { return static_cast<const char*>(weight.data) + tile * tile_bytes(); }

    template <Index KIND>
    void run_tiles(Index tile, Index end) const {
        if (x.rows == 1) {
            if constexpr (STREAMS > 1) {
                const Index gap = (end - tile) / STREAMS;
                for (Index i = 0; i < gap; i++) block<KIND, STREAMS, 1>(tile + i, 0, nullptr, 0, gap);
                tile += gap * STREAMS;
            }
            for (const Index pace = tile_bytes() / x.groups; tile < end; tile++)
                block<KIND, 1, 1, true>(tile, 0, start_of(tile) + AHEAD, pace);
#if defined(MULTIPLIES_PAIRS)
        } else if (KIND == INT8 && x.rows >= LEAST_WIDENED) {
            for (; tile < end; tile++) run_widened(tile);
#endif
        } else {
            for (; tile + BAND <= end; tile += BAND) run_rows<KIND, BAND>(tile);
            for (; tile < end; tile++) run_rows<KIND, 1>(tile);
        }
    }

    // Each pass over these tiles fetches its share of the next ones.
    template <Index KIND, Index TILES>
    void run_rows(Index tile) const {
        const Index passes = x.rows / ROWS + x.rows % ROWS, pace = TILES * tile_bytes() / (passes * x.groups) + 1;
        const char* next = start_of(tile + TILES);
        Index row = 0;
        for (; row + ROWS <= x.rows; row += ROWS, next += pace * x.groups) block<KIND, TILES, ROWS>(tile, row, next, pace);
        for (; row < x.rows; row++, next += pace * x.groups) block<KIND, TILES, 1>(tile, row, next, pace);
    }

    // Of tiles that are `gap` apart. With each group, it fetches `pace` more bytes from `next`.
    template <Index KIND, Index TILES, Index HEIGHT, bool IS_STREAMED = false>
    __attribute__((noinline)) void block(Index first_tile, Index row, const char* next, Index pace, Index gap = 1) const {
        using D = std::conditional_t<KIND == INT8, Dot, NibbleDot>;
        constexpr Index VECTORS = TILES * VECTORS_A_TILE, STEPS = KIND == INT8 ? 8 : 4;  // of 64 bytes, in a group
        const Index groups = x.groups, stride = gap * tile_bytes();
        const char* scales = start_of(first_tile);
        const char* bytes = scales + scale_bytes();
        const RoundedRows::Header* headers = x.headers(row);
        const typename D::Input* inputs = x.inputs<D>(row);
        // The offset of vector v, where a whole tile takes `size` bytes at each place.
        const auto offset = [stride](Index v, Index size) {
            return v / VECTORS_A_TILE * stride + v % VECTORS_A_TILE * size / VECTORS_A_TILE;
        };

        Vec totals[HEIGHT][VECTORS] = {};
        for (Index g = 0; g < groups; g++, bytes += STEPS * 64, inputs += GROUP, next += pace) {
            Ints sums[HEIGHT][VECTORS];
            UNROLLED for (Index r = 0; r < HEIGHT; r++)
                UNROLLED for (Index v = 0; v < VECTORS; v++)
                    sums[r][v] = D::start(headers[r * groups + g].offsets[KIND == INT4]);
            for (Index i = IS_STREAMED ? STEPS * 64 : 0; i < pace; i += 64) __builtin_prefetch(next + i, 0, IS_STREAMED ? 3 : 2);
            UNROLLED for (Index s = 0; s < STEPS; s++) {
                if (IS_STREAMED) __builtin_prefetch(next + s * 64, 0, 3);
                UNROLLED for (Index half = 0; half < (KIND == INT8 ? 1 : 2); half++) {
                    D dots[VECTORS];
                    UNROLLED for (Index v = 0; v < VECTORS; v++) {
                        const Bits stored = *reinterpret_cast<const Bits*>(bytes + s * 64 + offset(v, 64));
                        const Bits whole = Dot::SIGNS_BYTES ? stored ^ 0x80808080u : stored;
                        dots[v] = D(KIND == INT8 ? whole : stored >> int(4 * half) & 0x0f0f0f0f);
                    }
                    UNROLLED for (Index r = 0; r < HEIGHT; r++)
                        UNROLLED for (Index v = 0; v < VECTORS; v++)
                            sums[r][v] = dots[v].add_to(sums[r][v], inputs + r * groups * GROUP + half * 16 + s * 4);
                }
            }
            UNROLLED for (Index v = 0; v < VECTORS; v++) {
                const Vec own = KIND == INT8 ? Vec{} + 1 : widen_bfloats(scales + g * 32 + offset(v, 32));
                UNROLLED for (Index r = 0; r < HEIGHT; r++) {
                    const RoundedRows::Header& header = headers[r * groups + g];
                    const Ints whole = D::finish(sums[r][v], header.offsets[KIND == INT4]);
                    totals[r][v] += __builtin_convertvector(whole, Vec) * (own * header.scale);
                }
            }
        }

        write<KIND>(totals, first_tile, row, gap);
    }

    template <Index KIND, Index HEIGHT, Index VECTORS>
    INLINE void write(const Vec (&totals)[HEIGHT][VECTORS], Index first_tile, Index row, Index gap = 1) const {
        UNROLLED for (Index v = 0; v < VECTORS; v++) {
            const Index n = (first_tile + v / VECTORS_A_TILE * gap) * TILE + v % VECTORS_A_TILE * LANES;
            if (n >= outputs) break;
            const Vec own = KIND == INT8 ? at(reinterpret_cast<const float*>(start_of(n / TILE)) + n % TILE) : Vec{} + 1;
            float shift[LANES] = {};
            if (bias.data) bias.read(shift, std::min(LANES, outputs - n), n);
            UNROLLED for (Index r = 0; r < HEIGHT; r++)
                store(out + (row + r) * outputs + n, totals[r][v] * own + at(shift), outputs - n);
        }
    }

#if defined(MULTIPLIES_PAIRS)
    // With many rows, a tile's bytes are widened once for all of them. Every instruction left is then a product or a sum.
    static constexpr Index LEAST_WIDENED = 12, WIDENED_ROWS = LANES == 4 ? 2 : LANES == 8 ? 4 : 12;

    void run_widened(Index tile) const {
        Reused memory(x.groups * GROUP * TILE / 2);
        Ints* pairs = reinterpret_cast<Ints*>((float*)memory);  // [runs, even or odd inputs, vectors]
        const char* bytes = start_of(tile) + scale_bytes();
        for (Index run = 0; run < x.groups * 8; run++)
            UNROLLED for (Index v = 0; v < VECTORS_A_TILE; v++) {
                const Dot dot(*reinterpret_cast<const Bits*>(bytes + run * 64 + v * sizeof(Bits)));
                pairs[2 * run * VECTORS_A_TILE + v] = (Ints)((Shorts)dot.even - 128);
                pairs[(2 * run + 1) * VECTORS_A_TILE + v] = (Ints)((Shorts)dot.odd - 128);
            }
        const Index pace = tile_bytes() / (x.rows / WIDENED_ROWS * x.groups) + 1;
        const char* next = start_of(tile + 1);
        Index row = 0;
        for (; row + WIDENED_ROWS <= x.rows; row += WIDENED_ROWS, next += pace * x.groups)
            widened_block<WIDENED_ROWS>(pairs, tile, row, next, pace);
        for (; row + 2 <= x.rows; row += 2) widened_block<2>(pairs, tile, row, next, 0);
        if (row < x.rows) widened_block<1>(pairs, tile, row, next, 0);
    }

    template <Index HEIGHT>
    __attribute__((noinline)) void widened_block(const Ints* pairs, Index tile, Index row, const char* next, Index pace) const {
        const Index groups = x.groups;
        const RoundedRows::Header* headers = x.headers(row);
        const Dot::Input* inputs = x.inputs<Dot>(row);
        Vec totals[HEIGHT][VECTORS_A_TILE] = {};
        for (Index g = 0; g < groups; g++, inputs += GROUP, next += pace) {
            Ints sums[HEIGHT][VECTORS_A_TILE] = {};
            const Dot::Input* rows[HEIGHT];
            UNROLLED for (Index r = 0; r < HEIGHT; r++) {
                rows[r] = inputs + r * groups * GROUP;
                asm("" : "+r"(rows[r]));  // or the compiler keeps an offset for every load, on the stack
            }
            for (Index i = 0; i < pace; i += 64) __builtin_prefetch(next + i, 0, 2);
            UNROLLED for (Index s = 0; s < GROUP / 2; s++, pairs += VECTORS_A_TILE) {
                Ints weights[VECTORS_A_TILE];
                UNROLLED for (Index v = 0; v < VECTORS_A_TILE; v++) weights[v] = settled(pairs[v]);
                UNROLLED for (Index r = 0; r < HEIGHT; r++) {
                    int32_t two;
                    std::memcpy(&two, rows[r] + 2 * s, 4);
                    UNROLLED for (Index v = 0; v < VECTORS_A_TILE; v++)
                        sums[r][v] = settled(sums[r][v] + pair_products(weights[v], Ints{} + two));
                }
            }
            UNROLLED for (Index r = 0; r < HEIGHT; r++)
                UNROLLED for (Index v = 0; v < VECTORS_A_TILE; v++)
                    totals[r][v] += __builtin_convertvector(sums[r][v], Vec) * headers[r * groups + g].scale;
        }
        write<INT8>(totals, tile, row);
    }
#endif
};

}  // namespace
