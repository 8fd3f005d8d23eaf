// The primitives of simd_128.h, in AVX2 or AVX-512.
#pragma once

#include <immintrin.h>

#include "vectors.h"

inline __m128i load_128(const void* at) { return _mm_loadu_si128(static_cast<const __m128i*>(at)); }

#if defined(__AVX512F__)
inline __m256 folded(Vec lanes) { return _mm512_castps512_ps256(lanes) + _mm512_extractf32x8_ps(lanes, 1); }
inline __m256i halves(const void* at) { return _mm256_loadu_si256(static_cast<const __m256i*>(at)); }
inline Vec widen(const Float16* at) { return _mm512_cvtph_ps(halves(at)); }
inline Vec widen(const BFloat16* at) { return (Vec)_mm512_slli_epi32(_mm512_cvtepu16_epi32(halves(at)), 16); }
inline Vec widen(const int8_t* at) { return _mm512_cvtepi32_ps(_mm512_cvtepi8_epi32(load_128(at))); }
inline IntVec int8_to_int16(const void* at) { return (IntVec)_mm512_cvtepi8_epi16(halves(at)); }

inline IntVec look_up(const ByteTable& table, IntVec indices) {
    return (IntVec)_mm512_shuffle_epi8(_mm512_broadcast_i32x4(load_128(&table)), (__m512i)indices);
}

inline void interleave_bytes(IntVec low, IntVec high, IntVec* two) {
    two[0] = (IntVec)_mm512_unpacklo_epi8((__m512i)low, (__m512i)high);
    two[1] = (IntVec)_mm512_unpackhi_epi8((__m512i)low, (__m512i)high);
}

inline IntVec dot_int16(IntVec a, IntVec b, IntVec sum) {
#if defined(__AVX512VNNI__)
    asm("vpdpwssd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
    return sum;
#else
    return sum + (IntVec)_mm512_madd_epi16((__m512i)a, (__m512i)b);
#endif
}
#else
inline __m256 folded(Vec lanes) { return lanes; }
inline Vec widen(const Float16* at) { return _mm256_cvtph_ps(load_128(at)); }
inline Vec widen(const int8_t* at) { return _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_loadl_epi64((const __m128i*)at))); }
inline IntVec int8_to_int16(const void* at) { return (IntVec)_mm256_cvtepi8_epi16(load_128(at)); }

// One shuffle of a broadcast load, where extending and shifting would take two operations.
constexpr IntVec kToHighHalves = {0x01008080, 0x03028080, 0x05048080, 0x07068080, 0x09088080, 0x0b0a8080, 0x0d0c8080, 0x0f0e8080};
inline Vec widen(const BFloat16* at) {
    return (Vec)_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(load_128(at)), (__m256i)kToHighHalves);
}

inline IntVec look_up(const ByteTable& table, IntVec indices) {
    return (IntVec)_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(load_128(&table)), (__m256i)indices);
}

inline void interleave_bytes(IntVec low, IntVec high, IntVec* two) {
    two[0] = (IntVec)_mm256_unpacklo_epi8((__m256i)low, (__m256i)high);
    two[1] = (IntVec)_mm256_unpackhi_epi8((__m256i)low, (__m256i)high);
}

inline IntVec dot_int16(IntVec a, IntVec b, IntVec sum) {
    // In assembly for the same reason as multiply_add.
    asm("vpaddd %1, %0, %0" : "+x"(sum) : "x"(_mm256_madd_epi16((__m256i)a, (__m256i)b)));
    return sum;
}
#endif

inline void store_sums(Vec a, Vec b, Vec c, Vec d, float* four) {
    const __m256 sums = _mm256_hadd_ps(_mm256_hadd_ps(folded(a), folded(b)), _mm256_hadd_ps(folded(c), folded(d)));
    _mm_storeu_ps(four, _mm256_castps256_ps128(sums) + _mm256_extractf128_ps(sums, 1));
}
