// Projections with weights of any kind.
#pragma once

#include "matmul.h"
#include "quantized.h"

namespace {

struct Dense {
    Weights weight, bias;  // the weight is null in a projection that a layer lacks
    Index inputs, outputs;

    bool is_quantized() const { return weight.kind == INT8 || weight.kind == INT4; }

    // Rows that a thread takes through a layer at a time, so that the values between its projections stay in the caches.
    // The weights are read again for each such block, which costs floats more.
    Index cached_rows() const { return is_quantized() ? 48 : 192; }
};

struct Output {
    const Dense& dense;
    float* data;  // [rows, dense.outputs]
};

constexpr Index QUANTIZED_INPUTS = 80000;   // of all rows at a time, so that they stay in a level-2 cache
constexpr Index ROWS_ROUNDED = 24;          // by one task; a multiple of every product's height
constexpr Index TASKS_A_THREAD = 4;
constexpr Index LEAST_SHARED = 1 << 16;     // products that are worth a second thread

// The quantised projections of `rows` rows, which start at `first`, as one set of tasks.
inline bool project_rounded(const float* x, Index first, Index rows, Index inputs, std::initializer_list<Output> outputs,
                            Index threads) {
    const RoundedRows rounded(rows, inputs);
    const auto has_nibbles = [](const Output& output) { return output.dense.weight.kind == INT4; };
    const bool for_nibbles = std::any_of(outputs.begin(), outputs.end(), has_nibbles);
    run_tasks((rows + ROWS_ROUNDED - 1) / ROWS_ROUNDED, threads, [&](Index task) {
        for (Index r = task * ROWS_ROUNDED; r < std::min(rows, (task + 1) * ROWS_ROUNDED); r++)
            rounded.round(x + (first + r) * inputs, r, for_nibbles);
    });
    const auto product_of = [&](const Output& output) {
        const Dense& dense = output.dense;
        const Index count = dense.is_quantized() ? dense.outputs : 0;
        return QuantizedProduct{rounded, dense.weight, dense.bias, output.data + first * count, count};
    };
    Index bands = 0;
    for (const Output& output : outputs) bands += product_of(output).bands();
    const bool is_small = bands * QuantizedProduct::BAND * TILE * inputs * rows < LEAST_SHARED;
    const bool needs_long_streams = rows == 1 && QuantizedProduct::STREAMS > 1;
    const Index tasks = threads == 1 || is_small ? 1 : std::min(bands, threads * (needs_long_streams ? 1 : TASKS_A_THREAD));
    return run_tasks(tasks, threads, [&](Index task) {
        Index begin = bands * task / tasks, end = bands * (task + 1) / tasks;
        for (const Output& output : outputs) {
            const QuantizedProduct product = product_of(output);
            if (end > 0 && begin < product.bands()) product.run_bands(std::max(begin, Index(0)), end);
            begin -= product.bands(), end -= product.bands();
        }
    });
}

// Several projections of the same x, which is [rows, inputs].
inline bool project(const float* x, Index rows, std::initializer_list<Output> outputs, Index threads) {
    bool ok = true;
    Index quantized_inputs = 0;
    for (const auto& [dense, data] : outputs) {
        if (dense.is_quantized()) quantized_inputs = dense.inputs;
        if (dense.weight.data && !dense.is_quantized())
            ok = ok && Projection{{x, dense.weight, dense.bias, data, rows, dense.inputs, dense.outputs, threads}}.run();
    }
    if (!quantized_inputs || !rows) return ok;
    const Index most = std::max(QUANTIZED_INPUTS / quantized_inputs, 2 * ROWS_ROUNDED);
    const Index blocks = (rows + most - 1) / most, each = ((rows - 1) / blocks / ROWS_ROUNDED + 1) * ROWS_ROUNDED;
    for (Index first = 0; first < rows; first += each)
        ok = ok && project_rounded(x, first, std::min(each, rows - first), quantized_inputs, outputs, threads);
    return ok;
}

struct OneProjection {
    const float* x;
    Dense dense;
    float* out;
    Index rows, threads;

    bool run() const { return project(x, rows, {{dense, out}}, threads); }
};

}  // namespace
