// Softmax attention over a window and sinks, or over all earlier tokens; window_attention/op.py gives the shapes. Keys and values are read in place.
#pragma once

#include "elementwise.h"

namespace {

// For `Tokens` that describe bfloat16.
inline uint16_t* bfloats_at(const Tokens& t, Index row, Index token, Index head) {
    return reinterpret_cast<uint16_t*>(t.data) + row * t.batch_stride + token * t.token_stride + head * t.head_stride;
}

struct WindowAttention {
    Tokens q, keys, values, sink_q, sink_keys, sink_values, out;
    float* sink_shares;  // [batch, length, heads], or null
    const Index *positions, *documents;  // [batch, length]; `documents` is null unless rows are packed
    Index batch, length, heads, groups, width, memory, sinks, threads;
    bool is_bf16 = false;  // of `keys` and `values`
    bool is_full = false;  // whether a query sees all of its document, and not only `memory` earlier tokens

    static constexpr Index PANEL = TILE_VECTORS * LANES;  // queries that share one pass over the keys
    static constexpr Index BLOCK = 48, PART = 64;         // keys at a time, for a panel and for a lone token
    static constexpr float LOWEST = -3e38f;

    Index per_group() const { return heads / groups; }
    float scale() const { return 1 / std::sqrt(float(width)); }
    Index earlier_keys(Index row, Index t) const {
        return std::clamp(positions[row * length + t], Index(0), is_full ? memory + t : memory);
    }
    Index first_key(Index row, Index t) const { return memory + t - earlier_keys(row, t); }

    bool run() const { return 4 * length * per_group() < PANEL || length == 1 ? run_tokens() : run_panels(); }

    struct Rows {
        const float* data;
        Index stride;
    };

    // One group's keys or values, where they lie or else widened into `room`.
    Rows rows_of(const Tokens& all, Index row, Index first, Index group, Index count, float* room) const {
        if (!is_bf16) return {all(row, first, group), all.token_stride};
        const Index size = width, whole = size / LANES * LANES, stride = all.token_stride;  // a store might change a field
        const uint16_t* from = bfloats_at(all, row, first, group);
        for (float* to = room; to < room + count * size; to += size, from += stride) {
            for (Index j = 0; j < whole; j += LANES) at(to + j) = widen_bfloats(from + j);
            for (Index j = whole; j < size; j++) to[j] = from_bfloat(from[j]);
        }
        return {room, width};
    }

    float dot(const float* a, const float* b) const {
        Vec sum{};
        for (Index j = 0; j < width; j += LANES) sum += load(a + j, width - j) * load(b + j, width - j);
        return total(sum);
    }

    // The output holds the window's values, weighted by e^(score - peak), which add up to `sum`. Adds the sinks.
    void finish(Index row, Index t, Index head, float peak, float sum) const {
        const Index token = row * length + t, sequence = documents ? documents[token] : row, group = head / per_group();
        float *to = out(row, t, head), from_sinks = 0;
        for (Index s = 0; s < std::min(sinks, positions[token] - memory); s++) {  // those that have left the window
            const float found = dot(sink_q(row, t, head), sink_keys(sequence, s, group)) * scale();
            const float keep = found > peak ? std::exp(peak - found) : 1;
            const float weight = found > peak ? 1 : std::exp(found - peak);
            const float* value = sink_values(sequence, s, group);
            for (Index j = 0; j < width; j++) to[j] = to[j] * keep + value[j] * weight;
            peak = std::max(peak, found), sum = sum * keep + weight, from_sinks = from_sinks * keep + weight;
        }
        const float inverse = 1 / sum;
        for (Index j = 0; j < width; j++) to[j] *= inverse;
        if (sink_shares) sink_shares[token * heads + head] = from_sinks * inverse;
    }

