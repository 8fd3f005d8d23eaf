// Weights in 8 or 4 bits. harness/engine/model/codes.py describes them.
#pragma once

#include <type_traits>

#include "codes.h"
#include "x86.h"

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

#if defined(__AVX512F__)
inline Vec widen(const Int8* at) { return _mm512_cvtepi32_ps(_mm512_cvtepi8_epi32(_mm_loadu_si128((const __m128i*)at))); }
inline Vec nf4_levels(IntVec codes) { return _mm512_permutexvar_ps((__m512i)codes, widen(kNf4Levels)); }
#else
inline Vec widen(const Int8* at) { return _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_loadl_epi64((const __m128i*)at))); }
inline Vec nf4_levels(IntVec codes) {
    const Vec low = _mm256_permutevar8x32_ps(widen(kNf4Levels), (__m256i)codes);
    return _mm256_blendv_ps(low, _mm256_permutevar8x32_ps(widen(kNf4Levels + 8), (__m256i)codes), (__m256)(codes << 28));
}
#endif

// One vector of the levels of a run of kCodeBlock codes.
inline Vec levels(const Int8* run, int part) { return widen(run + part * kLanes); }
inline Vec levels(const Nf4* run, int part) {
    constexpr int kHalf = kCodeParts / 2;
    return nf4_levels(bytes_at(&run->two_codes + part % kHalf * kLanes) >> (part / kHalf * 4));
}
