// Linear attention with Taylor features; prefix_attention/features.py defines the features and their order.
#pragma once

#include "common.h"

namespace {

struct PrefixAttention {
    Tokens q, k, v, out;  // q and out are null when only the state is wanted
    const float *sums, *norms;
    float *new_sums, *new_norms;
    const float* log_decay;
    const Span* spans;
    Index sequences, length, heads, dim, width, threads;

    Index features() const { return (dim + 1) * (dim + 2) / 2; }
    float query_scale() const { return 1 / std::sqrt(float(dim)); }

    bool run() const {
        return run_tasks(sequences * heads, threads, [&](Index task) {
            const Span span = span_of(spans, task / heads, length);
            std::memmove(new_norms + task * features(), norms + task * features(), features() * sizeof(float));
            if (span.length > 0 && span.length <= SHORT_SEQUENCE) steps(task, span);
            else chunks(task, span);
        });
    }

    void token_features(float* to, const float* x, float scale, float square_weight) const {
        *to++ = 1;
        for (Index i = 0; i < dim; i++) *to++ = x[i] * scale;
        for (Index i = 0; i < dim; i++) {
            const float left = x[i] * scale * scale;
            *to++ = left * x[i] * square_weight;
            for (Index j = i + 1; j < dim; j++) *to++ = left * x[j];
        }
    }

    void steps(Index task, Span span) const {
        const Index head = task % heads, count = features();
        const float decay = log_decay ? std::exp(log_decay[head]) : 1;
        Scratch key(count), query(count), result(width);
        const float* state = sums + task * count * width;
        float *next = new_sums + task * count * width, *norm = new_norms + task * count;
        for (Index t = span.start; t < span.start + span.length; t++, state = next) {
            token_features(key, k(span.row, t, head), 1, 1);
            if (q.data) token_features(query, q(span.row, t, head), query_scale(), 0.5f);
            step_state(next, state, decay, key, v(span.row, t, head), query, result, count, width);
            float denominator = 0;
            for (Index f = 0; f < count; f++) denominator += query[f] * (norm[f] += key[f]);
            if (!q.data) continue;
            float* to = out(span.row, t, head);
            for (Index j = 0; j < width; j++) to[j] = result[j] / denominator;
        }
    }

    // Fills [features, CHUNK], with zeros past `size`. Rows 1 to dim are then the scaled inputs, transposed.
    void chunk_features(float* to, const float* x, Index stride, Index size, float scale, float square_weight) const {
        if (size < CHUNK) std::fill_n(to, (dim + 1) * CHUNK, 0.0f);
        for (Index t = 0; t < size; t++) {
            to[t] = 1;
            for (Index i = 0; i < dim; i++) to[(i + 1) * CHUNK + t] = x[t * stride + i] * scale;
        }
        float* row = to + (dim + 1) * CHUNK;
        for (Index i = 1; i <= dim; i++)
            for (Index j = i; j <= dim; j++, row += CHUNK)
                for (Index t = 0; t < CHUNK; t += LANES) {
                    const Vec pair = at(to + i * CHUNK + t) * at(to + j * CHUNK + t);
                    at(row + t) = i == j ? pair * square_weight : pair;
                }
    }

    void chunks(Index task, Span span) const {
        const Index head = task % heads, count = features(), wide = round_up(width);
        Scratch state(count * wide), keys(count * CHUNK), queries(count * CHUNK), values(CHUNK * wide);
        Scratch result(CHUNK * wide), scores(CHUNK * CHUNK);
        float* norm = new_norms + task * count;
        copy_rows(state, wide, sums + task * count * width, width, count, width);

        // fade[CHUNK + d] is the decay over d tokens, and visible[CHUNK + d] is 1; both are 0 where d < 0.
        float fade[2 * CHUNK + 1] = {}, visible[2 * CHUNK + 1] = {};
        for (Index d = 0; d <= CHUNK; d++) {
            fade[CHUNK + d] = log_decay ? std::exp(log_decay[head] * d) : 1;
            visible[CHUNK + d] = 1;
        }

        for (Index done = 0; done < span.length; done += CHUNK) {
            const Index size = std::min(CHUNK, span.length - done), first = span.start + done;
            chunk_features(keys, k(span.row, first, head), k.token_stride, size, 1, 1);
            copy_rows(values, wide, v(span.row, first, head), v.token_stride, size, width);

            if (q.data) {
                chunk_features(queries, q(span.row, first, head), q.token_stride, size, query_scale(), 0.5f);
                product(scores, 0, {keys + CHUNK, 1, CHUNK}, queries + CHUNK, size, CHUNK, dim);  // [key, query]
                Vec lanes[CHUNK / LANES] = {};
                for (Index f = 0; f < count; f++)
                    for (Index t = 0; t < CHUNK; t += LANES) lanes[t / LANES] += at(queries + f * CHUNK + t) * norm[f];
                for (Index s = 0; s < size; s++)
                    for (Index t = 0; t < CHUNK; t += LANES) {
                        const Vec z = at(scores + s * CHUNK + t), kernel = (z * 0.5f + 1) * z + 1;
                        lanes[t / LANES] += kernel * at(visible + CHUNK + t - s);
                        at(scores + s * CHUNK + t) = kernel * at(fade + CHUNK + t - s);
                    }
                product(result, 0, {queries, 1, CHUNK}, state, size, wide, count);
                if (log_decay)
                    for (Index t = 0; t < size; t++)
                        for (Index j = 0; j < wide; j += LANES) at(result + t * wide + j) *= fade[CHUNK + t + 1];
                product(result, 1, {scores, 1, CHUNK}, values, size, wide, size, true);
                for (Index t = 0; t < size; t++) {
                    const float inverse = 1 / lanes[t / LANES][t % LANES];
                    float* to = out(span.row, first + t, head);
                    for (Index j = 0; j < width; j += LANES)
                        store(to + j, at(result + t * wide + j) * inverse, width - j);
                }
            }

            if (log_decay)
                for (Index s = 0; s < size; s++)
                    for (Index j = 0; j < wide; j += LANES) at(values + s * wide + j) *= fade[CHUNK + size - 1 - s];
            // The next chunk's tokens are fetched a few at a time, between bands of the update.
            const Index band = 2 * TILE_ROWS;
            for (Index f = 0, t = first + CHUNK; f < count; f += band) {
                for (Index stop = first + CHUNK + CHUNK * std::min(count, f + band) / count; t < stop; t++) {
                    for (const Tokens* tokens : {&q, &k}) prefetch(*tokens, span.row, t, head, dim);
                    for (const Tokens* tokens : {&v, &out}) prefetch(*tokens, span.row, t, head, width);
                }
                product(state + f * wide, fade[CHUNK + size], {keys + f * CHUNK, CHUNK, 1}, values,
                        std::min(band, count - f), wide, size);
            }
            for (Index f = 0; f < count; f++) {
                Vec sum{};
                for (Index t = 0; t < CHUNK; t += LANES) sum += at(keys + f * CHUNK + t);
                norm[f] += total(sum);
            }
        }
        copy_rows(new_sums + task * count * width, width, state, wide, count, width);
    }
};

}  // namespace
