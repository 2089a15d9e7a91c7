// Picks a token as transformers would after its temperature, top-k, top-p and min-p, without sorting the vocabulary.
#pragma once

#include "elementwise.h"

namespace {

struct Sampler {
    const float* scores;  // [size]
    const bool* allowed;  // [size], or null if all are
    const float* noise;   // [size] exponential draws, or null to take the best token
    Index size, top_k;
    double temperature, top_p, min_p;
    Index* token;  // -1 where the scores give no answer: one is NaN, or the best is not finite

    struct Candidate {
        float weight;  // e^(score - peak)
        int32_t token;
    };

    bool run() const {
        const Index wide = round_up(size);
        Reused masked(wide);
        std::copy_n(scores, size, (float*)masked);
        std::fill(masked + size, masked + wide, -INFINITY);
        for (Index i = 0; allowed && i < size; i++) masked[i] = allowed[i] ? masked[i] : -INFINITY;
        Vec peaks = Vec{} - INFINITY;
        Ints are_nan{};
        for (Index i = 0; i < wide; i += LANES) {
            const Vec own = at(masked + i) /= float(temperature);
            peaks = larger(peaks, own), are_nan |= own != own;
        }
        float peak = -INFINITY;
        for (Index i = 0; i < LANES; i++) peak = are_nan[i] ? INFINITY : std::max(peak, peaks[i]);
        *token = !std::isfinite(peak) ? -1 : noise ? drawn(masked, peak) : std::find(masked + 0, masked + size, peak) - masked;
        return true;
    }

    // torch.multinomial's own method: the largest ratio of weight to noise.
    Index drawn(float* masked, float peak) const {
        const float lowest = top_k > 0 && top_k < size ? kth_largest(masked) : -INFINITY;
        double sum = 0;
        for (Index i = 0; i < size; i += LANES)
            sum += total(at(masked + i) = at(masked + i) >= lowest ? decayed(at(masked + i) - peak) : Vec{});

        // Top-p drops the least likely tokens, up to this mass. Any below its mean over the vocabulary is among them.
        const double tail = (1 - top_p) * sum;
        const float surely_dropped = std::min(tail / size, 0.5);
        std::vector<Candidate> kept;
        double dropped = 0;
        for (Index i = 0; i < size; i++) {
            if (masked[i] > surely_dropped) kept.push_back({masked[i], int32_t(i)});
            else dropped += masked[i];
        }
        size_t first = 0;
        if (top_p < 1) {
            std::stable_sort(kept.begin(), kept.end(), [](Candidate a, Candidate b) { return a.weight < b.weight; });
            while (first + 1 < kept.size() && (dropped += kept[first].weight) <= tail) first++;
        }
        Candidate best{-1, -1};
        for (size_t i = first; i < kept.size(); i++) {
            const float ratio = kept[i].weight / noise[kept[i].token];
            if (kept[i].weight >= float(min_p) && ratio > best.weight) best = {ratio, kept[i].token};
        }
        return best.token;
    }

    float kth_largest(const float* masked) const {
        std::vector<float> best(top_k);
        std::partial_sort_copy(masked, masked + size, best.begin(), best.end(), [](float a, float b) { return a > b; });
        return best.back();
    }
};

}  // namespace
