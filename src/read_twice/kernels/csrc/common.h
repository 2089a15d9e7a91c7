// Vectors, working memory and a small matrix product, which the kernels share.
// One source serves every instruction set: the compiler's vector types take their width from the build flags.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <memory>
#include <numeric>
#include <string>
#include <utility>
#include <variant>
#include <vector>

#include "tasks.h"
#if defined(__AVX2__)
#include <immintrin.h>
#endif

#ifndef VECTOR_LANES
#if defined(__AVX512F__)
#define VECTOR_LANES 16
#elif defined(__AVX2__)
#define VECTOR_LANES 8
#else
#define VECTOR_LANES 4
#endif
#endif

// Inlined products see their strides as constants, which frees registers.
#define INLINE inline __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 16")

namespace {

constexpr Index LANES = VECTOR_LANES;
constexpr Index TILE_ROWS = 6;
constexpr Index TILE_VECTORS = LANES == 16 ? 4 : 2;  // fills the register file: 32 vectors with AVX-512, else 16
constexpr Index CHUNK = LANES == 16 ? 48 : 24;       // tokens; a multiple of LANES and of TILE_ROWS
constexpr Index SHORT_SEQUENCE = 3;                  // up to this many tokens, stepping beats a chunk

typedef float Vec __attribute__((vector_size(LANES * 4), aligned(4), may_alias));
typedef uint32_t Bits __attribute__((vector_size(LANES * 4), aligned(1), may_alias));
typedef int32_t Ints __attribute__((vector_size(LANES * 4)));

// A macro, because clang takes a returned reference to be fully aligned, whatever its type says, and then crashes.
// Include standard headers above this line: some have an `at` of their own.
inline Vec* vector_at(float* p) { return reinterpret_cast<Vec*>(p); }
inline const Vec* vector_at(const float* p) { return reinterpret_cast<const Vec*>(p); }
#define at(p) (*vector_at(p))
inline Index round_up(Index n) { return (n + LANES - 1) / LANES * LANES; }

// The first `count` lanes, so that one loop serves a width that is no multiple of LANES.
inline Vec load(const float* p, Index count) {
    if (count >= LANES) return at(p);
    Vec v{};
    std::memcpy(&v, p, count * sizeof(float));
    return v;
}

inline void store(float* p, Vec v, Index count) {
    if (count >= LANES) at(p) = v;
    else std::memcpy(p, &v, count * sizeof(float));
}

inline Vec larger(Vec a, Vec b) { return a > b ? a : b; }

inline float total(Vec v) {
    typedef float Four __attribute__((vector_size(16)));
    Four parts[LANES / 4];
    std::memcpy(parts, &v, sizeof v);
    for (Index i = 1; i < LANES / 4; i++) parts[0] += parts[i];
    return (parts[0][0] + parts[0][2]) + (parts[0][1] + parts[0][3]);
}

// Lane i of the result is lane Order::place(i) of v.
template <typename Order, size_t... I>
INLINE Ints reordered(Ints v, std::index_sequence<I...>) {
#if defined(__clang__)
    return __builtin_shufflevector(v, v, Order::place(I)...);
#else
    return __builtin_shuffle(v, Ints{Order::place(I)...});
#endif
}

// bfloat16 is the high half of a float.
INLINE Vec widen_bfloats(const void* from) {
#if defined(__AVX2__) && VECTOR_LANES == 8
    return (Vec)((Bits)_mm256_cvtepu16_epi32(_mm_loadu_si128(static_cast<const __m128i*>(from))) << 16);
#else
    typedef uint16_t Halves __attribute__((vector_size(LANES * 2), aligned(2), may_alias));
    return (Vec)(__builtin_convertvector(*static_cast<const Halves*>(from), Bits) << 16);
#endif
}

inline float from_bfloat(uint16_t half) {
    const uint32_t bits = uint32_t(half) << 16;
    float x;
    std::memcpy(&x, &bits, 4);
    return x;
}

// To the nearest, and ties to even, as torch rounds.
inline uint16_t to_bfloat(float x) {
    uint32_t bits;
    std::memcpy(&bits, &x, 4);
    return x != x ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

inline void round_to_bfloats(float* x, Index count) {
    for (Index i = 0; i < count; i++) x[i] = from_bfloat(to_bfloat(x[i]));
}

// Where lane i of a sum of neighbours finds its first term, in two vectors laid end to end. Single lanes are paired
// within each four, and then whole fours, since a move of single lanes between fours is slow.
constexpr int first_term(bool of_fours, int i) {
    return of_fours ? i / 4 * 8 + i % 4 : i / 4 * 4 + i % 2 * 2 + i % 4 / 2 * LANES;
}

template <bool OF_FOURS, size_t... I>
INLINE Vec pair_sums(Vec a, Vec b, std::index_sequence<I...>) {
    constexpr int GAP = OF_FOURS ? 4 : 1;
#if defined(__clang__)
    return __builtin_shufflevector(a, b, first_term(OF_FOURS, I)...) +
           __builtin_shufflevector(a, b, (first_term(OF_FOURS, I) + GAP)...);
#else
    return __builtin_shuffle(a, b, Ints{first_term(OF_FOURS, I)...}) +
           __builtin_shuffle(a, b, Ints{first_term(OF_FOURS, I) + GAP...});
#endif
}

// With COUNT = LANES, lane i of the result is the total of vector(first + i).
template <Index COUNT, typename Source>
INLINE Vec totals(const Source& vector, Index first) {
    if constexpr (COUNT == 1) return vector(first);
    else
        return pair_sums<(COUNT > 4)>(totals<COUNT / 2>(vector, first), totals<COUNT / 2>(vector, first + COUNT / 2),
                                      std::make_index_sequence<LANES>());
}

// A tensor [batch, length, heads, width] whose last axis is contiguous.
struct Tokens {
    float* data;
    Index batch_stride, token_stride, head_stride;
    float* operator()(Index row, Index token, Index head) const {
        return data + row * batch_stride + token * token_stride + head * head_stride;
    }
};

// One head's tokens lie too far apart for the processor to see them coming. Addresses past the end are harmless.
inline void prefetch(const Tokens& tokens, Index row, Index token, Index head, Index width) {
    for (Index j = 0; tokens.data && j < width; j += 16) __builtin_prefetch(tokens(row, token, head) + j, 0, 2);
}

struct Span {
    Index row, start, length;
};

inline Span span_of(const Span* spans, Index sequence, Index length) {
    return spans ? spans[sequence] : Span{sequence, 0, length};
}

// Aligned by hand, since macOS before 10.13 has no aligned `new`.
inline float* aligned(float* start) {
    return reinterpret_cast<float*>((reinterpret_cast<uintptr_t>(start) + 63) / 64 * 64);
}

// Zeroed, aligned working memory.
class Scratch {
  public:
    explicit Scratch(Index size) : memory_(new float[size + 16]()), data_(aligned(memory_.get())) {}
    operator float*() const { return data_; }

  private:
    std::unique_ptr<float[]> memory_;
    float* data_;
};

// Aligned working memory with any contents. A thread keeps it for its next call, since fresh pages are slow.
class Reused {
  public:
    explicit Reused(Index size) : stack_(thread_stack()), depth_(stack_.used) {
        if (stack_.pieces.size() == depth_) stack_.pieces.emplace_back();
        Piece& piece = stack_.pieces[depth_];
        if (!piece.memory || piece.size < size) piece = {std::unique_ptr<float[]>(new float[size + 16]), size};
        data_ = aligned(piece.memory.get());
        stack_.used++;
    }
    ~Reused() {
        if (stack_.pieces[depth_].size > MOST_KEPT) stack_.pieces[depth_] = {};
        stack_.used--;
    }
    Reused(const Reused&) = delete;
    operator float*() const { return data_; }

  private:
    static constexpr Index MOST_KEPT = 1 << 20;  // floats in one piece
    struct Piece {
        std::unique_ptr<float[]> memory;
        Index size;
    };
    struct Stack {
        std::vector<Piece> pieces;
        size_t used = 0;
    };
    static Stack& thread_stack() {
        thread_local Stack stack;
        return stack;
    }

    Stack& stack_;
    size_t depth_;
    float* data_;
};

inline void copy_rows(float* to, Index to_stride, const float* from, Index from_stride, Index rows, Index width) {
    for (Index r = 0; r < rows; r++)
        for (Index j = 0; j < width; j += LANES)
            store(to + r * to_stride + j, load(from + r * from_stride + j, width - j), width - j);
}

// The left operand of a product, read one number at a time, so it can be transposed for free.
struct Matrix {
    const float* data;
    Index row_stride, column_stride;
};

template <Index ROWS, Index VECTORS>
INLINE void product_tile(float* c, Index ldc, float keep, Matrix a, const float* b, Index ldb, Index depth) {
    Vec sums[ROWS][VECTORS];
#pragma GCC unroll 6
    for (Index i = 0; i < ROWS; i++)
#pragma GCC unroll 8
        for (Index j = 0; j < VECTORS; j++) sums[i][j] = keep == 0 ? Vec{} : at(c + i * ldc + j * LANES) * keep;
#pragma GCC unroll 4
    for (Index k = 0; k < depth; k++) {
        Vec right[VECTORS];
#pragma GCC unroll 8
        for (Index j = 0; j < VECTORS; j++) right[j] = at(b + k * ldb + j * LANES);
#pragma GCC unroll 6
        for (Index i = 0; i < ROWS; i++) {
            const float left = a.data[i * a.row_stride + k * a.column_stride];
#pragma GCC unroll 8
            for (Index j = 0; j < VECTORS; j++) sums[i][j] += right[j] * left;
        }
    }
#pragma GCC unroll 6
    for (Index i = 0; i < ROWS; i++)
#pragma GCC unroll 8
        for (Index j = 0; j < VECTORS; j++) at(c + i * ldc + j * LANES) = sums[i][j];
}

template <Index ROWS>
INLINE void product_rows(float* c, float keep, Matrix a, const float* b, Index columns, Index depth) {
    Index j = 0;
    for (; j + TILE_VECTORS * LANES <= columns; j += TILE_VECTORS * LANES)
        product_tile<ROWS, TILE_VECTORS>(c + j, columns, keep, a, b + j, columns, depth);
    for (; j < columns; j += LANES) product_tile<ROWS, 1>(c + j, columns, keep, a, b + j, columns, depth);
}

// c = keep * c + a b, where c is [rows, columns], b is [depth, columns] and `columns` is a multiple of LANES.
// With `causal`, a is lower triangular and its zeros are mostly skipped.
INLINE void product(float* c, float keep, Matrix a, const float* b, Index rows, Index columns, Index depth,
                    bool causal = false) {
    for (Index i = 0; i < rows;) {
        const Index left = rows - i, step = left >= TILE_ROWS ? TILE_ROWS : left >= 3 ? 3 : left;
        const Matrix part{a.data + i * a.row_stride, a.row_stride, a.column_stride};
        const Index used = causal ? std::min(depth, i + step) : depth;
        float* out = c + i * columns;
        if (step == TILE_ROWS) product_rows<TILE_ROWS>(out, keep, part, b, columns, used);
        else if (step == 3) product_rows<3>(out, keep, part, b, columns, used);
        else if (step == 2) product_rows<2>(out, keep, part, b, columns, used);
        else product_rows<1>(out, keep, part, b, columns, used);
        i += step;
    }
}

// to += x^T matrix, which is [rows, width].
inline void add_rows(float* to, const float* x, const float* matrix, Index rows, Index width) {
    Index j = 0;
    for (; j + 4 * LANES <= width; j += 4 * LANES) product_tile<1, 4>(to + j, 0, 1, {x, 0, 1}, matrix + j, width, rows);
    for (; j + LANES <= width; j += LANES) product_tile<1, 1>(to + j, 0, 1, {x, 0, 1}, matrix + j, width, rows);
    for (; j < width; j++)
        for (Index r = 0; r < rows; r++) to[j] += x[r] * matrix[r * width + j];
}

template <Index VECTORS>
inline void step_columns(float* next, const float* state, float keep, const float* key, const float* value,
                         const float* query, float* out, Index rows, Index width) {
    Vec values[VECTORS], sums[VECTORS] = {};
    for (Index j = 0; j < VECTORS; j++) values[j] = at(value + j * LANES);
    for (Index r = 0; r < rows; r++) {
        const float k = key[r], q = query[r];
        for (Index j = 0; j < VECTORS; j++) {
            const Vec s = at(state + r * width + j * LANES) * keep + values[j] * k;
            at(next + r * width + j * LANES) = s;
            sums[j] += s * q;
        }
    }
    for (Index j = 0; j < VECTORS; j++) at(out + j * LANES) = sums[j];
}

// One recurrent step in one pass over the state: next = keep * state + key value^T, out = query^T next.
// `next` may be `state`, and `width` need not be a multiple of LANES.
inline void step_state(float* next, const float* state, float keep, const float* key, const float* value,
                       const float* query, float* out, Index rows, Index width) {
    Index j = 0;
    for (; j + 4 * LANES <= width; j += 4 * LANES)
        step_columns<4>(next + j, state + j, keep, key, value + j, query, out + j, rows, width);
    for (; j + LANES <= width; j += LANES)
        step_columns<1>(next + j, state + j, keep, key, value + j, query, out + j, rows, width);
    for (; j < width; j++) {
        out[j] = 0;
        for (Index r = 0; r < rows; r++)
            out[j] += query[r] * (next[r * width + j] = keep * state[r * width + j] + key[r] * value[j]);
    }
}

}  // namespace
