// A whole Mamba-2 block for rows without padding, so that it costs Python one call.
#pragma once

#include "dense.h"
#include "elementwise.h"
#include "ssd_scan.h"

namespace {

struct SsmStep {
    Dense in, out_projection;
    Weights norm, conv_weight, conv_bias, a_log, dt_bias, skip, gated_norm;
    Index heads, head_dim, groups, size, kernel;
    double eps, gated_eps, min_step, max_step;
    float *hidden, *tail, *state, *out, *new_tail, *new_state;
    Index batch, length, threads;

    bool run() const {
        const Index most = in.cached_rows() * threads;
        if (batch > 1 || length <= most) return run_at_once();
        SsmStep block = *this;
        for (Index first = 0; first < length; first += most) {
            block.length = std::min(most, length - first);
            block.hidden = hidden + first * in.inputs, block.out = out + first * in.inputs;
            if (!block.run_at_once()) return false;
            block.tail = new_tail, block.state = new_state;
        }
        return true;
    }

    bool run_at_once() const {
        const Index inner = heads * head_dim, channels = inner + 2 * groups * size, all = inner + channels + heads;
        const Index memory = kernel - 1, width = in.inputs, rows = batch * length;
        Reused normed(rows * width), projected(rows * all), mixed(rows * channels), y(rows * inner);
        Reused gated(rows * inner), rates(heads), skips(heads);
        const auto tokens = [&](float* data, Index stride, Index head = 0) { return Tokens{data, length * stride, stride, head}; };

        bool ok = Norm{tokens(hidden, width), {}, norm, normed, batch, length, width, 1, threads, eps}.run();
        ok = ok && project(normed, rows, {{in, projected}}, threads);
        const Tokens u = tokens(projected + inner, all), dt = tokens(projected + inner + channels, all, 1);
        const Tokens earlier{tail, memory * channels, channels, 0};
        const Conv conv{u, earlier, conv_weight, conv_bias, nullptr, mixed, batch, length, channels, kernel, threads};
        ok = ok && conv.run();
        conv.write_tail(new_tail);

        for (Index r = 0; r < rows; r++)
            for (Index h = 0; h < heads; h++) {
                const float raw = *dt(0, r, h) + dt_bias[h], step = raw > 20 ? raw : std::log1p(std::exp(raw));
                *dt(0, r, h) = std::clamp(step, float(min_step), float(max_step));
            }
        for (Index h = 0; h < heads; h++) rates[h] = std::exp(a_log[h]);
        skip.read(skips, heads);

        const Tokens x = tokens(mixed, channels, head_dim), b = tokens(mixed + inner, channels, size);
        const Tokens c = tokens(mixed + inner + groups * size, channels, size);
        ok = ok && SsdScan{x, dt, b, c, tokens(y, inner, head_dim), rates, skips, state, new_state, nullptr,
                           batch, length, heads, groups, size, head_dim, threads}.run();
        ok = ok && Norm{tokens(y, inner), tokens(projected, all), gated_norm, gated, batch, length, inner, groups, threads,
                        gated_eps}.run();
        ok = ok && project(gated, rows, {{out_projection, out}}, threads);
        add_to(out, hidden, rows * width, threads);
        return ok;
    }
};

}  // namespace
