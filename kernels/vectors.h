// The widest float32 vectors that the processor has.
#pragma once

#include <cstdint>
#include <cstring>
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

constexpr int kSums = kLanes == 16 ? 24 : 12;  // running sums that the registers hold, beside their operands

struct BFloat16 { uint16_t bits; };
struct Float16 { uint16_t bits; };
struct alignas(16) ByteTable { uint8_t bytes[16]; };

inline float from_bits(uint32_t bits) {
    float number;
    std::memcpy(&number, &bits, sizeof number);
    return number;
}

inline uint32_t to_bits(float number) {
    uint32_t bits;
    std::memcpy(&bits, &number, sizeof bits);
    return bits;
}

// To the nearest, ties to even, as torch does.
inline BFloat16 to_bfloat16(float number) {
    const uint32_t bits = to_bits(number);
    return {uint16_t(number != number ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16)};
}

inline float to_float(float number) { return number; }
inline float to_float(BFloat16 number) { return from_bits(uint32_t(number.bits) << 16); }

// Without branches, so that the compiler can widen whole vectors.
inline float to_float(Float16 number) {
    const uint32_t size = number.bits & 0x7fffu;
    const float normal = from_bits((size << 13) + (size >= 0x7c00 ? 0x70000000u : 0x38000000u));
    const float magnitude = size < 0x400 ? float(int32_t(size)) * 0x1p-24f : normal;
    return number.bits & 0x8000 ? -magnitude : magnitude;
}

inline Vec repeated(float value) { return value - Vec{}; }

inline Vec multiply_add(Vec a, Vec b, Vec sum) {
#if defined(__FMA__)
    // Given the intrinsic, GCC keeps two copies of each running sum, and spills them.
    asm("vfmadd231ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
    return sum;
#else
    return a * b + sum;
#endif
}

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

inline Vec tanh_of(Vec x) {
    const Vec falling = exp_nonpositive(x < 0 ? 2 * x : -2 * x), size = (1 - falling) / (1 + falling);
    return x < 0 ? -size : size;
}
