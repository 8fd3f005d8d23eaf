// What the matrix products need beyond plain vectors.
#pragma once

#include <cmath>
#include <new>
#include <type_traits>

#if defined(__AVX2__) && defined(__F16C__)
#define HAS_AVX2
#include "simd_avx2.h"
#else
#include "simd_128.h"
#endif

constexpr int kCacheLine = 64;

// The weights of two adjacent inputs, which one lane multiplies and adds up.
struct BFloat16Pair { uint16_t bits[2]; };
struct Int16Pair { int16_t values[2]; };

constexpr int64_t ceil_div(int64_t count, int64_t size) { return (count + size - 1) / size; }

// Calls body(value) with a value from 1 to kMax as a compile-time constant.
template <int kMax, typename Body>
__attribute__((always_inline)) inline void with_constant(int64_t value, const Body& body) {
    if constexpr (kMax > 1) {
        if (value < kMax) return with_constant<kMax - 1>(value, body);
    }
    body(std::integral_constant<int, kMax>());
}

inline Vec widen(const float* at) { return *reinterpret_cast<const Vec*>(at); }

// One word of states, repeated, by a vector of weights.
template <typename Weight>
inline Vec multiply_add(const float* state, const Weight* weights, Vec sum) {
    return multiply_add(repeated(*state), widen(weights), sum);
}

inline IntVec repeated_word(const void* word) {
    int32_t bits;
    std::memcpy(&bits, word, sizeof bits);
    return IntVec{} + bits;
}

inline IntVec multiply_add(const float* word, const Int16Pair* weights, IntVec sum) {
    return dot_int16(repeated_word(word), (IntVec)widen(reinterpret_cast<const float*>(weights)), sum);
}

#if defined(__AVX512BF16__)
inline Vec dot_bfloat16(Vec a, Vec b, Vec sum) {
    asm("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
    return sum;
}

inline Vec multiply_add(const float* word, const BFloat16Pair* weights, Vec sum) {
    return dot_bfloat16((Vec)repeated_word(word), widen(reinterpret_cast<const float*>(weights)), sum);
}
#endif

// Weights in the form that the products read fastest: in `buffer`, or where they are.
template <typename Weight>
inline const auto* widen_block(const Weight* weights, int64_t count, Vec* buffer) {
    if constexpr (sizeof(Weight) == 4) {
        return weights;
    } else {
        for (int64_t at = 0; at < count / kLanes; ++at) buffer[at] = widen(weights + at * kLanes);
        return reinterpret_cast<const float*>(buffer);
    }
}

inline void narrow(const float* numbers, int64_t count, BFloat16* output) {
    for (int64_t at = 0; at < count; ++at) output[at].bits = to_bfloat16(numbers[at]).bits;
}

// `output` may be `numbers`.
inline void round_to_bfloat16(const float* numbers, int64_t count, float* output) {
#pragma omp simd
    for (int64_t at = 0; at < count; ++at) output[at] = to_float(to_bfloat16(numbers[at]));
}

// silu(gate) * up, from a row that holds `width` gates and then as many ups.
inline void swiglu(const float* gate_up, int64_t width, float* gated) {
    const float* up = gate_up + width;
    int64_t at = 0;
    for (; at + kLanes <= width; at += kLanes) {
        const Vec gates = widen(gate_up + at);
        const Vec small = exp_nonpositive(gates < 0 ? gates : -gates);
        *reinterpret_cast<Vec*>(gated + at) = (gates < 0 ? gates * small : gates) / (1 + small) * widen(up + at);
    }
    for (; at < width; ++at) gated[at] = gate_up[at] / (1 + std::exp(-gate_up[at])) * up[at];
}

// Scratch memory in which no vector straddles two cache lines.
struct AlignedFloats {
    float* const data;
    explicit AlignedFloats(int64_t count) : data(static_cast<float*>(operator new(4 * count, std::align_val_t{64}))) {}
    AlignedFloats(const AlignedFloats&) = delete;
    ~AlignedFloats() { operator delete(data, std::align_val_t{64}); }
};
