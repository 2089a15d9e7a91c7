// The gradients of the norm and of the short convolution. In both, `out` holds the gradient of the output.
#pragma once

#include "elementwise.h"

namespace {

inline Vec silu_slope(Vec x, Vec sigmoid) { return sigmoid * (1 + x * (1 - sigmoid)); }

struct NormBackward : Norm {
    float *d_x, *d_gate, *d_weight;  // d_weight has one zeroed row for each thread

    bool run() const {
        const Index rows = batch * length, size = width / groups;
        Scratch scale(width);
        weight.read(scale, width);
        return run_tasks(threads, threads, [&](Index task) {
            Scratch sigmoids(round_up(size)), gated(round_up(size));
            for (Index r = rows * task / threads; r < rows * (task + 1) / threads; r++)
                for (Index start = 0; start < width; start += size) {
                    const float *from = x(r / length, r % length, 0) + start, *d_out = out + r * width + start;
                    const float* gates = gate.data ? gate(r / length, r % length, 0) + start : nullptr;
                    Vec squares{}, along{};
                    for (Index j = 0, left = size; j < size; j += LANES, left -= LANES) {
                        Vec v = load(from + j, left);
                        if (gates) v *= load(gates + j, left) * (at(sigmoids + j) = sigmoid(load(gates + j, left)));
                        at(gated + j) = v;
                        squares += v * v;
                        along += v * load(d_out + j, left) * load(scale + start + j, left);
                    }
                    const float inverse = 1 / std::sqrt(total(squares) / size + float(eps));
                    const float shrink = total(along) / size * inverse * inverse;
                    for (Index j = 0, left = size; j < size; j += LANES, left -= LANES) {
                        const Vec dy = load(d_out + j, left) * inverse, v = at(gated + j);
                        float* sum = d_weight + task * width + start + j;
                        store(sum, load(sum, left) + dy * v, left);
                        Vec dv = dy * load(scale + start + j, left) - v * (shrink * inverse);
                        if (gates) {
                            const Vec g = load(gates + j, left), s = at(sigmoids + j);
                            store(d_gate + r * width + start + j, dv * load(from + j, left) * silu_slope(g, s), left);
                            dv *= g * s;
                        }
                        store(d_x + r * width + start + j, dv, left);
                    }
                }
        });
    }
};

struct ConvBackward : Conv {
    float *d_joined, *d_taps;  // zeroed: [batch, kernel - 1 + length, channels], and rows as in `read_taps`

    bool run() const {
        const Index wide = round_up(channels), vectors = wide / LANES;
        Scratch taps((kernel + 1) * wide);
        read_taps(taps);
        return run_tasks(threads, threads, [&](Index task) {  // channels are independent, so each thread takes some
            const Index first = vectors * task / threads * LANES, last = vectors * (task + 1) / threads * LANES;
            const auto add = [](float* to, Vec v, Index left) { store(to, load(to, left) + v, left); };
            std::vector<const float*> inputs(kernel);
            for (Index r = 0; r < batch * length; r++) {
                const Index reach = find_inputs(inputs.data(), r);
                float* newest = d_joined + (r + (r / length + 1) * (kernel - 1)) * channels;
                for (Index j = first; j < last; j += LANES) {
                    const Index left = channels - j;
                    const Vec sum = convolve(inputs.data(), reach, taps, j);
                    const Vec d_sum = load(out + r * channels + j, left) * silu_slope(sum, sigmoid(sum));
                    add(d_taps + kernel * channels + j, d_sum, left);
                    for (Index d = 0; d < reach; d++) {
                        add(newest - d * channels + j, d_sum * at(taps + d * wide + j), left);
                        add(d_taps + d * channels + j, d_sum * load(inputs[d] + j, left), left);
                    }
                }
            }
        });
    }
};

}  // namespace