    // Decoding: each task streams through a part of one token's window, for all heads.
    bool run_tokens() const {
        Index parts = 1;
        for (Index token = 0; token < batch * length; token++)
            parts = std::max(parts, earlier_keys(token / length, token % length) / PART + 1);
        const Index wide = round_up(width), size = result_size();
        Reused partial(batch * length * parts * heads * size);
        const bool ok = run_tasks(batch * length * parts, threads, [&](Index task) {
            const Index row = task / parts / length, t = task / parts % length;
            const Index first = first_key(row, t) + task % parts * PART;
            read_part(partial + task * heads * size, row, t, first, std::min(PART, memory + t + 1 - first));
        });
        for (Index token = 0; ok && token < batch * length; token++)
            for (Index head = 0; head < heads; head++) {
                const Index row = token / length, t = token % length, used = (memory + t - first_key(row, t)) / PART + 1;
                const auto part = [&](Index p) { return partial + ((token * parts + p) * heads + head) * size; };
                float peak = LOWEST, sum = 0, *to = out(row, t, head);
                for (Index p = 0; p < used; p++) peak = std::max(peak, part(p)[wide]);
                std::fill_n(to, width, 0.0f);
                for (Index p = 0; p < used; p++) {
                    const float* from = part(p);
                    const float weight = std::exp(from[wide] - peak);
                    sum += weight * from[wide + 1];
                    for (Index j = 0; j < width; j++) to[j] += weight * from[j];
                }
                finish(row, t, head, peak, sum);
            }
        return ok;
    }

    // A part's results are, for each head: its weighted values, its peak score, and the sum of its weights.
    void read_part(float* results, Index row, Index t, Index first, Index count) const {
        if (count <= 0) return;
        const auto through = [&](const auto* all_keys, const auto* all_values) {
            Reused scores(heads * PART);
            score_part(scores, q(row, t, 0), all_keys, all_values, count);
            for (Index head = 0; head < heads; head++)
                to_weights(scores + head * PART, count, results + head * result_size() + round_up(width));
            weigh_part(results, scores, all_values, all_keys + PART * keys.token_stride, count);
        };
        if (is_bf16) through(bfloats_at(keys, row, first, 0), bfloats_at(values, row, first, 0));
        else through(keys(row, first, 0), values(row, first, 0));
    }

    Index result_size() const { return round_up(width) + 2; }

    static INLINE Vec whole(const float* from) { return at(from); }
    static INLINE Vec whole(const uint16_t* from) { return widen_bfloats(from); }
    static INLINE Vec some(const float* from, Index left) { return load(from, left); }
    static INLINE Vec some(const uint16_t* from, Index left) {
        Vec widened{};
        for (Index j = 0; j < std::min(left, LANES); j++) widened[j] = from_bfloat(from[j]);
        return widened;
    }

    // Asks for the next numbers in the order of their addresses, and returns their end. Any address is harmless.
    template <typename Number>
    static INLINE const Number* fetch(const Number* from, Index count) {
        for (Index i = 0; i < count; i += 64 / sizeof(Number)) __builtin_prefetch(from + i, 0, 2);
        return from + count;
    }

    // Calls `tile(size, head, group)` for runs of up to three heads of one group, which share each load of its memory.
    template <typename Tile>
    INLINE void for_head_tiles(const Tile& tile) const {
        for (Index group = 0; group < groups; group++)
            for (Index head = group * per_group(), end = head + per_group(); head < end;) {
                const Index left = end - head, size = left == 4 ? 2 : std::min(left, Index(3));
                if (size == 3) tile(std::integral_constant<Index, 3>{}, head, group);
                else if (size == 2) tile(std::integral_constant<Index, 2>{}, head, group);
                else tile(std::integral_constant<Index, 1>{}, head, group);
                head += size;
            }
    }

