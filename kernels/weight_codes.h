// Weights in 8 or 4 bits. harness/engine/model/codes.py describes them.
#pragma once

#include <type_traits>

#include "simd.h"

struct Int8 { int8_t code; };
struct Nf4 { uint8_t two_codes; };

constexpr int kCodeBlock = 64, kCodeParts = kCodeBlock / kLanes;
template <typename Weight>
constexpr bool kIsCode = std::is_same_v<Weight, Int8> || std::is_same_v<Weight, Nf4>;
template <typename Weight>
constexpr int kPerItem = std::is_same_v<Weight, Nf4> ? 2 : 1;

constexpr float kNf4Levels[16] = {
    -1.0f, -0.6961928009986877f, -0.5250730514526367f, -0.39491748809814453f, -0.28444138169288635f,
    -0.18477343022823334f, -0.09105003625154495f, 0.0f, 0.07958029955625534f, 0.16093020141124725f,
    0.24611230194568634f, 0.33791524171829224f, 0.44070982933044434f, 0.5626170039176941f, 0.7229568362236023f, 1.0f,
};

// The levels of one block, whose 32 bytes hold its first 32 codes in their low halves.
#if defined(__AVX512F__)
inline void block_levels(const Nf4* block, Vec* levels) {
    for (int part = 0; part < kCodeParts; ++part) {
        const IntVec bytes = (IntVec)_mm512_cvtepu8_epi32(load_128(block + part % 2 * kLanes));
        levels[part] = _mm512_permutexvar_ps((__m512i)(bytes >> part / 2 * 4), widen(kNf4Levels));
    }
}
#elif defined(HAS_AVX2)
// Byte k of each level's float32.
static const struct Nf4Bytes {
    ByteTable tables[4];
    Nf4Bytes() {
        for (int at = 0; at < 64; ++at) tables[at / 16].bytes[at % 16] = to_bits(kNf4Levels[at % 16]) >> at / 16 * 8;
    }
} kNf4Bytes;

// The levels are put together from their bytes, since permutes across 128 bits are slow on AMD's processors.
inline void block_levels(const Nf4* block, Vec* levels) {
    constexpr IntVec kUndoInterleaving = {0, 2, 4, 6, 1, 3, 5, 7};
    const IntVec bytes = (IntVec)_mm256_permutevar8x32_ps(widen(reinterpret_cast<const float*>(block)), (__m256i)kUndoInterleaving);
    for (int half = 0; half < 2; ++half) {
        const IntVec codes = bytes >> 4 * half & 0x0f0f0f0f;
        IntVec low[2], high[2];
        interleave_bytes(look_up(kNf4Bytes.tables[0], codes), look_up(kNf4Bytes.tables[1], codes), low);
        interleave_bytes(look_up(kNf4Bytes.tables[2], codes), look_up(kNf4Bytes.tables[3], codes), high);
        for (int at = 0; at < 2; ++at) {
            *levels++ = (Vec)_mm256_unpacklo_epi16((__m256i)low[at], (__m256i)high[at]);
            *levels++ = (Vec)_mm256_unpackhi_epi16((__m256i)low[at], (__m256i)high[at]);
        }
    }
}
#else
inline void block_levels(const Nf4* block, Vec* levels) {
    float* const numbers = reinterpret_cast<float*>(levels);
    for (int at = 0; at < kCodeBlock / 2; ++at) {
        numbers[at] = kNf4Levels[block[at].two_codes & 15];
        numbers[kCodeBlock / 2 + at] = kNf4Levels[block[at].two_codes >> 4];
    }
}
#endif

inline void block_levels(const Int8* block, Vec* levels) {
    for (int part = 0; part < kCodeParts; ++part) levels[part] = widen(&block[part * kLanes].code);
}
