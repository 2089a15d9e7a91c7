// The Mamba-2 mixer, for rows without padding.
#pragma once
#include "dense.h"
#include "elementwise.h"
#include "ssd_scan.h"

namespace {

struct SsmMixer {
    Dense in, out;
    Weights conv_weight, conv_bias, a_log, dt_bias, skip, norm;
    Index heads, head_dim, groups, size, kernel;
    double eps, min_step, max_step;
    float *tail, *state, *new_tail, *new_state;

    // One long row goes through in pieces that stay in the processor's caches.
    bool run(float* to, const float* x, Index batch, Index length, Index threads) const {
        const Index most = in.cached_rows() * threads;
        if (batch > 1 || length <= most) return run_at_once(to, x, batch, length, threads);
        SsmMixer piece = *this;
        for (Index first = 0; first < length; first += most) {
            const Index offset = first * in.inputs;
            if (!piece.run_at_once(to + offset, x + offset, 1, std::min(most, length - first), threads)) return false;
            piece.tail = new_tail;
            piece.state = new_state;
        }
        return true;
    }

    bool run_at_once(float* to, const float* x, Index batch, Index length, Index threads) const {
        const Index inner = heads * head_dim, channels = inner + 2 * groups * size, all = inner + channels + heads;
        const Index rows = batch * length;
        Reused projected(rows * all), mixed(rows * channels), y(rows * inner), gated(rows * inner);
        Reused rates(heads), skips(heads);
        const auto tokens = [&](float* data, Index stride, Index head = 0) { return Tokens{data, length * stride, stride, head}; };
        if (!project(x, rows, {{in, projected}}, threads)) return false;

        const Tokens conv_inputs = tokens(projected + inner, all);
        const Tokens earlier{tail, (kernel - 1) * channels, channels, 0};
        const Conv conv{conv_inputs, earlier, conv_weight, conv_bias, nullptr, mixed, batch, length, channels, kernel, threads};
        if (!conv.run()) return false;
        conv.write_tail(new_tail);

        const Tokens dt = tokens(projected + inner + channels, all, 1);
        for (Index r = 0; r < rows; r++)
            for (Index h = 0; h < heads; h++) {
                const float raw = *dt(0, r, h) + dt_bias[h];
                const float step = raw > 20 ? raw : std::log1p(std::exp(raw));  // softplus
                *dt(0, r, h) = std::clamp(step, float(min_step), float(max_step));
            }
        for (Index h = 0; h < heads; h++) rates[h] = std::exp(a_log[h]);
        skip.read(skips, heads);

        SsdScan scan{};
        scan.x = tokens(mixed, channels, head_dim);
        scan.dt = dt;
        scan.b = tokens(mixed + inner, channels, size);
        scan.c = tokens(mixed + inner + groups * size, channels, size);
        scan.out = tokens(y, inner, head_dim);
        scan.rate = rates;
        scan.skip = skips;
        scan.state = state;
        scan.new_state = new_state;
        scan.sequences = batch;
        scan.length = length;
        scan.heads = heads;
        scan.groups = groups;
        scan.size = size;
        scan.width = head_dim;
        scan.threads = threads;

        const Norm gated_norm{tokens(y, inner), tokens(projected, all), norm, gated, batch, length, inner, groups, threads, eps};
        return scan.run() && gated_norm.run() && project(gated, rows, {{out, to}}, threads);
    }
};

}  // namespace
