// The widest float32 vectors that the processor has.
#pragma once

#include <cstdint>
#include <initializer_list>

#if defined(__AVX512F__)
constexpr int kLanes = 16;
#elif defined(__AVX__)
constexpr int kLanes = 8;
#else
constexpr int kLanes = 4;
#endif

typedef float Vec __attribute__((vector_size(4 * kLanes), aligned(4), may_alias));
typedef int32_t IntVec __attribute__((vector_size(4 * kLanes)));

// exp(x) for x <= 0, as 2^n times a Taylor series in the remainder.
inline Vec exp_nonpositive(Vec x) {
    const Vec bounded = x < -87.0f ? Vec{} - 87.0f : x;
    const IntVec n = __builtin_convertvector(bounded * 1.44269504f - 0.5f, IntVec);
    const Vec whole = __builtin_convertvector(n, Vec);
    const Vec r = bounded - whole * 0.693359375f + whole * 2.12194440e-4f;  // ln 2, in two parts
    Vec series = Vec{} + 1.0f / 5040;
    for (float term : {1.0f / 720, 1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1.0f, 1.0f}) series = series * r + term;
    return x < -87.0f ? Vec{} : series * (Vec)((n + 127) << 23);
}
