// A whole block, with any mixer, so that it costs Python one call. The mixers' Python says what each computes.
#pragma once

#include "branch_step.h"
#include "gated_mixers.h"
#include "mlp.h"
#include "window_attention.h"

namespace {

// What surrounds the mixer: a norm before it, then the residual, and an MLP if there is one.
struct Block {
    Weights norm, mlp_norm;
    Mlp mlp;
    Index width;
    double eps, mixer_multiplier;  // the second is of the mixer's output
};

// Stands in for the mixer of a block that is only an MLP.
struct NoMixer {};

// One call's rows, and the mixer that maps its normed input to `out`.
template <typename Mixer>
struct Layer {
    Block block;
    Mixer mixer;
    float *hidden, *out;
    Index batch, length, threads;

    bool normalise(float* to, float* from, Weights weight) const {
        const Tokens rows{from, block.width, 0, 0};
        return Norm{rows, {}, weight, to, batch * length, 1, block.width, 1, threads, block.eps}.run();
    }

    bool run() const {
        const Index rows = batch * length, size = rows * block.width;
        Reused normed(size);
        float* residual = hidden;
        if constexpr (!std::is_same_v<Mixer, NoMixer>) {
            if (!normalise(normed, hidden, block.norm) || !mixer.run(out, normed, batch, length, threads)) return false;
            mix(out, hidden, 1, out, block.mixer_multiplier, size, threads);
            residual = out;
        }
        if (!block.mlp.exists()) return true;

        if (!normalise(normed, residual, block.mlp_norm) || !block.mlp.run(normed, normed, rows, threads)) return false;
        mix(out, residual, 1, normed, block.mlp.output_multiplier, size, threads);
        return true;
    }
};

// One token a row.
struct ConvMixer {
    Dense in, out;
    Weights taps;
    Index kernel;
    float *tail, *new_tail;

    bool run(float* to, const float* x, Index batch, Index, Index threads) const {
        const Index channels = out.inputs;
        Reused projected(batch * 2 * channels), mixed(batch * channels);
        const Tokens u{projected, 2 * channels, 0, 0}, earlier{tail, (kernel - 1) * channels, channels, 0};
        const Conv conv{u, earlier, taps, {}, nullptr, mixed, batch, 1, channels, kernel, threads};
        if (!project(x, batch, {{in, projected}}, threads) || !conv.run()) return false;
        conv.write_tail(new_tail);
        for (Index r = 0; r < batch; r++)
            for (Index j = 0; j < channels; j++) mixed[r * channels + j] *= u(r, 0, 0)[channels + j];
        return project(mixed, batch, {{out, to}}, threads);
    }
};

// One token a row.
struct LinearMixer {
    Dense q, k, v, decay, out;
    const float* log_decay;
    Index heads;
    LinearStates state;

    bool run(float* to, const float* x, Index batch, Index, Index threads) const {
        const Index dim = k.outputs / heads, width = v.outputs / heads;
        Reused queries(batch * q.outputs), keys(batch * k.outputs), values(batch * v.outputs), gains(batch * heads);
        Reused mixed(batch * v.outputs);
        const auto tokens = [&](float* data, Index size) { return Tokens{data, heads * size, 0, size}; };
        const PrefixAttention attention{tokens(queries, dim), tokens(keys, dim), tokens(values, width),
                                        tokens(mixed, width), state.sums, state.norms, state.new_sums, state.new_norms,
                                        log_decay, nullptr, batch, 1, heads, dim, width, threads};
        if (!project(x, batch, {{q, queries}, {k, keys}, {v, values}, {decay, gains}}, threads) || !attention.run())
            return false;
        for (Index i = 0; log_decay && i < batch * v.outputs; i++) mixed[i] *= gains[i / width];
        return project(mixed, batch, {{out, to}}, threads);
    }
};

// Cosines and signed sines, each [batch, length, turned].
struct Rotation {
    const float *cos, *sin;
};

// Softmax attention for any number of tokens, or with a branch for one a row.
struct AttentionMixer {
    Dense q, k, v, out;
    Weights q_norm, k_norm;
    Branch branch;
    Index width, turned, memory, sinks;
    double eps;
    Tokens keys, values;  // the window, with room after it for this call's tokens
    Tokens sink_keys, sink_values;  // written to only where a token is a sink
    Rotation rotation, sink_rotation;
    const Index *positions, *lengths;  // `lengths` is null without padding
    LinearStates keyed, plain;
    bool is_bf16;  // of the window
    bool is_full;  // whether the window keeps every token, so that `memory` grows
    double query_multiplier;  // what the scores have beyond 1 / sqrt(width)

    // In a gated layer, `q` gives each head's query and then the gate of its output.
    bool is_gated() const { return q.outputs > out.inputs; }

    void rotate(float* __restrict to, const float* __restrict from, Rotation table, Index token) const {
        const float *cos = table.cos + token * turned, *sin = table.sin + token * turned;
        const Index half = turned / 2;
        for (Index j = 0; j < half; j++) to[j] = from[j] * cos[j] + from[half + j] * sin[j];
        for (Index j = half; j < turned; j++) to[j] = from[j] * cos[j] + from[j - half] * sin[j];
        for (Index j = turned; j < width; j++) to[j] = from[j];
    }

