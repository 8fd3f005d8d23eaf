// CacheGen's synthesis in float32, skipping the components that were rounded to zero, as most are.
#include <algorithm>
#include <cstdint>
#include <memory>

#include "vectors.h"

namespace {

constexpr int64_t kTile = 64, kParts = kTile / kLanes;  // channels
constexpr int64_t kBlock = 96;                          // components whose tile of axes stays in the first-level cache
constexpr int64_t kTokens = 64;                         // whose terms and sums stay in the second-level cache

struct Term {
    float value;
    int32_t offset;  // of its component's axis within a tile
};

// `ends` says where the terms stop, for each block and within that each token.
void gather_terms(const float* components, int64_t tokens, int64_t kept, Term* terms, int32_t* ends) {
    int32_t count = 0;
    for (int64_t start = 0; start < kept; start += kBlock) {
        for (int64_t token = 0; token < tokens; ++token, *ends++ = count) {
            for (int64_t at = start; at < std::min(start + kBlock, kept); ++at) {
                terms[count] = {components[token * kept + at], int32_t(at * kTile)};
                count += components[token * kept + at] != 0;
            }
        }
    }
}

void add_terms(const Term* first, const Term* stop, const float* axes, Vec* totals) {
    Vec sums[kParts];
#pragma GCC unroll 16
    for (int part = 0; part < kParts; ++part) sums[part] = totals[part];
    for (const Term* term = first; term < stop; ++term) {
        const Vec* axis = reinterpret_cast<const Vec*>(axes + term->offset);
#pragma GCC unroll 16
        for (int part = 0; part < kParts; ++part) sums[part] += term->value * axis[part];
    }
#pragma GCC unroll 16
    for (int part = 0; part < kParts; ++part) totals[part] = sums[part];
}

}  // namespace

// `components` is [tokens, kept], `axes` is [tiles, all components, kTile], and `channels` is [tokens, tiles, kTile].
extern "C" void sparse_product(const float* components, const float* axes, float* channels, int64_t tokens, int64_t kept,
                               int64_t all_components, int64_t tiles, int64_t threads) {
    const int64_t blocks = (kept + kBlock - 1) / kBlock;
#pragma omp parallel num_threads(threads)
    {
        const std::unique_ptr<Term[]> terms(new Term[kTokens * kept + 1]);
        const std::unique_ptr<int32_t[]> ends(new int32_t[kTokens * blocks + 1]());
#pragma omp for schedule(dynamic)
        for (int64_t top = 0; top < tokens; top += kTokens) {
            const int64_t count = std::min(kTokens, tokens - top);
            gather_terms(components + top * kept, count, kept, terms.get(), &ends[1]);
            for (int64_t tile = 0; tile < tiles; ++tile) {
                alignas(64) Vec totals[kTokens * kParts] = {};
                for (int64_t run = 0; run < blocks * count; ++run) {
                    add_terms(&terms[ends[run]], &terms[ends[run + 1]], axes + tile * all_components * kTile,
                              totals + run % count * kParts);
                }
                for (int64_t token = 0; token < count; ++token) {
                    std::memcpy(channels + ((top + token) * tiles + tile) * kTile, totals + token * kParts, 4 * kTile);
                }
            }
        }
    }
}
