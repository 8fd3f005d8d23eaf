// A float32 linear layer for a few rows, on weights packed in panels of 64 outputs: [outputs / 64, inputs, 64].
//
// oneDNN's kernel fetches weights and multiplies in turn. This one fetches the next block while it multiplies.
#include <algorithm>
#include <cstdint>

namespace {

constexpr int kPanel = 64, kLanes = 16, kParts = kPanel / kLanes;
constexpr int kMostRows = 16;
constexpr int kGroupRows = 6;  // their sums fill the registers
constexpr int64_t kBlock = 32;  // inputs whose weights stay in the first-level cache while every group reads them

typedef float Vec __attribute__((vector_size(4 * kLanes), aligned(4), may_alias));

template <int kRows, int kFetches>
void accumulate(const Vec* weights, const Vec* ahead, const float* states, int64_t inputs, int64_t count, Vec* totals) {
    Vec sums[kRows * kParts];
#pragma GCC unroll 24
    for (int at = 0; at < kRows * kParts; ++at) sums[at] = totals[at];
    for (int64_t input = 0; input < count; ++input) {
        for (int line = 0; line < kFetches; ++line) __builtin_prefetch(ahead + input * kFetches + line);
#pragma GCC unroll 24
        for (int at = 0; at < kRows * kParts; ++at) {
            sums[at] += states[at / kParts * inputs + input] * weights[input * kParts + at % kParts];
        }
    }
#pragma GCC unroll 24
    for (int at = 0; at < kRows * kParts; ++at) totals[at] = sums[at];
}

template <int kFetches>
constexpr decltype(&accumulate<1, 1>) kByRows[] = {
    accumulate<1, kFetches>, accumulate<2, kFetches>, accumulate<3, kFetches>,
    accumulate<4, kFetches>, accumulate<5, kFetches>, accumulate<6, kFetches>,
};

}  // namespace

// `held_inputs` is a panel's length, with oneDNN's padding. At most kMostRows rows.
extern "C" void linear(const float* states, const float* packed, float* output, int64_t rows, int64_t inputs,
                       int64_t held_inputs, int64_t outputs, int64_t threads) {
    const int groups = (rows + kGroupRows - 1) / kGroupRows;
    const auto* by_rows = groups == 1 ? kByRows<kParts> : kByRows<kParts / 2>;
#pragma omp parallel for schedule(static) num_threads(threads)
    for (int64_t first = 0; first < outputs; first += kPanel) {
        Vec totals[kMostRows * kParts];
        std::fill_n(totals, rows * kParts, Vec{});
        for (int64_t start = 0; start < inputs; start += kBlock) {
            const Vec* weights = reinterpret_cast<const Vec*>(packed + first * held_inputs + start * kPanel);
            for (int group = 0; group < groups; ++group) {
                const int64_t row = rows * group / groups, stop = rows * (group + 1) / groups;
                const Vec* ahead = weights + kBlock * kParts + group * kBlock * kParts / groups;
                by_rows[stop - row - 1](weights, ahead, states + row * inputs + start, inputs,
                                        std::min(kBlock, inputs - start), totals + row * kParts);
            }
        }
        for (int64_t row = 0; row < rows; ++row) {
            std::copy_n(reinterpret_cast<const float*>(totals + row * kParts), std::min<int64_t>(kPanel, outputs - first),
                        output + row * outputs + first);
        }
    }
}