    void append(const float* new_keys, const float* new_values, Index row, Index t, Index length) const {
        const Index token = row * length + t, size = k.outputs, position = positions[token];
        const bool is_sink = position >= 0 && position < sinks && (!lengths || t < lengths[row]);
        const auto keep = [&](const float* from, const Tokens& window, const Tokens& first) {
            if (is_bf16) std::transform(from, from + size, bfloats_at(window, row, memory + t, 0), to_bfloat);
            else std::copy_n(from, size, window(row, memory + t, 0));
            if (is_sink) std::copy_n(from, size, first(row, position, 0));
            if (is_sink && is_bf16) round_to_bfloats(first(row, position, 0), size);
        };
        Reused rotated(size);
        for (Index i = 0; i < size; i += width) rotate(rotated + i, new_keys + token * size + i, rotation, token);
        keep(rotated, keys, sink_keys);
        keep(new_values + token * size, values, sink_values);
    }

    // The window then ends with the tokens that were appended.
    void advance(Index length) {
        if (is_full) {
            memory += length;
            return;
        }
        for (Tokens* window : {&keys, &values})
            window->data = is_bf16 ? reinterpret_cast<float*>(bfloats_at(*window, 0, length, 0)) : (*window)(0, length, 0);
    }

    bool normalise_heads(float* x, Weights weight, Index count, Index threads) const {
        return !weight.data || Norm{{x, width, 0, 0}, {}, weight, x, count, 1, width, 1, threads, eps}.run();
    }

    bool run(float* to, const float* x, Index batch, Index length, Index threads) const {
        const Index rows = batch * length, inner = out.inputs, heads = inner / width, groups = k.outputs / width;
        const Index size = rows * inner;
        Reused raw_q(size), raw_k(rows * k.outputs), new_values(rows * v.outputs), shares(rows * heads);
        Reused queries(size), sink_queries(sinks ? size : 0), mixed(size), with_gates(is_gated() ? 2 * size : 0);
        bool ok = project(x, rows, {{q, is_gated() ? with_gates : raw_q}, {k, raw_k}, {v, new_values}}, threads);
        if (is_gated()) copy_rows(raw_q, width, with_gates, 2 * width, rows * heads, width);
        ok = ok && normalise_heads(raw_q, q_norm, rows * heads, threads);
        ok = ok && normalise_heads(raw_k, k_norm, rows * groups, threads);
        ok = ok && run_tasks((rows + ROWS_PER_TASK - 1) / ROWS_PER_TASK, threads, [&](Index task) {
            for (Index token = task * ROWS_PER_TASK; token < std::min(rows, (task + 1) * ROWS_PER_TASK); token++) {
                append(raw_k, new_values, token / length, token % length, length);
                const bool sees_sinks = sinks && positions[token] > memory;
                for (Index i = token * inner; i < (token + 1) * inner; i += width) {
                    for (Index j = i; query_multiplier != 1 && j < i + width; j++) raw_q[j] *= float(query_multiplier);
                    rotate(queries + i, raw_q + i, rotation, token);
                    if (sees_sinks) rotate(sink_queries + i, raw_q + i, sink_rotation, token);
                }
            }
        });

        const auto tokens = [&](float* data) { return Tokens{data, length * inner, inner, width}; };
        ok = ok && WindowAttention{tokens(queries), keys, values, tokens(sink_queries), sink_keys, sink_values,
                                   tokens(mixed), shares, positions, nullptr,
                                   batch, length, heads, groups, width, memory, sinks, threads, is_bf16, is_full}.run();
        if (branch.gates.weight.data)
            ok = ok && BranchStep{branch, keyed, plain, x, raw_q, raw_k, new_values, shares, positions, mixed,
                                  batch, heads, groups, width, threads}.run();
        for (Index head = 0; is_gated() && head < rows * heads; head++) {
            float* own = mixed + head * width;
            const float* gates = with_gates + (2 * head + 1) * width;
            for (Index j = 0, left = width; j < width; j += LANES, left -= LANES)
                store(own + j, load(own + j, left) * sigmoid(load(gates + j, left)), left);
        }
        return ok && project(mixed, rows, {{out, to}}, threads);
    }
};

struct Multipliers {
    double input, output;
};

// Mamba-2 and attention read the same input, and their outputs are added.
struct ParallelMixer {
    SsmMixer recurrent;
    AttentionMixer attention;
    Multipliers of_recurrent, of_attention;

    bool run(float* to, const float* x, Index batch, Index length, Index threads) const {
        const Index size = batch * length * attention.out.outputs;
        Reused input(size), attended(size);
        mix(input, x, of_recurrent.input, x, 0, size, threads);
        if (!recurrent.run(to, input, batch, length, threads)) return false;
        mix(input, x, of_attention.input, x, 0, size, threads);
        if (!attention.run(attended, input, batch, length, threads)) return false;
        mix(to, to, of_recurrent.output, attended, of_attention.output, size, threads);
        return true;
    }
};

}  // namespace
