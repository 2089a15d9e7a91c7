// down(silu(gate(x) gate_multiplier) up(x)) down_multiplier
#pragma once

#include "dense.h"
#include "elementwise.h"

namespace {

struct GatedMlp {
    Dense gate, up, down;
    double gate_multiplier, down_multiplier;
    float *x, *out;  // they may be the same
    Index rows, threads;

    bool run() const {
        const Index most = std::min(rows, gate.cached_rows() * threads);
        Reused gates(most * gate.outputs), values(most * gate.outputs);
        for (Index first = 0; first < rows; first += most) {
            const Index block = std::min(most, rows - first);
            float* to = out + first * down.outputs;
            if (!project(x + first * gate.inputs, block, {{gate, gates}, {up, values}}, threads)) return false;
            activate(gates, values, block * gate.outputs);
            if (!project(values, block, {{down, to}}, threads)) return false;
            if (down_multiplier == 1) continue;
            for (Index i = 0; i < block * down.outputs; i++) to[i] *= float(down_multiplier);
        }
        return true;
    }

    void activate(const float* gates, float* values, Index size) const {
        const float multiplier = gate_multiplier;
        in_shares(size, threads, [=](Index begin, Index end) {
            for (Index i = begin, left = end - i; i < end; i += LANES, left -= LANES)
                store(values + i, load(values + i, left) * silu(load(gates + i, left) * multiplier), left);
        });
    }
};

}  // namespace