    // Fills scores, [heads, PART]. Meanwhile the values of the same tokens arrive from memory.
    template <typename Number>
    void score_part(float* scores, const float* queries, const Number* all_keys, const Number* upcoming, Index count) const {
        const Index size = width, full = size / LANES * LANES, stride = keys.token_stride, q_stride = q.head_stride;
        const float factor = scale();
        for (Index start = 0; start < count; start += LANES)
            for_head_tiles([&](auto tile_size, Index head, Index group) __attribute__((always_inline)) {
                constexpr Index HEADS = tile_size, KEYS = 4;
                const float* query = queries + head * q_stride;
                const bool fetches = head % per_group() == 0;
                Vec products[HEADS][LANES];
                for (Index k = 0; k < LANES; k += KEYS) {
                    const Number* key[KEYS];
                    UNROLLED for (Index i = 0; i < KEYS; i++) {
                        const Index token = std::min(start + k + i, count - 1);
                        key[i] = all_keys + token * stride + group * keys.head_stride;
                    }
                    Vec sums[HEADS][KEYS] = {};
                    const auto add = [&](Index j, const auto& read) __attribute__((always_inline)) {
                        if (fetches) upcoming = fetch(upcoming, KEYS * LANES);
                        Vec own[HEADS];
                        UNROLLED for (Index h = 0; h < HEADS; h++) own[h] = read(query + h * q_stride + j);
                        UNROLLED for (Index i = 0; i < KEYS; i++) {
                            const Vec part = read(key[i] + j);
                            UNROLLED for (Index h = 0; h < HEADS; h++) sums[h][i] += own[h] * part;
                        }
                    };
                    for (Index j = 0; j < full; j += LANES) add(j, [](const auto* from) { return whole(from); });
                    if (full < size) add(full, [&](const auto* from) { return some(from, size - full); });
                    UNROLLED for (Index h = 0; h < HEADS; h++)
                        UNROLLED for (Index i = 0; i < KEYS; i++) products[h][k + i] = sums[h][i];
                }
                UNROLLED for (Index h = 0; h < HEADS; h++)
                    at(scores + (head + h) * PART + start) = totals<LANES>([&](Index k) { return products[h][k]; }, 0) * factor;
            });
    }

    // Turns one head's scores into e^(score - peak), and notes that peak and their sum.
    static void to_weights(float* scores, Index count, float* peak_and_sum) {
        std::fill(scores + count, scores + PART, LOWEST);
        Vec peaks = at(scores), sum{};
        for (Index k = LANES; k < PART; k += LANES) peaks = larger(peaks, at(scores + k));
        float peak = LOWEST;
        for (Index i = 0; i < LANES; i++) peak = std::max(peak, peaks[i]);
        for (Index k = 0; k < PART; k += LANES) sum += at(scores + k) = decayed(at(scores + k) - peak);
        peak_and_sum[0] = peak;
        peak_and_sum[1] = total(sum);
    }

    // Adds up each head's values under its weights. Meanwhile the next part's keys arrive from memory.
    template <typename Number>
    void weigh_part(float* results, const float* weights, const Number* all_values, const Number* upcoming, Index count) const {
        const Index size = width, stride = values.token_stride;
        for_head_tiles([&](auto tile_size, Index head, Index group) __attribute__((always_inline)) {
            constexpr Index HEADS = tile_size;
            const Number* own = all_values + group * values.head_stride;
            const bool fetches = head % per_group() == 0;
            const auto columns = [&](auto vectors, Index j, const auto& read) __attribute__((always_inline)) {
                constexpr Index VECTORS = vectors;
                Vec sums[HEADS][VECTORS] = {};
                for (Index k = 0; k < count; k++) {
                    if (fetches) upcoming = fetch(upcoming, VECTORS * LANES);
                    float weight[HEADS];
                    UNROLLED for (Index h = 0; h < HEADS; h++) weight[h] = weights[(head + h) * PART + k];
                    UNROLLED for (Index v = 0; v < VECTORS; v++) {
                        const Vec part = read(own + k * stride + j + v * LANES);
                        UNROLLED for (Index h = 0; h < HEADS; h++) sums[h][v] += part * weight[h];
                    }
                }
                UNROLLED for (Index h = 0; h < HEADS; h++)
                    UNROLLED for (Index v = 0; v < VECTORS; v++) at(results + (head + h) * result_size() + j + v * LANES) = sums[h][v];
            };
            Index j = 0;
            for (; j + 4 * LANES <= size; j += 4 * LANES)
                columns(std::integral_constant<Index, 4>{}, j, [](const Number* from) { return whole(from); });
            for (; j < size; j += LANES)
                columns(std::integral_constant<Index, 1>{}, j, [&](const Number* from) { return some(from, size - j); });
        });
    }

