// What the matrix products need beyond plain vectors, for AVX-512 and for AVX2.
#pragma once

#include <immintrin.h>

#include "vectors.h"

inline Vec widen(const float* at) { return *reinterpret_cast<const Vec*>(at); }

#if defined(__AVX512F__)
inline float sum_of(Vec lanes) { return _mm512_reduce_add_ps(lanes); }
inline __m256i halves(const void* at) { return _mm256_loadu_si256(static_cast<const __m256i*>(at)); }
inline Vec widen(const Float16* at) { return _mm512_cvtph_ps(halves(at)); }
inline Vec widen(const BFloat16* at) { return (Vec)_mm512_slli_epi32(_mm512_cvtepu16_epi32(halves(at)), 16); }
#else
inline float sum_of(Vec lanes) {
    __m128 sums = _mm256_castps256_ps128(lanes) + _mm256_extractf128_ps(lanes, 1);
    sums += _mm_movehl_ps(sums, sums);
    return sums[0] + sums[1];
}
inline __m128i halves(const void* at) { return _mm_loadu_si128(static_cast<const __m128i*>(at)); }
inline Vec widen(const Float16* at) { return _mm256_cvtph_ps(halves(at)); }
inline Vec widen(const BFloat16* at) { return (Vec)_mm256_slli_epi32(_mm256_cvtepu16_epi32(halves(at)), 16); }
#endif
