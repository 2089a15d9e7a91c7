// The norm and the short convolution, each in one pass; layer_ops/plain.py says what they compute.
#pragma once

#include "linear.h"

namespace {

// e^z for |z| <= 87, with e^r from its Taylor series on |r| <= ln(2) / 2: within 2e-7 of exact.
inline Vec exponential(Vec z) {
    const Ints power = __builtin_convertvector(z * 1.44269504f + 127.5f, Ints);  // the biased exponent, rounded
    const Vec n = __builtin_convertvector(power - 127, Vec), r = z - n * 0.693359375f + n * 2.12194440e-4f;
    Vec series = Vec{} + 1.0f / 720;
    for (const float term : {1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1.0f, 1.0f}) series = series * r + term;
    return series * (Vec)(power << 23);
}

// e^z for z <= 0, and exactly 0 far below.
inline Vec decayed(Vec z) { return z < -87.0f ? Vec{} : exponential(z); }

inline Vec sigmoid(Vec x) {
    const Vec bound = Vec{} + 87.0f;
    return 1 / (1 + exponential(x > bound ? -bound : x < -bound ? bound : -x));
}

inline Vec silu(Vec x) { return x * sigmoid(x); }

constexpr Index ROWS_PER_TASK = 32;

// Runs work(begin, end) over `size` numbers, in shares that start at whole vectors.
template <typename Work>
void in_shares(Index size, Index threads, const Work& work) {
    constexpr Index SHARE = 1 << 15;
    run_tasks((size + SHARE - 1) / SHARE, threads, [&](Index task) { work(task * SHARE, std::min(size, (task + 1) * SHARE)); });
}

// to = first_multiplier first + second_multiplier second. `to` may be either.
inline void mix(float* to, const float* first, float first_multiplier, const float* second, float second_multiplier,
                Index size, Index threads) {
    in_shares(size, threads, [=](Index begin, Index end) {
        for (Index i = begin, left = end - i; i < end; i += LANES, left -= LANES)
            store(to + i, load(first + i, left) * first_multiplier + load(second + i, left) * second_multiplier, left);
    });
}

struct Norm {
    Tokens x, gate;  // the gate may be null
    Weights weight;  // null leaves the gate alone, without a norm
    float* out;
    Index batch, length, width, groups, threads;
    double eps;
    bool norms_first = false;  // whether the gate comes after the norm

    bool run() const {
        const Index rows = batch * length, size = width / groups;
        Reused scale(width);
        if (weight.data) weight.read(scale, width);
        return run_tasks((rows + ROWS_PER_TASK - 1) / ROWS_PER_TASK, threads, [&](Index task) {
            for (Index r = task * ROWS_PER_TASK; r < std::min(rows, (task + 1) * ROWS_PER_TASK); r++)
                for (Index start = 0; start < width; start += size) {
                    const float* from = x(r / length, r % length, 0) + start;
                    const float* gates = gate.data ? gate(r / length, r % length, 0) + start : nullptr;
                    float* to = out + r * width + start;
                    Vec squares{};
                    for (Index j = 0; j < size; j += LANES) {
                        const Vec plain = load(from + j, size - j);
                        const Vec gated = gates ? plain * silu(load(gates + j, size - j)) : plain;
                        squares += norms_first ? plain * plain : gated * gated;
                        store(to + j, gated, size - j);
                    }
                    if (!weight.data) continue;
                    const float inverse = 1 / std::sqrt(total(squares) / size + float(eps));
                    for (Index j = 0; j < size; j++) to[j] *= inverse * scale[start + j];
                }
        });
    }
};

struct Conv {
    Tokens x, tail;
    Weights weight, bias;
    const Index* positions;  // null unless rows are packed
    float* out;
    Index batch, length, channels, kernel, threads;

    // Fills [kernel + 1, round_up(channels)]: row d weighs the input d tokens back, and the last row is the bias.
    void read_taps(float* taps) const {
        for (Index d = 0; d < kernel; d++) weight.read(taps + d * round_up(channels), channels, kernel - 1 - d, kernel);
        if (bias.data) bias.read(taps + kernel * round_up(channels), channels);
    }

    // Points inputs[d] at the input d tokens before flat token r, and returns how many its document has.
    Index find_inputs(const float** inputs, Index r) const {
        const Index row = r / length, t = r % length;
        const Index reach = positions ? std::clamp(positions[r], Index(0), kernel - 1) + 1 : kernel;
        for (Index d = 0; d < reach; d++) inputs[d] = d <= t ? x(row, t - d, 0) : tail(row, kernel - 1 + t - d, 0);
        return reach;
    }

    Vec convolve(const float* const* inputs, Index reach, const float* taps, Index j) const {
        const Index wide = round_up(channels);
        Vec sum = at(taps + kernel * wide + j);
        for (Index d = 0; d < reach; d++) sum += load(inputs[d] + j, channels - j) * at(taps + d * wide + j);
        return sum;
    }

    // Fills [batch, kernel - 1, channels], which may be the tail itself.
    void write_tail(float* to) const {
        for (Index r = 0; r < batch; r++)
            for (Index t = length - (kernel - 1); t < length; t++, to += channels)
                std::copy_n(t < 0 ? tail(r, kernel - 1 + t, 0) : x(r, t, 0), channels, to);
    }

    bool run() const {
        const Index rows = batch * length;
        Scratch taps((kernel + 1) * round_up(channels));
        read_taps(taps);
        return run_tasks((rows + ROWS_PER_TASK - 1) / ROWS_PER_TASK, threads, [&](Index task) {
            std::vector<const float*> inputs(kernel);
            for (Index r = task * ROWS_PER_TASK; r < std::min(rows, (task + 1) * ROWS_PER_TASK); r++) {
                const Index reach = find_inputs(inputs.data(), r);
                for (Index j = 0; j < channels; j += LANES)
                    store(out + r * channels + j, silu(convolve(inputs.data(), reach, taps, j)), channels - j);
            }
        });
    }
};

}  // namespace
