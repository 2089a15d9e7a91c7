// One step of an integer product: each lane adds four unsigned weights times the same four signed inputs.
#pragma once

#include "common.h"
#if defined(__SSE2__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

namespace {

typedef uint16_t Shorts __attribute__((vector_size(LANES * 4)));

// A group's sums start from an offset, and are whole once all its steps are added.
struct WideSums {
    static INLINE Ints start(int32_t offset) { return Ints{} + offset; }
    static INLINE Ints finish(Ints sums, int32_t) { return sums; }
};

#if defined(__AVX512VNNI__) && VECTOR_LANES == 16

struct Dot : WideSums {
    using Input = int8_t;
    static constexpr bool SIGNS_BYTES = false;  // whether eight-bit weights must lose their offset first
    static constexpr Index place(Index input) { return input; }

    Bits weights;
    Dot() = default;
    explicit Dot(Bits bytes) : weights(bytes) {}

    INLINE Ints add_to(Ints sums, const Input* four) const {
        int32_t inputs;
        std::memcpy(&inputs, four, 4);
        // As an intrinsic, GCC 12 copies every sum to another register at each step.
        asm("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(weights), "v"(Ints{} + inputs));
        return sums;
    }
};

#elif defined(__aarch64__) && VECTOR_LANES == 4

struct Dot : WideSums {
    using Input = int8_t;
    static constexpr bool SIGNS_BYTES = true;
    static constexpr Index place(Index input) { return input; }

    int8x16_t weights;
    Dot() = default;
    explicit Dot(Bits bytes) : weights((int8x16_t)bytes) {}

    INLINE Ints add_to(Ints sums, const Input* four) const {
        int32_t packed;
        std::memcpy(&packed, four, 4);
        const int8x16_t inputs = (int8x16_t)vdupq_n_s32(packed);
#if defined(__ARM_FEATURE_DOTPROD)
        return (Ints)vdotq_s32((int32x4_t)sums, weights, inputs);
#else
        // Inputs stay within 127, so a pair of products fits 16 bits.
        const int16x8_t low = vmull_s8(vget_low_s8(weights), vget_low_s8(inputs));
        return (Ints)vpadalq_s16((int32x4_t)sums, vpaddq_s16(low, vmull_high_s8(weights, inputs)));
#endif
    }
};

#else

#define MULTIPLIES_PAIRS

// Products of pairs of 16-bit numbers, which unlike x86's product of bytes cannot saturate.
INLINE Ints pair_products(Ints a, Ints b) {
#if defined(__AVX512BW__) && VECTOR_LANES == 16
    return (Ints)_mm512_madd_epi16((__m512i)a, (__m512i)b);
#elif defined(__AVX2__) && VECTOR_LANES == 8
    return (Ints)_mm256_madd_epi16((__m256i)a, (__m256i)b);
#elif defined(__SSE2__) && VECTOR_LANES == 4
    return (Ints)_mm_madd_epi16((__m128i)a, (__m128i)b);
#else
    return ((Ints)((Bits)a << 16) >> 16) * ((Ints)((Bits)b << 16) >> 16) + (a >> 16) * (b >> 16);
#endif
}

// Without this, the compiler defers the additions to a sum, and runs out of registers.
INLINE Ints settled(Ints sums) {
#if defined(__AVX512F__) || (defined(__AVX2__) && VECTOR_LANES == 8) || (defined(__SSE2__) && VECTOR_LANES == 4)
    asm("" : "+v"(sums));
#endif
    return sums;
}

struct Dot : WideSums {
    using Input = int16_t;
    static constexpr bool SIGNS_BYTES = false;
    // Of each four inputs, the even ones come first.
    static constexpr Index place(Index input) { return (input & ~3) | (input & 1) << 1 | (input >> 1 & 1); }

    Ints even, odd;
    Dot() = default;
    explicit Dot(Bits bytes) : even((Ints)((Shorts)bytes & 0xff)), odd((Ints)((Shorts)bytes >> 8)) {}

    INLINE Ints add_to(Ints sums, const Input* four) const {
        int32_t first, second;  // copied apart, so that each is broadcast straight from memory
        std::memcpy(&first, four, 4);
        std::memcpy(&second, four + 2, 4);
        return settled(sums + pair_products(even, Ints{} + first) + pair_products(odd, Ints{} + second));
    }
};

#endif

#if defined(__AVX2__) && !defined(__AVX512VNNI__) && VECTOR_LANES == (defined(__AVX512BW__) ? 16 : 8)

// With four-bit weights, x86's product of bytes is safe: half a group adds up to at most 16 * 15 * 127, in 16 bits.
struct NibbleDot {
    using Input = int8_t;
    static constexpr Index place(Index input) { return input; }

    Bits weights;
    NibbleDot() = default;
    explicit NibbleDot(Bits nibbles) : weights(nibbles) {}

    static INLINE Ints start(int32_t) { return Ints{}; }
    static INLINE Ints finish(Ints halves, int32_t offset) { return pair_products(halves, Ints{} + 0x00010001) + offset; }

    INLINE Ints add_to(Ints halves, const Input* four) const {
        int32_t inputs;
        std::memcpy(&inputs, four, 4);
#if VECTOR_LANES == 16
        const Shorts products = (Shorts)_mm512_maddubs_epi16((__m512i)weights, _mm512_set1_epi32(inputs));
#else
        const Shorts products = (Shorts)_mm256_maddubs_epi16((__m256i)weights, _mm256_set1_epi32(inputs));
#endif
        return settled((Ints)((Shorts)halves + products));
    }
};

#else

using NibbleDot = Dot;

#endif

}  // namespace
