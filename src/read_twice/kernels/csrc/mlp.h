// The MLPs of runtime/layers.py.
#pragma once

#include "dense.h"
#include "elementwise.h"

namespace {

// With both `gate` and `up`: down(silu(gate(x) gate_multiplier) up(x)).
// With `gate` alone, its outputs are the gates and then the values. With `up` alone: down(relu(up(x))^2).
struct Mlp {
    Dense gate, up, down;
    double gate_multiplier, output_multiplier;  // the caller applies the second

    bool exists() const { return down.weight.data; }

    // `to` may be `x`.
    bool run(float* to, const float* x, Index rows, Index threads) const {
        const Index width = down.outputs, inner = down.inputs, most = std::min(rows, down.cached_rows() * threads);
        Reused gates(most * gate.outputs), values(most * inner);
        for (Index first = 0; first < rows; first += most) {
            const Index block = std::min(most, rows - first);
            if (!project(x + first * width, block, {{gate, gates}, {up, values}}, threads)) return false;
            activate(values, gates, block, threads);
            if (!project(values, block, {{down, to + first * width}}, threads)) return false;
        }
        return true;
    }

    void activate(float* values, const float* gates, Index rows, Index threads) const {
        constexpr Index ROWS_A_TASK = 16;
        const Index inner = down.inputs;
        const float multiplier = gate_multiplier;
        run_tasks((rows + ROWS_A_TASK - 1) / ROWS_A_TASK, threads, [&](Index task) {
            for (Index r = task * ROWS_A_TASK; r < std::min(rows, (task + 1) * ROWS_A_TASK); r++) {
                float* to = values + r * inner;
                if (!gate.weight.data) {
                    for (Index j = 0; j < inner; j++) to[j] *= std::max(to[j], 0.0f);
                    continue;
                }
                const float* own_gates = gates + r * gate.outputs;
                const float* from = up.weight.data ? to : own_gates + inner;
                for (Index j = 0, left = inner; j < inner; j += LANES, left -= LANES)
                    store(to + j, load(from + j, left) * silu(load(own_gates + j, left) * multiplier), left);
            }
        });
    }
};

}  // namespace
