// The gradients of the Mamba-2 scan; ssd_scan/gradients.py gives the equations and finishes the sums.
#pragma once

#include "common.h"

namespace {

struct SsdBackward {
    Tokens x, dt, b, c, d_out;
    Tokens d_x, d_scalars;  // d_scalars holds three numbers for each token and head
    Tokens d_b, d_c;        // with one "head" for each group and block of heads, zeroed
    const float *rate, *skip, *state, *d_final;
    float* d_state;
    const Span* spans;
    Index sequences, length, heads, groups, size, width, blocks, threads;

    bool run() const {
        return run_tasks(sequences * groups * blocks, threads, [&](Index task) {
            const Index sequence = task / (groups * blocks), group = task / blocks % groups, block = task % blocks;
            const Index per_group = heads / groups;
            const Span span = span_of(spans, sequence, length);
            const Index chunks = (span.length + CHUNK - 1) / CHUNK;
            Scratch states(std::max(chunks, Index(1)) * size * round_up(width));
            Scratch sums(2 * chunks * size * CHUNK);  // for each chunk, d_b and d_c as [size, CHUNK], over the heads
            for (Index h = per_group * block / blocks; h < per_group * (block + 1) / blocks; h++) {
                record_states(states, sequence, span, group, group * per_group + h);
                walk_back(states, sums, sequence, span, group, group * per_group + h);
            }
            for (Index t = 0; t < span.length; t++) {
                const float* from = sums + t / CHUNK * 2 * size * CHUNK + t % CHUNK;
                for (Index n = 0; n < size; n++) {
                    d_b(span.row, span.start + t, group * blocks + block)[n] = from[n * CHUNK];
                    d_c(span.row, span.start + t, group * blocks + block)[n] = from[(size + n) * CHUNK];
                }
            }
        });
    }

    // The state at the start of every chunk.
    void record_states(float* states, Index sequence, Span span, Index group, Index head) const {
        const Index wide = round_up(width);
        Scratch values(CHUNK * wide);
        copy_rows(states, wide, state + (sequence * heads + head) * size * width, width, size, width);
        for (Index done = 0; done + CHUNK < span.length; done += CHUNK, states += size * wide) {
            const Index first = span.start + done;
            float kept = 1;
            for (Index s = CHUNK - 1; s >= 0; s--) {
                const float step = *dt(span.row, first + s, head), *value = x(span.row, first + s, head);
                for (Index j = 0; j < width; j++) values[s * wide + j] = value[j] * step * kept;
                kept *= std::exp(-step * rate[head]);
            }
            std::copy_n(states, size * wide, states + size * wide);
            const Matrix keys{b(span.row, first, group), 1, b.token_stride};
            product(states + size * wide, kept, keys, values, size, wide, CHUNK);
        }
    }

    // Fills [columns, CHUNK] from `tokens` rows, with zeros after them.
    static void transpose(float* to, const float* from, Index stride, Index tokens, Index columns) {
        if (tokens < CHUNK) std::fill_n(to, columns * CHUNK, 0.0f);
        for (Index t = 0; t < tokens; t++)
            for (Index j = 0; j < columns; j++) to[j * CHUNK + t] = from[t * stride + j];
    }

