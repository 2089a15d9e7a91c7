// The gated delta rule; delta_rule/op.py gives the recurrence and the shapes.
#pragma once

#include "common.h"

namespace {

struct DeltaRule {
    Tokens q, k, v, log_decay, beta, out;
    const float* state;
    float* new_state;  // it may be `state`
    const Span* spans;
    Index sequences, length, heads, groups, size, width, threads;

    // A task takes the heads of one group, which share their queries and keys.
    bool run() const {
        return run_tasks(sequences * groups, threads, [&](Index task) {
            const Index sequence = task / groups, group = task % groups;
            const Span span = span_of(spans, sequence, length);
            if (span.length > 0 && span.length <= SHORT_SEQUENCE) steps(sequence, span, group);
            else chunks(sequence, span, group);
        });
    }

    Index per_group() const { return heads / groups; }

    // recalled = key^T matrix. A state comes from memory, so this walks it in the order of its addresses.
    void recall(float* __restrict recalled, const float* key, const float* __restrict matrix) const {
        constexpr Index ROWS = 4, AHEAD = 1024;  // the second in floats
        std::fill_n(recalled, width, 0.0f);
        Index r = 0;
        for (; width % LANES == 0 && r + ROWS <= size; r += ROWS, matrix += ROWS * width)
            for (Index j = 0; j < width; j += LANES) {
                UNROLLED for (Index i = 0; i < ROWS * LANES; i += 16) __builtin_prefetch(matrix + AHEAD + ROWS * j + i);
                Vec sum = at(recalled + j);
                UNROLLED for (Index i = 0; i < ROWS; i++) sum += at(matrix + i * width + j) * key[r + i];
                at(recalled + j) = sum;
            }
        add_rows(recalled, key + r, matrix, size - r, width);
    }

    void steps(Index sequence, Span span, Index group) const {
        Reused written(width);
        for (Index head = group * per_group(); head < (group + 1) * per_group(); head++) {
            const float* from = state + (sequence * heads + head) * size * width;
            float* next = new_state + (sequence * heads + head) * size * width;
            for (Index t = span.start; t < span.start + span.length; t++, from = next) {
                const float decay = std::exp(*log_decay(span.row, t, head)), strength = *beta(span.row, t, head);
                const float *key = k(span.row, t, group), *value = v(span.row, t, head);
                recall(written, key, from);
                for (Index j = 0; j < width; j++) written[j] = strength * (value[j] - decay * written[j]);
                step_state(next, from, decay, key, written, q(span.row, t, group), out(span.row, t, head), size, width);
            }
        }
    }

    // With S the state before a chunk, and L_ts the decay from its token s to its token t, token t writes
    //     u_t = beta_t (v_t - L_t,start S^T k_t - sum_{s < t} L_ts (k_t . k_s) u_s)
    // under its key. Given those, the outputs and the next state are linear attention's.
    void chunks(Index sequence, Span span, Index group) const {
        const Index wide = round_up(width), count = per_group(), offset = (sequence * heads + group * count) * size * width;
        Reused states(count * size * wide), probes(2 * CHUNK * size), recalled(2 * CHUNK * wide);
        Scratch keys(size * CHUNK), overlaps(2 * CHUNK * CHUNK), scores(CHUNK * CHUNK);
        if (wide > width) std::fill_n((float*)states, count * size * wide, 0.0f);
        copy_rows(states, wide, state + offset, width, count * size, width);

        for (Index done = 0; done < span.length; done += CHUNK) {
            const Index tokens = std::min(CHUNK, span.length - done), first = span.start + done;
            // The probes are the chunk's queries, and then its keys.
            copy_rows(probes, size, q(span.row, first, group), q.token_stride, tokens, size);
            copy_rows(probes + tokens * size, size, k(span.row, first, group), k.token_stride, tokens, size);
            for (Index t = 0; t < tokens; t++)
                for (Index n = 0; n < size; n++) keys[n * CHUNK + t] = probes[(tokens + t) * size + n];
            product(overlaps, 0, {probes, size, 1}, keys, 2 * tokens, CHUNK, size);  // [probe, key]

            for (Index head = group * count; head < (group + 1) * count; head++) {
                float* current = states + (head - group * count) * size * wide;
                product(recalled, 0, {probes, size, 1}, current, 2 * tokens, wide, size);
                float *result = recalled, *written = recalled + tokens * wide;

                // After token t, fade[s] is L_ts, and `kept` is L_t,start.
                float fade[CHUNK] = {}, erased[CHUNK], kept = 1;
                for (Index t = 0; t < tokens; t++) {
                    const float decay = std::exp(*log_decay(span.row, first + t, head));
                    const float strength = *beta(span.row, first + t, head), *value = v(span.row, first + t, head);
                    prefetch(v, span.row, first + t + 4, head, width);
                    kept *= decay;
                    for (Index s = 0; s < CHUNK; s += LANES) {
                        at(fade + s) *= decay;
                        at(erased + s) = at(overlaps + (tokens + t) * CHUNK + s) * at(fade + s) * -strength;
                    }
                    float* own = written + t * wide;
                    for (Index j = 0; j < wide; j += LANES) {
                        at(own + j) = (load(value + j, width - j) - at(own + j) * kept) * strength;
                        at(result + t * wide + j) *= kept;
                    }
                    add_rows(own, erased, written, t, wide);
                    fade[t] = 1;
                    for (Index s = 0; s < CHUNK; s += LANES)
                        at(scores + t * CHUNK + s) = at(overlaps + t * CHUNK + s) * at(fade + s);
                }
                product(result, 1, {scores, CHUNK, 1}, written, tokens, wide, tokens, true);
                copy_rows(out(span.row, first, head), out.token_stride, result, wide, tokens, width);

                for (Index s = 0; s < tokens; s++)
                    for (Index j = 0; j < wide; j += LANES) at(written + s * wide + j) *= fade[s];
                product(current, kept, {keys, CHUNK, 1}, written, size, wide, tokens);
            }
        }
        copy_rows(new_state + offset, width, states, wide, count * size, width);
    }
};

}  // namespace
