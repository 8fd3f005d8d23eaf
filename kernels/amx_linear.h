// A linear layer on Intel's matrix unit (AMX), for weights that bfloat16 holds exactly.
//
// The unit multiplies only bfloat16. A float32 state is exactly the sum of three such terms (kTerms), and a rounded one
// is a single term, so every product stays exact, and every sum is float32. A row's result does not depend on the
// other rows.
#pragma once

#if defined(__AMX_BF16__) && defined(__linux__)
#define HAS_AMX

#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <cstdint>

#include "simd.h"

namespace amx {

constexpr int64_t kStep = 32;  // the inputs in a tile
constexpr int64_t kSide = 16;  // the most rows in a tile, and its outputs
constexpr int64_t kPanel = 2 * kSide, kRowBytes = 64, kAheadSteps = 4;
constexpr int64_t kSweepRows = 2 * kSide;
// The rows that share one reading of the weights: as many as stay in the second-level cache meanwhile.
constexpr int64_t kStateBytes = 1 << 20, kMinRows = 2 * kSweepRows, kMaxRows = 6 * kSweepRows;

// A panel's weights for kStep inputs, as two tiles. The weights are [outputs / kPanel, inputs / kStep] of these.
struct Weights { BFloat16 pairs[2][kStep / 2][kSide][2]; };

// One term of one row's states, for kStep inputs.
struct TileRow { BFloat16 terms[kStep]; };

// Linux gives a process the unit's registers only on request.
inline bool request() {
    constexpr int kRequestPermission = 0x1023, kTileData = 18;
    return syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
}

// Tiles 0 to 3 hold sums, 4 and 5 states, and 6 and 7 weights.
inline void configure(int64_t height) {
    struct alignas(64) {
        uint8_t palette = 1, unused[15] = {};
        uint16_t row_bytes[16] = {};
        uint8_t rows[16] = {};
    } config;
    for (int tile = 0; tile < 8; ++tile) config.row_bytes[tile] = kRowBytes, config.rows[tile] = tile < 6 ? height : kSide;
    asm volatile("ldtilecfg %0" : : "m"(config));  // GCC's intrinsic declares only the first 8 bytes as read
}

// How the rows are split into tiles of equal height. The states are [bands, steps, kTerms, height] tile rows.
struct Bands {
    int64_t count, height, terms, steps;

