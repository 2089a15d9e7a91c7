// `step_state` for a large state that will not be read again until a whole model's weights have passed.
#pragma once

#include "common.h"

namespace {

#if defined(__AVX2__) && VECTOR_LANES >= 8 && (VECTOR_LANES == 8 || defined(__AVX512F__))

// A new state is written past the caches, which spares the processor a read of the memory that it overwrites.
template <Index WIDTH, bool IS_IN_PLACE>
inline void stream_state(float* next, const float* state, float keep, const float* key, const float* value,
                         const float* query, float* out, Index rows) {
    constexpr Index VECTORS = WIDTH / LANES, AHEAD = 512;  // floats
    Vec sums[VECTORS] = {};
    for (Index r = 0; r < rows; r++, state += WIDTH, next += WIDTH) {
        const float k = key[r], q = query[r];
        UNROLLED for (Index j = 0; j < WIDTH; j += 16) __builtin_prefetch(state + AHEAD + j, 0, 0);
        UNROLLED for (Index j = 0; j < VECTORS; j++) {
            const Vec s = at(state + j * LANES) * keep + at(value + j * LANES) * k;
            if constexpr (IS_IN_PLACE) at(next + j * LANES) = s;
#if VECTOR_LANES == 16
            else _mm512_stream_ps(next + j * LANES, s);
#else
            else _mm256_stream_ps(next + j * LANES, s);
#endif
            sums[j] += s * q;
        }
    }
    if constexpr (!IS_IN_PLACE) _mm_sfence();
    UNROLLED for (Index j = 0; j < VECTORS; j++) at(out + j * LANES) = sums[j];
}

inline void step_large_state(float* next, const float* state, float keep, const float* key, const float* value,
                             const float* query, float* out, Index rows, Index width) {
    const bool is_worth_it = rows >= 64 && reinterpret_cast<uintptr_t>(next) % 64 == 0;
    if (!is_worth_it || (width != 64 && width != 32)) return step_state(next, state, keep, key, value, query, out, rows, width);
    const auto in_place = width == 64 ? stream_state<64, true> : stream_state<32, true>;
    const auto elsewhere = width == 64 ? stream_state<64, false> : stream_state<32, false>;
    (next == state ? in_place : elsewhere)(next, state, keep, key, value, query, out, rows);
}

#else

constexpr auto step_large_state = step_state;

#endif

}  // namespace