    void walk_back(const float* states, float* sums, Index sequence, Span span, Index group, Index head) const {
        const Index wide = round_up(width), offset = (sequence * heads + head) * size * width;
        Scratch d_end(size * wide), grads(CHUNK * wide), result(CHUNK * wide);
        Scratch x_t(width * CHUNK), grads_t(width * CHUNK);
        Scratch b_t(size * CHUNK), c_t(size * CHUNK), part(size * CHUNK);
        Scratch scores(CHUNK * CHUNK), pairs(CHUNK * CHUNK), pairs_t(CHUNK * CHUNK), through(CHUNK * CHUNK);
        copy_rows(d_end, wide, d_final + offset, width, size, width);

        for (Index chunk = (span.length + CHUNK - 1) / CHUNK - 1; chunk >= 0; chunk--) {
            const Index row = span.row, first = span.start + chunk * CHUNK;
            const Index tokens = std::min(CHUNK, span.length - chunk * CHUNK);
            const float* start = states + chunk * size * wide;
            float *sum_b = sums + chunk * 2 * size * CHUNK, *sum_c = sum_b + size * CHUNK;
            copy_rows(grads, wide, d_out(row, first, head), d_out.token_stride, tokens, width);
            transpose(grads_t, grads, wide, tokens, width);
            transpose(x_t, x(row, first, head), x.token_stride, tokens, width);
            transpose(b_t, b(row, first, group), b.token_stride, tokens, size);
            transpose(c_t, c(row, first, group), c.token_stride, tokens, size);
            product(scores, 0, {c_t, 1, CHUNK}, b_t, tokens, CHUNK, size);
            product(pairs, 0, {grads, wide, 1}, x_t, tokens, CHUNK, width);

            // fade[s] ends as the decay from token s to the chunk's end; entered[t] is that from its start to t.
            float steps[CHUNK] = {}, fade[CHUNK] = {}, entered[CHUNK] = {}, kept = 1;
            for (Index t = 0; t < tokens; t++) {
                steps[t] = *dt(row, first + t, head);
                const float decay = std::exp(-steps[t] * rate[head]);
                entered[t] = kept *= decay;
                for (Index s = 0; s < CHUNK; s += LANES) at(fade + s) *= decay;
                fade[t] = 1;
                for (Index s = 0, i = t * CHUNK; s < CHUNK; s += LANES, i += LANES) {
                    at(pairs + i) *= at(fade + s) * at(steps + s);
                    at(through + i) = at(pairs + i) * at(scores + i);
                    at(scores + i) *= at(fade + s);
                }
            }
            transpose(pairs_t, pairs, CHUNK, tokens, CHUNK);

            // The parts of d_c and d_b that pass through a state, and what each adds to the decay's gradient.
            float read[CHUNK] = {}, written[CHUNK] = {};
            product(part, 0, {start, wide, 1}, grads_t, size, CHUNK, width);
            for (Index i = 0; i < size * CHUNK; i += CHUNK)
                for (Index t = 0; t < CHUNK; t += LANES) {
                    const Vec value = at(part + i + t) * at(entered + t);
                    at(sum_c + i + t) += value;
                    at(read + t) += value * at(c_t + i + t);
                }
            product(part, 0, {d_end, wide, 1}, x_t, size, CHUNK, width);
            for (Index i = 0; i < size * CHUNK; i += CHUNK)
                for (Index s = 0; s < CHUNK; s += LANES) {
                    const Vec value = at(part + i + s) * at(fade + s) * at(steps + s);
                    at(sum_b + i + s) += value;
                    at(written + s) += value * at(b_t + i + s);
                }
            product(sum_c, 1, {b_t, CHUNK, 1}, pairs_t, size, CHUNK, tokens);
            product(sum_b, 1, {c_t, CHUNK, 1}, pairs, size, CHUNK, tokens);

            product(result, 0, {b_t, 1, CHUNK}, d_end, tokens, wide, size);
            for (Index s = 0; s < tokens; s++)
                for (Index j = 0; j < wide; j += LANES) at(result + s * wide + j) *= fade[s];
            product(result, 1, {scores, 1, CHUNK}, grads, tokens, wide, tokens);

            Vec overlap{};
            for (Index i = 0; i < size * wide; i += LANES) overlap += at(start + i) * at(d_end + i);
            float crossing = kept * total(overlap);
            for (Index t = tokens - 1; t >= 0; t--) {
                const float* value = x(row, first + t, head);
                float *to = d_x(row, first + t, head), *scalars = d_scalars(row, first + t, head);
                Vec by_step{}, by_skip{};
                for (Index j = 0; j < width; j += LANES) {
                    const Vec v = load(value + j, width - j), inner = at(result + t * wide + j);
                    by_step += v * inner;
                    by_skip += v * at(grads + t * wide + j);
                    store(to + j, inner * steps[t] + at(grads + t * wide + j) * skip[head], width - j);
                    at(grads + t * wide + j) *= entered[t];
                }
                crossing += read[t];
                float from_earlier = 0;
                for (Index s = 0; s < t; s++) from_earlier += written[s] += through[t * CHUNK + s];
                scalars[0] = total(by_step);
                scalars[1] = crossing + from_earlier;
                scalars[2] = total(by_skip);
            }
            product(d_end, kept, {c_t, CHUNK, 1}, grads, size, wide, tokens);
        }
        copy_rows(d_state + offset, width, d_end, wide, size, width);
    }
};

}  // namespace