    Bands(int64_t rows, int64_t inputs, int64_t terms) : terms(terms), steps((inputs + kStep - 1) / kStep) {
        count = (rows + kSide - 1) / kSide;
        height = (rows + count - 1) / count;
    }
    int64_t tile_rows() const { return steps * terms * height; }
};

template <int kTerms>
void split(const float* state, int64_t inputs, TileRow* tile_rows, int64_t height) {
    for (int64_t start = 0; start < inputs; start += kStep, tile_rows += kTerms * height) {
        for (int64_t half = 0; half < kStep; half += kLanes) {
            const int64_t count = std::clamp<int64_t>(inputs - start - half, 0, kLanes);
            Vec rest = _mm512_maskz_loadu_ps((1 << count) - 1, state + start + half);
            for (int term = 0; term < kTerms; ++term) {
                const IntVec leading = (IntVec)rest & -0x10000;
                const __m256i narrowed = _mm512_cvtepi32_epi16((__m512i)(leading >> 16));
                _mm256_storeu_si256(reinterpret_cast<__m256i*>(tile_rows[term * height].terms + half), narrowed);
                rest -= (Vec)leading;
            }
        }
    }
}

// One panel by one band or two. Meanwhile it fetches `fetched_bytes` for each step, from `ahead` on.
template <int kTerms, int kBands>
void multiply(const Weights* weights, const TileRow* tile_rows, const Bands& bands, const char* ahead, int64_t fetched_bytes,
              float (*sums)[kPanel]) {
    asm volatile("" : : : "memory");  // GCC does not know that the tiles read memory
    _tile_zero(0);
    _tile_zero(1);
    _tile_zero(2);
    _tile_zero(3);
    const int64_t fetches = (fetched_bytes + kTerms * kRowBytes - 1) / (kTerms * kRowBytes);  // beside each term
    for (int64_t step = 0; step < bands.steps; ++step, ahead += fetched_bytes) {
        _tile_stream_loadd(6, weights[step].pairs[0], kRowBytes);
        _tile_stream_loadd(7, weights[step].pairs[1], kRowBytes);
        for (int term = 0; term < kTerms; ++term, tile_rows += bands.height) {
            for (int64_t at = term * fetches; at < (term + 1) * fetches; ++at) __builtin_prefetch(ahead + at * kRowBytes);
            _tile_loadd(4, tile_rows, kRowBytes);
            _tile_dpbf16ps(0, 4, 6);
            _tile_dpbf16ps(1, 4, 7);
            if (kBands == 2) {
                _tile_loadd(5, tile_rows + bands.tile_rows(), kRowBytes);
                _tile_dpbf16ps(2, 5, 6);
                _tile_dpbf16ps(3, 5, 7);
            }
        }
    }
    _tile_stored(0, sums[0], sizeof *sums);
    _tile_stored(1, sums[0] + kSide, sizeof *sums);
    if (kBands == 2) {
        _tile_stored(2, sums[bands.height], sizeof *sums);
        _tile_stored(3, sums[bands.height] + kSide, sizeof *sums);
    }
    asm volatile("" : : "r"(sums) : "memory");  // nor that they write it
}

// One panel by all the bands, into the first `width` columns of `output`.
template <int kTerms>
void multiply_panel(const Weights* weights, const TileRow* tile_rows, const Bands& bands, int64_t rows, float* output,
                    int64_t outputs, int64_t width) {
    // A single sweep over the panel fetches just ahead of itself. Several share out the fetching of the next panel.
    const int64_t sweeps = (bands.count + 1) / 2, fetched_bytes = sizeof(Weights) / sweeps;
    const char* ahead = reinterpret_cast<const char*>(weights + (sweeps == 1 ? kAheadSteps : bands.steps));
    alignas(64) float sums[kSweepRows][kPanel];
    for (int64_t band = 0; band < bands.count; band += 2, ahead += bands.steps * fetched_bytes) {
        const auto sweep = band + 1 < bands.count ? multiply<kTerms, 2> : multiply<kTerms, 1>;
        sweep(weights, tile_rows + band * bands.tile_rows(), bands, ahead, fetched_bytes, sums);
        const int64_t top = band * bands.height;
        for (int64_t row = top; row < std::min(top + 2 * bands.height, rows); ++row) {
            std::copy_n(sums[row - top], width, output + row * outputs);
        }
    }
}

template <int kTerms>
void linear_in_cache(const float* states, const Weights* packed, float* output, int64_t rows, int64_t inputs,
                     int64_t outputs, int64_t threads) {
    const Bands bands(rows, inputs, kTerms);
#pragma omp parallel num_threads(threads)
    {
        // Each thread splits all the states, which is quicker than reading them from another core's cache.
        const AlignedFloats scratch(bands.count * bands.tile_rows() * sizeof(TileRow) / sizeof(float));
        TileRow* const tile_rows = reinterpret_cast<TileRow*>(scratch.data);
        // The last band is filled up with copies of the last row, whose sums are dropped.
        for (int64_t row = 0; row < bands.count * bands.height; ++row) {
            TileRow* const own = tile_rows + row / bands.height * bands.tile_rows() + row % bands.height;
            split<kTerms>(states + std::min(row, rows - 1) * inputs, inputs, own, bands.height);
        }
        configure(bands.height);
#pragma omp for schedule(guided) nowait
        for (int64_t first = 0; first < outputs; first += kPanel) {
            multiply_panel<kTerms>(packed + first / kPanel * bands.steps, tile_rows, bands, rows, output + first, outputs,
                                   std::min(kPanel, outputs - first));
        }
        _tile_release();
    }
}

template <int kTerms>
void linear(const float* states, const Weights* packed, float* output, int64_t rows, int64_t inputs,
            int64_t outputs, int64_t threads) {
    const int64_t fitting = kStateBytes / (inputs * kTerms * sizeof(BFloat16));
    const int64_t most = std::clamp(fitting, kMinRows, kMaxRows) / kSweepRows * kSweepRows;
    for (int64_t top = 0; top < rows; top += most) {
        const int64_t count = std::min(most, rows - top);
        linear_in_cache<kTerms>(states + top * inputs, packed, output + top * outputs, count, inputs, outputs, threads);
    }
}

}  // namespace amx

#endif
