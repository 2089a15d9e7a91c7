// Whole parts of transformers' hybrids, on their cache as it lies, so that a decode step costs Python few calls.
#pragma once

#include "dense.h"
#include "elementwise.h"

namespace {

// One token a row through a Mamba-2 mixer. Both states are updated in place, as transformers does.
struct MixerStep {
    Dense in, out_projection;
    Weights conv_weight, conv_bias, a_log, dt_bias, skip;
    Weights multipliers, norm;  // of the projection's outputs, and the gated norm's; either may be null
    Index heads, head_dim, groups, size, kernel, norm_groups, norms_before_gate;
    double input_multiplier, eps, min_step, max_step;
    float *hidden, *out;
    float* inputs;  // [batch, channels, kernel], the oldest first
    float* state;   // [batch, heads, head_dim, size]
    Index batch, threads;

    bool run() const {
        const Index inner = heads * head_dim, channels = inner + 2 * groups * size, all = inner + channels + heads;
        Reused scaled(batch * in.inputs), projected(batch * all), mixed(batch * channels), y(batch * inner);
        for (Index i = 0; i < batch * in.inputs; i++) scaled[i] = hidden[i] * float(input_multiplier);
        if (!project(scaled, batch, {{in, projected}}, threads)) return false;
        if (multipliers.data) {
            Reused factors(all);
            multipliers.read(factors, all);
            for (Index r = 0; r < batch; r++)
                for (Index j = 0; j < all; j++) projected[r * all + j] *= factors[j];
        }
        convolve(projected + inner, all, mixed, channels);
        const bool ok = run_tasks(batch * heads, threads, [&](Index task) {
            const Index r = task / heads, head = task % heads;
            const float *x = mixed + r * channels, *b = x + inner + head / (heads / groups) * size;
            step(head, projected[r * all + inner + channels + head], x + head * head_dim, b, b + groups * size,
                 state + task * head_dim * size, y + task * head_dim);
        });
        Reused gated(batch * inner);
        return ok && gate(y, projected, all, gated) && project(gated, batch, {{out_projection, out}}, threads);
    }

    void convolve(const float* u, Index stride, float* mixed, Index channels) const {
        Reused taps(channels * kernel);
        conv_weight.read(taps, channels * kernel);
        for (Index r = 0; r < batch; r++) {
            float *to = mixed + r * channels, *window = inputs + r * channels * kernel;
            // Moving the whole row by one moves every channel's window; each then gets its newest input.
            std::memmove(window, window + 1, (channels * kernel - 1) * sizeof(float));
            for (Index j = 0; j < channels; j++) window[j * kernel + kernel - 1] = u[r * stride + j];
            if (conv_bias.data) conv_bias.read(to, channels);
            else std::fill_n(to, channels, 0.0f);
            for (Index k = 0; k < kernel; k++)
                for (Index j = 0; j < channels; j++) to[j] += window[j * kernel + k] * taps[j * kernel + k];
            for (Index j = 0; j < channels; j += LANES) store(to + j, silu(load(to + j, channels - j)), channels - j);
        }
    }

    void step(Index head, float dt, const float* x, const float* b, const float* c, float* matrix, float* y) const {
        const float raw = dt + dt_bias[head], skipped = skip[head];
        const float length = std::clamp(raw > 20 ? raw : std::log1p(std::exp(raw)), float(min_step), float(max_step));
        const float decay = std::exp(-length * std::exp(a_log[head]));
        const Index whole = size / LANES * LANES;
        for (Index p = 0; p < head_dim; p++) {
            float* row = matrix + p * size;
            const float written = length * x[p];
            Vec sums{};
            for (Index n = 0; n < whole; n += LANES) {
                __builtin_prefetch(row + n + 512, 1);
                const Vec next = at(row + n) * decay + at(b + n) * written;
                at(row + n) = next;
                sums += next * at(c + n);
            }
            float sum = total(sums) + skipped * x[p];
            for (Index n = whole; n < size; n++) sum += (row[n] = row[n] * decay + b[n] * written) * c[n];
            y[p] = sum;
        }
    }

    bool gate(float* y, float* z, Index stride, float* gated) const {
        const Index inner = heads * head_dim;
        const Tokens values{y, inner, 0, 0}, gates{z, stride, 0, 0};
        if (norm.data && !norms_before_gate)
            return Norm{values, gates, norm, gated, batch, 1, inner, norm_groups, threads, eps}.run();
        if (norm.data && !Norm{values, {}, norm, gated, batch, 1, inner, norm_groups, threads, eps}.run()) return false;
        const float* from = norm.data ? gated : y;
        for (Index r = 0; r < batch; r++)
            for (Index j = 0, left = inner; j < inner; j += LANES, left -= LANES)
                store(gated + r * inner + j, load(from + r * inner + j, left) * silu(load(z + r * stride + j, left)),
                      left);
        return true;
    }
};

// An attention layer's queries, keys and values, rotated as Llama's are. The cache's own update comes next.
struct AttentionInputs {
    Dense q, k, v;
    Weights cos, sin;  // [batch, turned] with `table_stride` between rows, or null
    Index turned, table_stride, head_dim;
    double key_multiplier;
    float *x, *queries, *keys, *values;
    Index batch, threads;

