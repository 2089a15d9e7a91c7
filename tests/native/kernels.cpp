// Runs the CPU kernels without Python or torch, so that an emulator can. .ci/other-platforms compares what each build
// prints with the host's portable build, which the Python tests hold to the references.
//
// To add a kernel: include its header, write a function like `norm`, and call it from `main`. Use sizes that are no
// multiple of a vector. Draw inputs in statements or inside braces: the order of a call's arguments differs by compiler.
#include "cases.h"
#include "elementwise_backward.h"
#include "layer.h"
#include "prefix_backward.h"
#include "ssd_backward.h"

namespace {

constexpr Index BATCH = 2, THREADS = 2;

Weights weights(Case& c, Index count, Index kind = FLOAT32) {
    if (kind == FLOAT32) return {c.floats(count), kind};
    // Magnitudes up to 1, with either sign; in float16, down through the subnormal numbers.
    uint16_t* bits = kind == BFLOAT16 ? c.integers<uint16_t>(count, 0x3b00, 0x3f80) : c.integers<uint16_t>(count, 0, 0x3c00);
    for (Index i = 0; i < count; i++) bits[i] |= (bits[i] & 1) << 15;
    return {bits, kind};
}

Dense dense(Case& c, Index inputs, Index outputs) {
    return {weights(c, inputs * outputs), weights(c, outputs), inputs, outputs};
}

void projection(const char* name, Index rows, Index kind) {
    const Index inputs = 75, outputs = 29;
    Case c(name);
    c.run(Projection{{c.floats(rows * inputs), weights(c, outputs * inputs, kind), weights(c, outputs, kind),
                      c.output("out", rows * outputs), rows, inputs, outputs, THREADS}});
}

void norm() {
    const Index length = 19, width = 42, count = BATCH * length * width;
    Case c("norm");
    Norm forward{tokens_at(c.floats(count), length, 1, width), tokens_at(c.floats(count, -9, 9), length, 1, width),
                 weights(c, width), c.output("out", count), BATCH, length, width, 2, THREADS, 1e-5};
    c.run(forward);
    forward.out = c.floats(count);
    c.run(NormBackward{forward, c.output("d_x", count), c.output("d_gate", count),
                       c.output("d_weight", THREADS * width, 0)});
}

void conv() {
    const Index length = 19, channels = 21, kernel = 4, count = BATCH * length * channels;
    Case c("conv");
    c.run(Conv{tokens_at(c.floats(count), length, 1, channels),
               tokens_at(c.floats(BATCH * (kernel - 1) * channels), kernel - 1, 1, channels),
               weights(c, channels * kernel), weights(c, channels), nullptr, c.output("out", count), BATCH, length,
               channels, kernel, THREADS});
}

void prefix_attention(const char* name, Index length) {
    const Index heads = 3, dim = 5, width = 21, norms = BATCH * heads * (dim + 1) * (dim + 2) / 2;
    const Index keys = BATCH * length * heads * dim, values = BATCH * length * heads * width;
    const auto tokens = [&](float* data, Index size) { return tokens_at(data, length, heads, size); };
    Case c(name);
    float* start = c.floats(norms, 0, 0.02f);
    for (Index i = 0; i < norms; i += norms / (BATCH * heads)) start[i] += 5;  // every total stays positive
    PrefixAttention forward{tokens(c.floats(keys), dim), tokens(c.floats(keys), dim), tokens(c.floats(values), width),
                            tokens(c.output("out", values), width), c.floats(norms * width), start,
                            c.output("sums", norms * width), c.output("norms", norms), nullptr, nullptr,
                            BATCH, length, heads, dim, width, THREADS};
    c.run(forward);
    forward.out.data = c.floats(values);
    forward.new_sums = c.floats(norms * width);
    forward.new_norms = c.floats(norms);
    c.run(PrefixBackward{forward, tokens(c.output("d_q", keys, 0), dim), tokens(c.output("d_k", keys, 0), dim),
                         tokens(c.output("d_v", values, 0), width), c.output("d_sums", norms * width),
                         c.output("d_norms", norms)});
}

void scan(const char* name, Index length) {
    const Index heads = 4, groups = 2, size = 7, width = 21, rows = BATCH * length;
    const Index values = rows * heads * width, keys = rows * groups * size, states = BATCH * heads * size * width;
    const auto by_head = [&](float* data, Index last) { return tokens_at(data, length, heads, last); };
    const auto by_group = [&](float* data) { return tokens_at(data, length, groups, size); };
    Case c(name);
    const SsdScan s{by_head(c.floats(values), width), by_head(c.floats(rows * heads, 0.01f, 1), 1),
                    by_group(c.floats(keys)), by_group(c.floats(keys)), by_head(c.output("out", values), width),
                    c.floats(heads, 0.01f, 1), c.floats(heads), c.floats(states), c.output("state", states), nullptr,
                    BATCH, length, heads, groups, size, width, THREADS};
    c.run(s);
    c.run(SsdBackward{s.x, s.dt, s.b, s.c, by_head(c.floats(values), width), by_head(c.output("d_x", values), width),
                      by_head(c.output("d_scalars", rows * heads * 3), 3), by_group(c.output("d_b", keys, 0)),
                      by_group(c.output("d_c", keys, 0)), s.rate, s.skip, s.state, c.floats(states),
                      c.output("d_state", states), nullptr, BATCH, length, heads, groups, size, width, 1, THREADS});
}

GatedCore gated_core(Case& c, Index width, Index heads, Index head_dim, Index norm_width) {
    const Index groups = 2, size = 7, kernel = 4, inner = heads * head_dim, channels = inner + 2 * groups * size;
    const Index tails = BATCH * (kernel - 1) * channels, states = BATCH * inner * size;
    return {dense(c, inner, width), weights(c, channels * kernel), weights(c, channels), weights(c, heads),
            weights(c, heads), weights(c, norm_width), heads, head_dim, groups, size, kernel, 1e-5, 0, 100,
            c.floats(tails), c.floats(states), c.output("tail", tails), c.output("state", states)};
}

void ssm_step() {
    const Index width = 22, heads = 4, head_dim = 11;
    Case c("ssm_step");
    const GatedCore core = gated_core(c, width, heads, head_dim, heads * head_dim);
    const SsmMixer mixer{core, dense(c, width, core.inner() + core.channels() + heads), weights(c, heads), nullptr, false};
    const Block block{weights(c, width), {}, {}, width, 1e-5, 1};
    c.run(Layer<SsmMixer>{block, mixer, c.floats(BATCH * width), c.output("out", BATCH * width), BATCH, 1, THREADS});
}

// With an MLP whose gates and values come from one projection.
void delta_layer(const char* name, Index length) {
    const Index width = 22, heads = 4, head_dim = 16, rows = BATCH * length;
    Case c(name);
    const GatedCore core = gated_core(c, width, heads, head_dim, head_dim);
    const Index unit = 2 * core.groups * core.size;
    const DeltaMixer mixer{core, dense(c, width, core.channels()), dense(c, width, core.inner()), dense(c, width, heads),
                           dense(c, width, heads), {c.floats(unit, 0.3f, 0.35f), FLOAT32}, 1e-7};
    const Block block{weights(c, width), weights(c, width), {dense(c, width, 70), {}, dense(c, 35, width), 1, 0.5}, width, 1e-5, 0.5};
    c.run(Layer<DeltaMixer>{block, mixer, c.floats(rows * width), c.output("out", rows * width), BATCH, length, THREADS});
}

void quantized(const char* name, Index rows, Index kind) {
    const Index inputs = 75, outputs = 61, tiles = 4, scale_bytes = kind == INT8 ? 64 : 128;
    const Index tile_bytes = scale_bytes + 3 * (kind == INT8 ? 512 : 256);
    Case c(name);
    uint8_t* bytes = c.integers<uint8_t>(tiles * tile_bytes, 0, 255);
    for (Index tile = 0; tile < tiles; tile++) {
        const Weights scales = kind == INT8 ? weights(c, 16) : weights(c, 64, BFLOAT16);
        std::memcpy(bytes + tile * tile_bytes, scales.data, scale_bytes);
    }
    c.run(OneProjection{c.floats(rows * inputs), {{bytes, kind}, weights(c, outputs), inputs, outputs},
                        c.output("out", rows * outputs), rows, THREADS});
}

// The window's mixer with its MLP, and for a step also with a branch.
void window_layer(const char* name, Index length, Index size) {
    const Index width = 22, heads = 4, groups = 2, memory = 70, sinks = 2, dim = 3, rows = BATCH * length;
    Case c(name);
    Index* positions = c.integers<Index>(rows, 0, 0);
    for (Index i = 0; i < rows; i++) positions[i] = i % length + (i < length ? 30 : 200);
    const auto held = [&](Index count) { return tokens_at(c.floats(BATCH * count * groups * size), count, groups, size); };
    const auto turn = [&] { return Rotation{c.floats(rows * 8), c.floats(rows * 8)}; };
    const auto map = [&](Index count, Index inputs, Index outputs) {
        return PerHead{weights(c, count * inputs * outputs), weights(c, count * outputs)};
    };
    const auto states = [&](Index features) {
        const Index count = BATCH * groups * features;
        float* norms = c.floats(count, 0, 0.02f);
        for (Index i = 0; i < count; i += features) norms[i] += 500;  // every total stays positive
        return LinearStates{c.floats(count * size), norms, c.floats(count * size), c.floats(count)};
    };
    const Branch branch{dense(c, width, groups), dense(c, width, 2 * heads), map(heads, size, dim), map(groups, size, dim),
                        map(groups, size, size), map(heads, 3, 2), map(heads, size, size), dim, 73, 4, 2, 1};
    const AttentionMixer mixer{dense(c, width, heads * size), dense(c, width, groups * size), dense(c, width, groups * size),
                            dense(c, heads * size, width), weights(c, size), weights(c, size),
                            length == 1 ? branch : Branch{}, size, 8, memory, sinks, 1e-5, held(memory + length),
                            held(memory + length), held(sinks), held(sinks), turn(), turn(), positions, nullptr,
                            states(10), states(3), false, false, 1};
    const Block block{weights(c, width), weights(c, width),
                      {dense(c, width, 35), dense(c, width, 35), dense(c, 35, width), 1, 1}, width, 1e-5, 1};
    c.run(Layer<AttentionMixer>{block, mixer, c.floats(rows * width), c.output("out", rows * width), BATCH, length, THREADS});
}

}  // namespace

int main() {
    projection("few_rows_float32", 3, FLOAT32);
    projection("few_rows_bfloat16", 3, BFLOAT16);
    projection("few_rows_float16", 3, FLOAT16);
    projection("many_rows_float32", 37, FLOAT32);
    projection("many_rows_bfloat16", 37, BFLOAT16);
    projection("many_rows_float16", 37, FLOAT16);
    norm();
    conv();
    prefix_attention("attention_step", 1);
    prefix_attention("attention", 61);
    scan("scan_step", 1);
    scan("scan", 61);
    ssm_step();
    delta_layer("delta_step", 1);
    delta_layer("delta_prompt", 61);
    quantized("one_row_int8", 1, INT8);
    quantized("one_row_int4", 1, INT4);
    quantized("many_rows_int8", 7, INT8);
    quantized("many_rows_int4", 7, INT4);
    window_layer("hybrid_step", 1, 64);
    window_layer("window_prompt", 19, 10);
}
