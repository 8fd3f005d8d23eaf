// The register-blocked inner loop of the linear layers. Weights are packed in panels of kPanel outputs.
//
// Every sum runs in order of input, so a row's result does not depend on the other rows.
#pragma once

#include <algorithm>
#include <cstdint>

#include "parallel.h"
#include "simd.h"

constexpr int kParts = 4;  // vectors across a panel
constexpr int kPanel = kParts * kLanes;
constexpr int kGroupRows = 6;                   // their sums fill the registers
constexpr int64_t kTileRows = 32 * kGroupRows;  // rows that share one read of a panel
constexpr int64_t kAheadBytes = 4096;           // the prefetch distance

// How many of a panel's vectors fit the registers beside the sums of kRows rows.
template <int kRows>
constexpr int kSliceParts = kRows * kParts <= kSums ? kParts : kParts / 2;

// Adds `steps` steps to sums[row * kSliceParts + part]. A step multiplies one 32-bit word of each row's states by one
// vector of weights for each part. Meanwhile it prefetches kFetchBytes a step, from `ahead` on.
template <int kRows, int kFetchBytes, typename Weight, typename Sum>
__attribute__((always_inline)) inline void accumulate(const Weight* weights, const char* ahead, const float* states,
                                                      int64_t stride, int64_t steps, Sum* sums) {
    constexpr int kWidth = kSliceParts<kRows>;
#pragma GCC unroll 4
    for (int64_t step = 0; step < steps; ++step, weights += kPanel, ahead += kFetchBytes) {
        for (int at = 0; at < kFetchBytes; at += kCacheLine) __builtin_prefetch(ahead + at, 0, 2);
#pragma GCC unroll 24
        for (int at = 0; at < kRows * kWidth; ++at) {
            // The fewer operands stay in registers while the others pass through.
            const int row = kRows < kWidth ? at % kRows : at / kWidth;
            const int part = kRows < kWidth ? at / kRows : at % kWidth;
            Sum& sum = sums[row * kWidth + part];
            sum = multiply_add(states + row * stride + step, weights + part * kLanes, sum);
        }
    }
}

// Calls body(first row, row count) for near-equal groups of up to kGroupRows rows. The count is a compile-time constant.
template <typename Body>
__attribute__((always_inline)) inline void for_each_group(int64_t rows, const Body& body) {
    for (int64_t groups = ceil_div(rows, kGroupRows), row = 0; groups > 0; --groups) {
        const int64_t count = (rows - row) / groups;
        with_constant<kGroupRows>(count, [&](auto constant) { body(row, constant); });
        row += count;
    }
}

// Calls multiply(panel, first row, row count, totals) for each panel and tile of rows, and copies out `totals`.
template <typename Multiply>
void for_each_panel(float* output, int64_t rows, int64_t outputs, int64_t threads, const Multiply& multiply) {
    const int64_t tiles = ceil_div(rows, kTileRows);
    const int64_t panels = ceil_div(outputs, kPanel);
    parallel_for(tiles * panels, threads, [&](int64_t task) {
        const int64_t tile = task / panels;
        const int64_t panel = task % panels;
        const int64_t top = rows * tile / tiles;
        const int64_t count = rows * (tile + 1) / tiles - top;
        const int64_t width = std::min<int64_t>(kPanel, outputs - panel * kPanel);
        float* const corner = output + top * outputs + panel * kPanel;
        alignas(kCacheLine) Vec totals[kTileRows * kParts];
        for (int64_t row = 0; row < count; ++row) {
            for (int at = 0; at < kPanel; at += kCacheLine / 4) __builtin_prefetch(corner + row * outputs + at, 1, 2);
            std::fill_n(totals + row * kParts, kParts, Vec{});
        }
        multiply(panel, top, count, totals);
        for (int64_t row = 0; row < count; ++row) {
            std::copy_n(reinterpret_cast<const float*>(totals + row * kParts), width, corner + row * outputs);
        }
    });
}