    // Prefill: a panel's lanes are neighbouring queries of one group, so the softmax needs no sums across lanes.
    bool run_panels() const {
        const Index queries = length * per_group(), panels = (queries + PANEL - 1) / PANEL;
        return run_tasks(batch * groups * panels, threads, [&](Index task) {
            const Index first = task % panels * PANEL;
            read_panel(task / panels / groups, task / panels % groups, first, std::min(PANEL, queries - first));
        });
    }

    void read_panel(Index row, Index group, Index first_query, Index count) const {
        Reused queries(width * PANEL), result(width * PANEL), scores(BLOCK * PANEL);  // each [.., PANEL]
        Reused room(BLOCK * width);
        float lowest[PANEL], highest[PANEL], peaks[PANEL], sums[PANEL] = {};  // the first two: keys that a query sees
        const Index origin = first_query / per_group();  // keys are counted from here, so that floats are exact
        const float factor = scale();
        for (Index c = 0; c < PANEL; c++) {
            const Index query = first_query + std::min(c, count - 1), t = query / per_group();
            const float* from = q(row, t, group * per_group() + query % per_group());
            for (Index j = 0; j < width; j++) queries[j * PANEL + c] = from[j] * factor;
            lowest[c] = first_key(row, t) - origin, highest[c] = memory + t - origin, peaks[c] = LOWEST;
        }
        const Index begin = *std::min_element(lowest, lowest + PANEL), end = highest[PANEL - 1] + 1;
        const Index all_begin = *std::max_element(lowest, lowest + PANEL), all_end = highest[0] + 1;
        std::fill_n((float*)result, width * PANEL, 0.0f);

        for (Index key = begin; key < end; key += BLOCK) {
            const Index size = std::min(BLOCK, end - key);
            const Rows seen = rows_of(keys, row, origin + key, group, size, room);
            product(scores, 0, {seen.data, seen.stride, 1}, queries, size, PANEL, width);
            if (key < all_begin || key + size > all_end) hide_unseen(scores, key, size, lowest, highest);
            for (Index c = 0; c < PANEL; c += LANES) {
                Vec peak = at(peaks + c), sum{};
                for (Index k = 0; k < size; k++) peak = larger(peak, at(scores + k * PANEL + c));
                for (Index k = 0; k < size; k++)
                    sum += at(scores + k * PANEL + c) = decayed(at(scores + k * PANEL + c) - peak);
                const Vec keep = decayed(at(peaks + c) - peak);
                for (Index j = 0; j < width; j++) at(result + j * PANEL + c) *= keep;
                at(peaks + c) = peak, at(sums + c) = at(sums + c) * keep + sum;
            }
            const Rows held = rows_of(values, row, origin + key, group, size, room);
            product(result, 1, {held.data, 1, held.stride}, scores, width, PANEL, size);
        }

        for (Index c = 0; c < count; c++) {
            const Index t = (first_query + c) / per_group(), head = group * per_group() + (first_query + c) % per_group();
            float* to = out(row, t, head);
            for (Index j = 0; j < width; j++) to[j] = result[j * PANEL + c];
            finish(row, t, head, peaks[c], sums[c]);
        }
    }

    static void hide_unseen(float* scores, Index first, Index size, const float* lowest, const float* highest) {
        for (Index k = 0; k < size; k++)
            for (Index c = 0; c < PANEL; c += LANES) {
                const Ints is_seen = (at(lowest + c) <= float(first + k)) & (at(highest + c) >= float(first + k));
                at(scores + k * PANEL + c) = is_seen ? at(scores + k * PANEL + c) : Vec{} - INFINITY;
            }
    }
};

}  // namespace
