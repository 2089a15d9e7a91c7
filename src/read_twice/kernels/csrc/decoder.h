// A whole language model, from tokens to logits, on states that it advances in place. `NativeSteps` owns them.
#pragma once

#include "layer.h"

namespace {

using AnyLayer = std::variant<Layer<ConvMixer>, Layer<LinearMixer>, Layer<AttentionMixer>, Layer<SsmMixer>,
                              Layer<DeltaMixer>, Layer<ParallelMixer>, Layer<NoMixer>>;

// Null in a layer that has none.
inline AttentionMixer* attention_in(AnyLayer& any) {
    if (auto* layer = std::get_if<Layer<AttentionMixer>>(&any)) return &layer->mixer;
    if (auto* layer = std::get_if<Layer<ParallelMixer>>(&any)) return &layer->mixer.attention;
    return nullptr;
}

struct Decoder {
    Dense embedding, head;  // the embedding's rows are its outputs
    Weights norm;
    double eps, embedding_multiplier, logit_scale;
    const double* rates;  // of the rotary pairs
    Index pairs;
    bool rounds_residual, rounds_output;  // to bfloat16, where the modules would
    Index* past;        // [batch], the tokens that each row has read
    float* last_hidden;  // [batch, width]
    Index batch;
    std::vector<AnyLayer> layers;

    void embed(float* to, Index token) const {
        const Index width = embedding.inputs;
        if (embedding.weight.kind != INT8) return embedding.weight.read(to, width, token * width);
        const Index tile_bytes = 64 + (width + GROUP - 1) / GROUP * GROUP * TILE, place = token % TILE;
        const uint8_t* tile = static_cast<const uint8_t*>(embedding.weight.data) + token / TILE * tile_bytes;
        const float scale = reinterpret_cast<const float*>(tile)[place];
        for (Index i = 0; i < width; i++) to[i] = (tile[64 + i / 4 * 64 + place * 4 + i % 4] - 128) * scale;
    }
};

// The cosines and signed sines of some positions, each capped at `limit`, as `Rotary` makes them.
class RotaryTable {
  public:
    Rotation of(const Decoder& model, const std::vector<Index>& positions, Index limit) {
        const Index pairs = model.pairs, size = positions.size() * 2 * pairs;
        if (limit != limit_) {
            values_.resize(2 * size), limit_ = limit;
            float *cos = values_.data(), *sin = cos + size;
            for (const Index position : positions) {
                for (Index j = 0; j < pairs; j++) {
                    const double angle = std::min(position, limit) * model.rates[j];
                    cos[j] = cos[pairs + j] = std::cos(angle);
                    sin[j] = -(sin[pairs + j] = std::sin(angle));
                }
                cos += 2 * pairs, sin += 2 * pairs;
            }
        }
        return {values_.data(), values_.data() + size};
    }

  private:
    std::vector<float> values_;
    Index limit_ = -1;
};

struct DecodeStep {
    Decoder* decoder;
    const Index* tokens;  // [batch, length], all in the vocabulary
    float* logits;        // [batch, vocabulary], after each row's last token; or null
    Index length, threads;

    bool run() const {
        Decoder& model = *decoder;
        const Index width = model.embedding.inputs, batch = model.batch, rows = batch * length;
        Reused first(rows * width), second(rows * width);
        float *hidden = first, *out = second;
        std::vector<Index> positions(rows);
        for (Index r = 0; r < rows; r++) {
            model.embed(hidden + r * width, tokens[r]);
            positions[r] = model.past[r / length] + r % length;
        }
        if (model.rounds_output) round_to_bfloats(hidden, rows * width);
        multiply(hidden, model.embedding_multiplier, rows * width);

        RotaryTable for_window, for_sinks;
        for (AnyLayer& any : model.layers) {
            AttentionMixer* attention = attention_in(any);
            if (attention) {
                AttentionMixer& mixer = *attention;
                mixer.positions = positions.data();
                mixer.rotation = for_window.of(model, positions, INT64_MAX);
                if (mixer.sinks) mixer.sink_rotation = for_sinks.of(model, positions, mixer.memory + mixer.sinks);
            }
            const auto through = [&](auto& layer) {
                layer.hidden = hidden, layer.out = out, layer.batch = batch, layer.length = length, layer.threads = threads;
                return layer.run();
            };
            if (!visited(any, through)) return false;
            if (attention) attention->advance(length);
            if (model.rounds_residual) round_to_bfloats(out, rows * width);
            std::swap(hidden, out);
        }
        for (Index row = 0; row < batch; row++) model.past[row] += length;

        const Tokens last{hidden + (length - 1) * width, length * width, 0, 0};
        if (!Norm{last, {}, model.norm, model.last_hidden, batch, 1, width, 1, threads, model.eps}.run()) return false;
        if (model.rounds_output) round_to_bfloats(model.last_hidden, batch * width);
        if (!logits) return true;
        const bool ok = project(model.last_hidden, batch, {{model.head, logits}}, threads);
        if (model.rounds_output) round_to_bfloats(logits, batch * model.head.outputs);
        multiply(logits, model.logit_scale, batch * model.head.outputs);
        return ok;
    }

    void multiply(float* x, double multiplier, Index count) const {
        if (multiplier == 1) return;
        for (Index i = 0; i < count; i++) x[i] *= float(multiplier);
        if (decoder->rounds_output) round_to_bfloats(x, count);
    }

    // `std::visit` needs macOS 10.13.
    template <size_t KIND = 0, typename Visitor>
    static bool visited(AnyLayer& any, const Visitor& visitor) {
        if constexpr (KIND == std::variant_size_v<AnyLayer>) return false;
        else if (auto* layer = std::get_if<KIND>(&any)) return visitor(*layer);
        else return visited<KIND + 1>(any, visitor);
    }
};

}  // namespace
