// Softmax attention over a window and sinks; window_attention/op.py gives the shapes. Keys and values are read in place.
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
    Index is_narrow = 0;  // whether `keys` and `values` are bfloat16

    static constexpr Index PANEL = TILE_VECTORS * LANES;  // queries that share one pass over the keys
    static constexpr Index BLOCK = 48, PART = 64;         // keys at a time, for a panel and for a lone token
    static constexpr float LOWEST = -3e38f;

    Index per_group() const { return heads / groups; }
    float scale() const { return 1 / std::sqrt(float(width)); }
    Index first_key(Index row, Index t) const { return memory + t - std::clamp(positions[row * length + t], Index(0), memory); }

    bool run() const { return 4 * length * per_group() < PANEL || length == 1 ? run_tokens() : run_panels(); }

    struct Rows {
        const float* data;
        Index stride;
    };

    // One group's keys or values, where they lie or else widened into `room`.
    Rows rows_of(const Tokens& all, Index row, Index first, Index group, Index count, float* room) const {
        if (!is_narrow) return {all(row, first, group), all.token_stride};
        const Index size = width, whole = size / LANES * LANES, stride = all.token_stride;  // a store might change a field
        const uint16_t* from = bfloats_at(all, row, first, group);
        for (float* to = room; to < room + count * size; to += size, from += stride) {
            for (Index j = 0; j < whole; j += LANES) at(to + j) = widen_bfloats(from + j);
            for (Index j = whole; j < size; j++) to[j] = from_bfloat(from[j]);
        }
        return {room, width};
    }

    // All groups of one token. Addresses past the end are harmless.
    void fetch(const Tokens& all, Index row, Index token) const {
        const void* start = is_narrow ? (const void*)bfloats_at(all, row, token, 0) : all(row, token, 0);
        const Index bytes = groups * width * (is_narrow ? 2 : 4);
        for (Index i = 0; i < bytes; i += 64) __builtin_prefetch(static_cast<const char*>(start) + i, 0, 2);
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
            parts = std::max(parts, std::min(positions[token], memory) / PART + 1);
        const Index wide = round_up(width), size = wide + 2;  // a head's weighted values, its peak and its sum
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

    void read_part(float* results, Index row, Index t, Index first, Index count) const {
        if (count <= 0) return;
        const Index wide = round_up(width);
        Reused scores(heads * PART), room(PART * width);
        for (Index k = 0; k < count; k += LANES)
            for (Index group = 0, head = 0; group < groups; group++) {
                const Rows own = rows_of(keys, row, first + k, group, std::min(LANES, count - k), room);
                for (; head < (group + 1) * per_group(); head++) {
                    // While a head is scored, its share of the next keys and of these values arrives.
                    for (Index i = LANES * head / heads; i < LANES * (head + 1) / heads; i++) {
                        fetch(keys, row, first + k + i + LANES);
                        fetch(values, row, first + k + i);
                    }
                    at(scores + head * PART + k) = score(q(row, t, head), own, count - k) * scale();
                }
            }
        Rows own{};
        for (Index head = 0; head < heads; head++) {
            float *weights = scores + head * PART, *result = results + head * (wide + 2), peak = LOWEST;
            std::fill(weights + count, weights + PART, LOWEST);
            Vec peaks = at(weights), sum{};
            for (Index k = LANES; k < PART; k += LANES) peaks = larger(peaks, at(weights + k));
            for (Index i = 0; i < LANES; i++) peak = std::max(peak, peaks[i]);
            for (Index k = 0; k < PART; k += LANES) sum += at(weights + k) = decayed(at(weights + k) - peak);
            if (head % per_group() == 0) own = rows_of(values, row, first, head / per_group(), count, room);
            weigh_values(result, weights, own, count);
            result[wide] = peak, result[wide + 1] = total(sum);
        }
    }

    // One lane for each of the next keys, of which `count` exist.
    Vec score(const float* query, Rows rows, Index count) const {
        const float* first = rows.data;
        const Index stride = rows.stride;
        if (count >= LANES && width % 64 == 0) {  // the usual case, unrolled
            Vec sum{};
            for (Index start = 0; start < width; start += 64)
                sum += totals<LANES>([&](Index k) __attribute__((always_inline)) {
                    Vec products{};
                    UNROLLED for (Index j = 0; j < 64; j += LANES)
                        products += at(query + start + j) * at(first + k * stride + start + j);
                    return products;
                }, 0);
            return sum;
        }
        Vec each{};
        for (Index k = 0; k < std::min(count, LANES); k++) each[k] = dot(query, first + k * stride);
        return each;
    }

    void weigh_values(float* to, const float* weights, Rows rows, Index count) const {
        Index j = 0;
        constexpr Index VECTORS = LANES == 16 ? 4 : 8;  // sums at a time, which hide the latency of each
        for (; j + VECTORS * LANES <= width; j += VECTORS * LANES)
            product_tile<1, VECTORS>(to + j, 0, 0, {weights, 0, 1}, rows.data + j, rows.stride, count);
        for (; j < width; j += LANES) {
            Vec sum{};
            for (Index k = 0; k < count; k++) sum += load(rows.data + k * rows.stride + j, width - j) * weights[k];
            at(to + j) = sum;
        }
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
