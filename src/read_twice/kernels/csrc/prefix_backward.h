// The gradients of linear attention without decay. No states are stored: a forward sweep rebuilds them for the queries'
// gradients, and a backward sweep carries the state's gradient to the keys and values.
// The norms are treated as one more column of the sums, whose value is 1 for every token.
#pragma once

#include "prefix_attention.h"

namespace {

// `out` holds the output's gradient, `new_sums` and `new_norms` the final state's.
struct PrefixBackward : PrefixAttention {
    Tokens d_q, d_k, d_v;  // zeroed
    float *d_sums, *d_norms;

    bool run() const {
        return run_tasks(sequences * heads, threads, [&](Index task) {
            const Span span = span_of(spans, task / heads, length);
            Scratch seeds(q.data ? span.length * wide() : 0);  // the gradients of each token's numerator and denominator
            if (q.data) forward_sweep(task, span, seeds);
            backward_sweep(task, span, seeds);
        });
    }

    Index wide() const { return round_up(width + 1); }

    void join_state(float* to, const float* state, const float* norm, Index task) const {
        copy_rows(to, wide(), state + task * features() * width, width, features(), width);
        for (Index f = 0; f < features(); f++) to[f * wide() + width] = norm[task * features() + f];
    }

    void join_values(float* to, Index row, Index first, Index head, Index size) const {
        copy_rows(to, wide(), v(row, first, head), v.token_stride, size, width);
        for (Index t = 0; t < size; t++) to[t * wide() + width] = 1;
    }

    // [size, columns] to [columns, CHUNK], with zeros past `size`.
    static void transpose(float* to, const float* from, Index size, Index columns) {
        for (Index j = 0; j < columns; j++)
            for (Index t = 0; t < CHUNK; t++) to[j * CHUNK + t] = t < size ? from[t * columns + j] : 0;
    }

    // Folds the gradients of the pair features into those of the inputs, rows 1 to dim.
    void fold_pairs(float* gradient, const float* chunk, float square_weight) const {
        const float* row = gradient + (dim + 1) * CHUNK;
        for (Index i = 1; i <= dim; i++)
            for (Index j = i; j <= dim; j++, row += CHUNK)
                for (Index t = 0; t < CHUNK; t += LANES) {
                    const Vec pair = i == j ? at(row + t) * square_weight : at(row + t);
                    at(gradient + i * CHUNK + t) += pair * at(chunk + j * CHUNK + t);
                    at(gradient + j * CHUNK + t) += pair * at(chunk + i * CHUNK + t);
                }
    }

    void add_inputs(float* to, Index stride, const float* rows, Index size, float scale) const {
        for (Index t = 0; t < size; t++)
            for (Index i = 0; i < dim; i++) to[t * stride + i] += rows[i * CHUNK + t] * scale;
    }

    void add_values(Index row, Index first, Index head, const float* rows, Index size) const {
        for (Index t = 0; t < size; t++)
            for (Index j = 0; j < width; j++) d_v(row, first + t, head)[j] += rows[t * wide() + j];
    }

    // Also handles all pairs of tokens that share a chunk.
    void forward_sweep(Index task, Span span, float* seeds) const {
        const Index head = task % heads, count = features(), all = wide(), row = span.row;
        Scratch state(count * all), keys(count * CHUNK), queries(count * CHUNK), gradient(count * CHUNK);
        Scratch values(CHUNK * all), result(CHUNK * all), columns(all * CHUNK);
        Scratch z(CHUNK * CHUNK), kernel(CHUNK * CHUNK), d_z(CHUNK * CHUNK);  // [key, query]
        join_state(state, sums, norms, task);
        for (Index done = 0; done < span.length; done += CHUNK) {
            const Index size = std::min(CHUNK, span.length - done), first = span.start + done;
            chunk_features(keys, k(row, first, head), k.token_stride, size, 1, 1);
            chunk_features(queries, q(row, first, head), q.token_stride, size, query_scale(), 0.5f);
            join_values(values, row, first, head, size);
            product(z, 0, {keys + CHUNK, 1, CHUNK}, queries + CHUNK, size, CHUNK, dim);
            for (Index s = 0; s < size; s++)
                for (Index t = 0, i = s * CHUNK; t < CHUNK; t++, i++) kernel[i] = t < s ? 0 : (z[i] * 0.5f + 1) * z[i] + 1;
            product(result, 0, {queries, 1, CHUNK}, state, size, all, count);
            product(result, 1, {kernel, 1, CHUNK}, values, size, all, size, true);

            float* seed = seeds + done * all;
            for (Index t = 0; t < size; t++) {
                const float *given = out(row, first + t, head), inverse = 1 / result[t * all + width];
                float along = 0;
                for (Index j = 0; j < width; j++) along += (seed[t * all + j] = given[j] * inverse) * result[t * all + j];
                seed[t * all + width] = -along * inverse;
            }
            transpose(columns, seed, size, all);
            product(d_z, 0, {values, all, 1}, columns, size, CHUNK, width + 1);
            for (Index s = 0; s < size; s++)
                for (Index t = 0, i = s * CHUNK; t < CHUNK; t++, i++) d_z[i] = t < s ? 0 : d_z[i] * (1 + z[i]);

            product(gradient, 0, {state, all, 1}, columns, count, CHUNK, width + 1);
            product(gradient + CHUNK, 1, {keys + CHUNK, CHUNK, 1}, d_z, dim, CHUNK, size);
            fold_pairs(gradient, queries, 0.5f);
            add_inputs(d_q(row, first, head), d_q.token_stride, gradient + CHUNK, size, query_scale());

            transpose(z, d_z, size, CHUNK);
            product(gradient, 0, {queries + CHUNK, CHUNK, 1}, z, dim, CHUNK, size);
            add_inputs(d_k(row, first, head), d_k.token_stride, gradient, size, 1);
            product(result, 0, {kernel, CHUNK, 1}, seed, size, all, size);
            add_values(row, first, head, result, size);
            product(state, 1, {keys, CHUNK, 1}, values, count, all, size);
        }
    }

    void backward_sweep(Index task, Span span, const float* seeds) const {
        const Index head = task % heads, count = features(), all = wide(), row = span.row;
        Scratch d_state(count * all), chunk(count * CHUNK), gradient(count * CHUNK);
        Scratch values(CHUNK * all), result(CHUNK * all), columns(all * CHUNK);
        join_state(d_state, new_sums, new_norms, task);
        for (Index done = (span.length + CHUNK - 1) / CHUNK * CHUNK - CHUNK; done >= 0; done -= CHUNK) {
            const Index size = std::min(CHUNK, span.length - done), first = span.start + done;
            chunk_features(chunk, k(row, first, head), k.token_stride, size, 1, 1);
            join_values(values, row, first, head, size);
            transpose(columns, values, size, all);
            product(gradient, 0, {d_state, all, 1}, columns, count, CHUNK, width + 1);
            fold_pairs(gradient, chunk, 1);
            add_inputs(d_k(row, first, head), d_k.token_stride, gradient + CHUNK, size, 1);
            product(result, 0, {chunk, 1, CHUNK}, d_state, size, all, count);
            add_values(row, first, head, result, size);
            if (!q.data) continue;
            chunk_features(chunk, q(row, first, head), q.token_stride, size, query_scale(), 0.5f);
            product(d_state, 1, {chunk, CHUNK, 1}, seeds + done * all, count, all, size);
        }
        copy_rows(d_sums + task * count * width, width, d_state, all, count, width);
        for (Index f = 0; f < count; f++) d_norms[task * count + f] = d_state[f * all + width];
    }
};

}  // namespace
