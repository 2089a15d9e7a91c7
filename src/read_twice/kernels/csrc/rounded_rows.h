// The rows of x as eight-bit integers, made once for all the quantised projections that read them.
#pragma once

#include <type_traits>

#include "integer.h"

namespace {

constexpr Index GROUP = 32;  // inputs that share a scale

class RoundedRows {
  public:
    const Index rows, groups;

    // Each row must then be filled by `round`.
    RoundedRows(Index rows, Index width)
        : rows(rows), groups((width + GROUP - 1) / GROUP), width_(width), memory_(rows * groups * (3 + GROUP / 2 + GROUP / 4)) {}

    struct Header {
        float scale;
        int32_t offsets[2];  // what the weights' zero adds to a sum, negated: for eight bits, and for four
    };

    Header* headers(Index row) const { return reinterpret_cast<Header*>((float*)memory_) + row * groups; }

    // As the product D takes them. Those of a NibbleDot that is no Dot lie after the others.
    template <typename D>
    typename D::Input* inputs(Index row) const {
        Dot::Input* first = reinterpret_cast<Dot::Input*>(headers(rows));
        if constexpr (!std::is_same_v<D, Dot>) first += rows * groups * GROUP;
        return reinterpret_cast<typename D::Input*>(first) + row * groups * GROUP;
    }

    void round(const float* x, Index row, bool for_nibbles) const {
        for (Index g = 0; g < groups; g++) {
            float padded[GROUP];
            const float* from = x + g * GROUP;
            if ((g + 1) * GROUP > width_) {
                std::fill(std::copy_n(from, width_ - g * GROUP, padded), padded + GROUP, 0.0f);
                from = padded;
            }
            Ints values[VECTORS];
            headers(row)[g] = round_group(from, values);
            put<Dot>(values, row, g);
            if (for_nibbles && !std::is_same_v<NibbleDot, Dot>) put<NibbleDot>(values, row, g);
        }
    }

  private:
    static constexpr Index VECTORS = GROUP / LANES;

    template <Index DISTANCE>
    struct Swapped {
        static constexpr Index place(Index lane) { return lane ^ DISTANCE; }
    };

    // Leaves `join` of all the lanes in each.
    template <Index DISTANCE = LANES / 2, typename Join>
    static INLINE Ints across(Ints v, const Join& join) {
        if constexpr (DISTANCE == 0) return v;
        else return across<DISTANCE / 2>(join(v, reordered<Swapped<DISTANCE>>(v, std::make_index_sequence<LANES>())), join);
    }

    static INLINE Header round_group(const float* x, Ints* values) {
        const auto larger_of = [](Ints a, Ints b) { return a > b ? a : b; };
        Ints largest{}, sums{};  // as integers, so that a NaN is the largest, and spreads
        UNROLLED for (Index v = 0; v < VECTORS; v++) largest = larger_of(largest, (Ints)at(x + v * LANES) & 0x7fffffff);
        const float peak = ((Vec)across(largest, larger_of))[0], inverse = peak > 1e-30f && peak < 1e38f ? 127 / peak : 0;
        constexpr float ROUNDER = 12582912;  // 1.5 * 2^23: adding it leaves the nearest integer in the lowest bits
        UNROLLED for (Index v = 0; v < VECTORS; v++)
            sums += values[v] = (Ints)((Bits)(at(x + v * LANES) * inverse + ROUNDER) << 24) >> 24;
        const int32_t sum = across(sums, [](Ints a, Ints b) { return a + b; })[0];
        return {peak / 127, {Dot::SIGNS_BYTES ? 0 : -128 * sum, -8 * sum}};
    }

    template <typename D>
    INLINE void put(const Ints* values, Index row, Index group) const {
        int32_t ordered[GROUP];
        UNROLLED for (Index v = 0; v < VECTORS; v++) {
            const Ints part = reordered<D>(values[v], std::make_index_sequence<LANES>());
            std::memcpy(ordered + v * LANES, &part, sizeof part);
        }
        typename D::Input* to = inputs<D>(row) + group * GROUP;
#pragma GCC unroll 1
        for (Index i = 0; i < GROUP; i++) to[i] = typename D::Input(ordered[i]);
    }

    const Index width_;
    Reused memory_;
};

}  // namespace
