// The mixers with a forget gate, Mamba-2 and the gated delta rule, for rows without padding.
#pragma once

#include "delta_rule.h"
#include "dense.h"
#include "elementwise.h"
#include "ssd_scan.h"

namespace {

// What both have: a short convolution, the gate, a state for each head, and a gated norm before the way out.
struct GatedCore {
    Dense out;
    Weights conv_weight, conv_bias, a_log, dt_bias, norm;
    Index heads, head_dim, groups, size, kernel;
    double eps, min_step, max_step;
    float *tail, *state, *new_tail, *new_state;

    Index inner() const { return heads * head_dim; }
    Index channels() const { return inner() + 2 * groups * size; }

    float step_size(float dt, Index head) const {
        const float raw = dt + dt_bias[head];
        const float step = raw > 20 ? raw : std::log1p(std::exp(raw));  // softplus
        return std::clamp(step, float(min_step), float(max_step));
    }

    bool convolve(float* to, Tokens inputs, Index batch, Index length, Index threads) const {
        const Tokens earlier{tail, (kernel - 1) * channels(), channels(), 0};
        const Conv conv{inputs, earlier, conv_weight, conv_bias, nullptr, to, batch, length, channels(), kernel, threads};
        if (!conv.run()) return false;
        conv.write_tail(new_tail);
        return true;
    }
};

// One long row goes through in pieces that stay in the processor's caches.
template <typename Mixer>
bool run_in_pieces(Mixer mixer, float* to, const float* x, Index batch, Index length, Index threads) {
    GatedCore& core = mixer.core;
    const Index most = batch > 1 ? length : core.out.cached_rows() * threads;
    for (Index first = 0; first < length; first += most) {
        const Index offset = first * core.out.outputs;
        if (!mixer.run_at_once(to + offset, x + offset, batch, std::min(most, length - first), threads)) return false;
        core.tail = core.new_tail;
        core.state = core.new_state;
    }
    return true;
}

struct SsmMixer {
    GatedCore core;
    Dense in;
    Weights skip;
    const float* multipliers;  // of the outputs of `in`, or null
    bool norms_first;

    bool run(float* to, const float* x, Index batch, Index length, Index threads) const {
        return run_in_pieces(*this, to, x, batch, length, threads);
    }

    bool run_at_once(float* to, const float* x, Index batch, Index length, Index threads) const {
        const Index heads = core.heads, inner = core.inner(), channels = core.channels(), all = in.outputs;
        const Index rows = batch * length;
        Reused projected(rows * all), mixed(rows * channels), y(rows * inner), gated(rows * inner);
        Reused rates(heads), skips(heads);
        const auto tokens = [&](float* data, Index stride, Index head = 0) { return Tokens{data, length * stride, stride, head}; };
        if (!project(x, rows, {{in, projected}}, threads)) return false;
        for (Index r = 0; multipliers && r < rows; r++)
            for (Index j = 0; j < all; j++) projected[r * all + j] *= multipliers[j];
        if (!core.convolve(mixed, tokens(projected + inner, all), batch, length, threads)) return false;

        const Tokens dt = tokens(projected + inner + channels, all, 1);
        for (Index r = 0; r < rows; r++)
            for (Index h = 0; h < heads; h++) *dt(0, r, h) = core.step_size(*dt(0, r, h), h);
        for (Index h = 0; h < heads; h++) rates[h] = std::exp(core.a_log[h]);
        skip.read(skips, heads);

        SsdScan scan{};
        scan.x = tokens(mixed, channels, core.head_dim);
        scan.dt = dt;
        scan.b = tokens(mixed + inner, channels, core.size);
        scan.c = tokens(mixed + inner + core.groups * core.size, channels, core.size);
        scan.out = tokens(y, inner, core.head_dim);
        scan.rate = rates;
        scan.skip = skips;
        scan.state = core.state;
        scan.new_state = core.new_state;
        scan.sequences = batch;
        scan.length = length;
        scan.heads = heads;
        scan.groups = core.groups;
        scan.size = core.size;
        scan.width = core.head_dim;
        scan.threads = threads;

        Norm gated_norm{tokens(y, inner), tokens(projected, all), core.norm, gated, batch, length, inner, core.groups, threads, core.eps};
        gated_norm.norms_first = norms_first;
        return scan.run() && gated_norm.run() && project(gated, rows, {{core.out, to}}, threads);
    }
};

struct DeltaMixer {
    GatedCore core;
    Dense qkv, z, b, a;
    Weights unit_scales;  // with which a norm of each head's query and key gives them their length
    double unit_eps;

    bool run(float* to, const float* x, Index batch, Index length, Index threads) const {
        return run_in_pieces(*this, to, x, batch, length, threads);
    }

    bool run_at_once(float* to, const float* x, Index batch, Index length, Index threads) const {
        const Index heads = core.heads, inner = core.inner(), channels = core.channels(), keys = core.groups * core.size;
        const Index rows = batch * length;
        Reused projected(rows * channels), gates(rows * inner), beta(rows * heads), log_decay(rows * heads);
        Reused mixed(rows * channels), y(rows * inner);
        const auto tokens = [&](float* data, Index stride, Index head = 0) { return Tokens{data, length * stride, stride, head}; };
        if (!project(x, rows, {{qkv, projected}, {z, gates}, {b, beta}, {a, log_decay}}, threads)) return false;
        if (!core.convolve(mixed, tokens(projected, channels), batch, length, threads)) return false;

        float* unit = projected;  // [rows, 2 keys], over the convolution's inputs
        if (!Norm{tokens(mixed, channels), {}, unit_scales, unit, batch, length, 2 * keys, 2 * core.groups, threads, unit_eps}.run())
            return false;
        for (Index h = 0; h < heads; h++) {
            const float rate = std::exp(core.a_log[h]);
            for (Index i = h; i < rows * heads; i += heads) {
                beta[i] = 1 / (1 + std::exp(-beta[i]));
                log_decay[i] = -rate * core.step_size(log_decay[i], h);
            }
        }

        DeltaRule rule{};
        rule.q = tokens(unit, 2 * keys, core.size);
        rule.k = tokens(unit + keys, 2 * keys, core.size);
        rule.v = tokens(mixed + 2 * keys, channels, core.head_dim);
        rule.log_decay = tokens(log_decay, heads, 1);
        rule.beta = tokens(beta, heads, 1);
        rule.out = tokens(y, inner, core.head_dim);
        rule.state = core.state;
        rule.new_state = core.new_state;
        rule.sequences = batch;
        rule.length = length;
        rule.heads = heads;
        rule.groups = core.groups;
        rule.size = core.size;
        rule.width = core.head_dim;
        rule.threads = threads;

        // The heads share the norm's weight, so each is a row of its own.
        const Index width = core.head_dim;
        Norm gated_norm{{y, width, 0, 0}, {gates, width, 0, 0}, core.norm, y, rows * heads, 1, width, 1, threads, core.eps};
        gated_norm.norms_first = true;
        return rule.run() && gated_norm.run() && project(y, rows, {{core.out, to}}, threads);
    }
};

}  // namespace
