// x W^T for many rows of x. W is used as it lies, a few rows at a time, so narrow weights need no widened copy.
#pragma once

#include "linear.h"

namespace {

struct Projection : Linear {
    static constexpr Index CACHE_FLOATS = 100000;  // of x at a time: most of a level-2 cache

    bool run() const {
        if (rows <= MAX_ROWS) return Linear::run();
        return 2 * rows <= TILE_VECTORS * LANES ? run_in_panels<TILE_VECTORS / 2>() : run_in_panels<TILE_VECTORS>();
    }

    template <Index VECTORS>
    bool run_in_panels() const {
        constexpr Index PANEL = VECTORS * LANES;  // rows of x in one register tile
        const Index panels = (rows + PANEL - 1) / PANEL, most = std::max(Index(2), CACHE_FLOATS / (PANEL * inputs));
        const Index blocks = (panels + most - 1) / most, bands = (outputs + TILE_ROWS - 1) / TILE_ROWS;
        const Index shares = threads / std::gcd(blocks, threads);  // of W, so that the tasks divide among the threads
        return run_tasks(blocks * shares, threads, [&](Index task) {
            const Index block = task / shares, share = task % shares;
            multiply<VECTORS>(
                panels * block / blocks * PANEL, std::min(rows, panels * (block + 1) / blocks * PANEL),
                bands * share / shares * TILE_ROWS, std::min(outputs, bands * (share + 1) / shares * TILE_ROWS));
        });
    }

    template <Index VECTORS>
    void multiply(Index first_row, Index last_row, Index first_output, Index last_output) const {
        constexpr Index PANEL = VECTORS * LANES;
        const Index panels = (last_row - first_row + PANEL - 1) / PANEL, bytes = weight.kind == FLOAT32 ? 4 : 2;
        Scratch transposed(panels * inputs * PANEL), band(TILE_ROWS * inputs), tile(TILE_ROWS * PANEL);
        for (Index r = 0; r < last_row - first_row; r += PANEL)
            for (Index k = 0, count = std::min(PANEL, last_row - first_row - r); k < inputs; k += 16)
                for (Index i = 0; i < count; i++)
                    for (Index j = k; j < std::min(inputs, k + 16); j++)
                        transposed[r * inputs + j * PANEL + i] = x[(first_row + r + i) * inputs + j];

        for (Index n = first_output; n < last_output; n += TILE_ROWS) {
            const Index height = std::min(TILE_ROWS, last_output - n);
            float shift[TILE_ROWS] = {};
            if (bias.data) bias.read(shift, height, n);
            const float* left = static_cast<const float*>(weight.data) + n * inputs;
            if (weight.kind != FLOAT32 || height < TILE_ROWS) {
                weight.read(band, height * inputs, n * inputs);
                left = band;
            }
            const char* next = static_cast<const char*>(weight.data) + (n + TILE_ROWS) * inputs * bytes;
            const Index ahead = TILE_ROWS * inputs * bytes / panels;
            for (Index p = 0; p < panels; p++) {
                for (Index i = p * ahead; i < (p + 1) * ahead; i += 64) __builtin_prefetch(next + i, 0, 2);
                product_tile<TILE_ROWS, VECTORS>(tile, PANEL, 0, {left, inputs, 1}, transposed + p * inputs * PANEL,
                                                 PANEL, inputs);
                for (Index i = 0, r = first_row + p * PANEL; i < PANEL && r < last_row; i++, r++)
                    for (Index j = 0; j < height; j++) out[r * outputs + n + j] = tile[j * PANEL + i] + shift[j];
            }
        }
    }
};

}  // namespace