    bool run() const {
        if (!project(x, batch, {{q, queries}, {k, keys}, {v, values}}, threads)) return false;
        for (Index i = 0; i < batch * k.outputs; i++) keys[i] *= float(key_multiplier);
        for (Index r = 0; cos.data && r < batch; r++) {
            Reused cosines(turned), sines(turned);
            cos.read(cosines, turned, r * table_stride);
            sin.read(sines, turned, r * table_stride);
            rotate(queries + r * q.outputs, q.outputs, cosines, sines);
            rotate(keys + r * k.outputs, k.outputs, cosines, sines);
        }
        return true;
    }

    void rotate(float* heads, Index width, const float* cosines, const float* sines) const {
        for (float* head = heads; head < heads + width; head += head_dim)
            for (Index j = 0, half = turned / 2; j < half; j++) {
                const float first = head[j], second = head[half + j];
                head[j] = first * cosines[j] - second * sines[j];
                head[half + j] = second * cosines[half + j] + first * sines[half + j];
            }
    }
};

// Softmax attention of those queries over the whole cache, and the output projection.
struct AttentionStep {
    Dense out_projection;
    Weights keys, values;  // [batch, groups, length, head_dim]
    const bool* visible;   // [batch, length], or null if all are
    Index groups, length, head_dim;
    double scaling;
    float *queries, *out;
    Index batch, threads;

    static constexpr Index BLOCK = 32;  // keys that are widened at a time, and that all of a group's heads then read

    bool run() const {
        const Index heads = out_projection.inputs / head_dim / groups;  // in a group
        Reused mixed(batch * out_projection.inputs);
        const bool ok = run_tasks(batch * groups, threads, [&](Index task) {
            const Index wide = round_up(length), offset = task * length * head_dim;
            Scratch scores(heads * wide), block(BLOCK * head_dim);
            const float* own = queries + task * heads * head_dim;
            float* to = mixed + task * heads * head_dim;
            for (Index first = 0; first < length; first += BLOCK) {
                const Index count = std::min(BLOCK, length - first);
                const float* from = widened(keys, offset + first * head_dim, count, block);
                for (Index h = 0; h < heads; h++) score(own + h * head_dim, from, count, scores + h * wide + first);
            }
            for (Index h = 0; h < heads; h++) softmax(scores + h * wide, task / groups);
            std::fill_n(to, heads * head_dim, 0.0f);
            for (Index first = 0; first < length; first += BLOCK) {
                const Index count = std::min(BLOCK, length - first);
                const float* from = widened(values, offset + first * head_dim, count, block);
                for (Index h = 0; h < heads; h++) gather(scores + h * wide + first, from, count, to + h * head_dim);
            }
        });
        return ok && project(mixed, batch, {{out_projection, out}}, threads);
    }

    const float* widened(const Weights& all, Index first, Index count, float* block) const {
        if (all.kind == FLOAT32) return static_cast<const float*>(all.data) + first;
        all.read(block, count * head_dim, first);
        return block;
    }

    void score(const float* query, const float* block, Index count, float* scores) const {
        const Index whole = head_dim / LANES * LANES;
        for (Index t = 0; t < count; t++, block += head_dim) {
            Vec sums{};
            for (Index j = 0; j < whole; j += LANES) sums += at(query + j) * at(block + j);
            float sum = total(sums);
            for (Index j = whole; j < head_dim; j++) sum += query[j] * block[j];
            scores[t] = sum * float(scaling);
        }
    }

    // A row that sees nothing gets zeros, as in torch.
    void softmax(float* scores, Index row) const {
        constexpr float HIDDEN = -1e30f;
        const Index wide = round_up(length);
        for (Index t = 0; visible && t < length; t++) scores[t] = visible[row * length + t] ? scores[t] : HIDDEN;
        std::fill(scores + length, scores + wide, HIDDEN);
        const float top = std::max(*std::max_element(scores, scores + length), HIDDEN / 2);
        Vec sums{};
        for (Index t = 0; t < wide; t += LANES) {
            at(scores + t) = decayed(at(scores + t) - top);
            sums += at(scores + t);
        }
        const float inverse = 1 / std::max(total(sums), 1e-30f);
        for (Index t = 0; t < wide; t += LANES) at(scores + t) *= inverse;
    }

    void gather(const float* shares, const float* block, Index count, float* to) const {
        constexpr Index VECTORS = 4;  // sums at a time, which hide the latency of each
        Index j = 0;
        for (; j + VECTORS * LANES <= head_dim; j += VECTORS * LANES) {
            Vec sums[VECTORS] = {};
            for (Index t = 0; t < count; t++)
                for (Index i = 0; i < VECTORS; i++) sums[i] += at(block + t * head_dim + j + i * LANES) * shares[t];
            for (Index i = 0; i < VECTORS; i++) at(to + j + i * LANES) += sums[i];
        }
        for (Index t = 0; t < count; t++)
            for (Index i = j; i < head_dim; i++) to[i] += block[t * head_dim + i] * shares[t];
    }
};

}  // namespace
