// The matrix products' primitives from 128-bit instructions: NEON, or SSE4.1 on x86 without AVX2.
#pragma once

#include "vectors.h"

typedef int32_t Part __attribute__((vector_size(16)));  // 128 bits of a vector, whatever they hold

#if defined(__aarch64__)
#include <arm_neon.h>

namespace part {
inline Part from_bfloat16(const void* at) { return (Part)vshll_n_u16(vld1_u16((const uint16_t*)at), 16); }
inline Part from_float16(const void* at) { return (Part)vcvt_f32_f16((float16x4_t)vld1_u16((const uint16_t*)at)); }
inline Part int8_to_int16(const void* at) { return (Part)vmovl_s8(vld1_s8((const int8_t*)at)); }
inline Part int8_to_int32(int32_t bytes) { return (Part)vmovl_s16(vget_low_s16(vmovl_s8((int8x8_t)vdup_n_s32(bytes)))); }
inline Part look_up(const ByteTable& table, Part indices) { return (Part)vqtbl1q_u8(vld1q_u8(table.bytes), (uint8x16_t)indices); }
inline Part interleave_low(Part a, Part b) { return (Part)vzip1q_u8((uint8x16_t)a, (uint8x16_t)b); }
inline Part interleave_high(Part a, Part b) { return (Part)vzip2q_u8((uint8x16_t)a, (uint8x16_t)b); }

inline Part dot_int16(Part a, Part b) {
    const int32x4_t low = vmull_s16(vget_low_s16((int16x8_t)a), vget_low_s16((int16x8_t)b));
    return (Part)vpaddq_s32(low, vmull_high_s16((int16x8_t)a, (int16x8_t)b));
}
}  // namespace part
#elif defined(__SSE4_1__)
#include <immintrin.h>

namespace part {
inline __m128i load_64(const void* at) { return _mm_loadl_epi64((const __m128i*)at); }
inline Part from_bfloat16(const void* at) { return (Part)_mm_unpacklo_epi16(_mm_setzero_si128(), load_64(at)); }
inline Part int8_to_int16(const void* at) { return (Part)_mm_cvtepi8_epi16(load_64(at)); }
inline Part int8_to_int32(int32_t bytes) { return (Part)_mm_cvtepi8_epi32(_mm_cvtsi32_si128(bytes)); }
inline Part look_up(const ByteTable& table, Part indices) { return (Part)_mm_shuffle_epi8(*(const __m128i*)&table, (__m128i)indices); }
inline Part interleave_low(Part a, Part b) { return (Part)_mm_unpacklo_epi8((__m128i)a, (__m128i)b); }
inline Part interleave_high(Part a, Part b) { return (Part)_mm_unpackhi_epi8((__m128i)a, (__m128i)b); }
inline Part dot_int16(Part a, Part b) { return (Part)_mm_madd_epi16((__m128i)a, (__m128i)b); }

// As `to_float`, since these processors may lack F16C.
inline Part from_float16(const void* at) {
    const Part bits = (Part)_mm_cvtepi16_epi32(load_64(at));
    const Part size = bits & 0x7fff;
    const Part normal = (size << 13) + 0x38000000 + ((size >= 0x7c00) & 0x38000000);
    const Part subnormal = (Part)(_mm_cvtepi32_ps((__m128i)size) * 0x1p-24f);
    return (size < 0x400 ? subnormal : normal) | (bits & INT32_MIN);
}
}  // namespace part
#else
#error "the kernels need NEON or SSE4.1"
#endif

// AVX has floats in 256 bits, but integers only in 128. So a vector is put together from make(0) and make(1).
#if defined(__AVX__)
template <typename Make>
inline IntVec by_parts(const Make& make) { return (IntVec)_mm256_set_m128i((__m128i)make(1), (__m128i)make(0)); }
inline Part part_of(IntVec lanes, int index) {
    return (Part)(index ? _mm256_extractf128_si256((__m256i)lanes, 1) : _mm256_castsi256_si128((__m256i)lanes));
}
#else
template <typename Make>
inline IntVec by_parts(const Make& make) { return make(0); }
inline Part part_of(IntVec lanes, int) { return lanes; }
#endif

inline Vec widen(const BFloat16* at) { return (Vec)by_parts([=](int index) { return part::from_bfloat16(at + 4 * index); }); }
inline Vec widen(const Float16* at) { return (Vec)by_parts([=](int index) { return part::from_float16(at + 4 * index); }); }

inline Vec widen(const int8_t* at) {
    int32_t words[kLanes / 4];
    std::memcpy(words, at, sizeof words);
    return __builtin_convertvector(by_parts([&](int index) { return part::int8_to_int32(words[index]); }), Vec);
}

inline IntVec int8_to_int16(const void* at) {
    return by_parts([=](int index) { return part::int8_to_int16(static_cast<const int8_t*>(at) + 8 * index); });
}

// Each byte of `indices` is below 16.
inline IntVec look_up(const ByteTable& table, IntVec indices) {
    return by_parts([&](int index) { return part::look_up(table, part_of(indices, index)); });
}

// Within each 128 bits, the first eight bytes of `low` and `high` go to two[0], and the others to two[1].
inline void interleave_bytes(IntVec low, IntVec high, IntVec* two) {
    two[0] = by_parts([&](int index) { return part::interleave_low(part_of(low, index), part_of(high, index)); });
    two[1] = by_parts([&](int index) { return part::interleave_high(part_of(low, index), part_of(high, index)); });
}

// Each lane holds two 16-bit integers. Adds their two products to the lane's sum.
inline IntVec dot_int16(IntVec a, IntVec b, IntVec sum) {
    return by_parts([&](int index) { return part_of(sum, index) + part::dot_int16(part_of(a, index), part_of(b, index)); });
}

// The sum of each vector's lanes.
inline void store_sums(Vec a, Vec b, Vec c, Vec d, float* four) {
    for (const Vec lanes : {a, b, c, d}) {
        float sum = 0;
        for (int lane = 0; lane < kLanes; ++lane) sum += lanes[lane];
        *four++ = sum;
    }
}
