// Float32 steps that torch would take several operations for. In decoding they cost their calls, not their arithmetic.
#pragma once

#include <cmath>
#include <cstdint>

constexpr int64_t kFewRows = 32;  // not worth waking a second thread for

inline void normalise(const float* states, const float* weight, float* output, int64_t rows, int64_t size,
                      int64_t threads, double epsilon) {
#pragma omp parallel for num_threads(threads) if (rows > kFewRows)
    for (int64_t row = 0; row < rows; ++row) {
        const float* state = states + row * size;
        float squares = 0;
#pragma omp simd reduction(+ : squares)
        for (int64_t at = 0; at < size; ++at) squares += state[at] * state[at];
        const float scale = 1 / std::sqrt(squares / size + float(epsilon));
        for (int64_t at = 0; at < size; ++at) output[row * size + at] = state[at] * scale * weight[at];
    }
}

// Rotary encoding, in place, of the first `heads` heads in each row. A channel pairs with the one half a head later.
inline void rotate(float* states, const float* cosines, const float* sines, int64_t rows, int64_t row_size,
                   int64_t heads, int64_t head_size, int64_t threads) {
    const int64_t half = head_size / 2;
#pragma omp parallel for num_threads(threads) if (rows > kFewRows)
    for (int64_t row = 0; row < rows; ++row) {
        const float *cosine = cosines + row * head_size, *sine = sines + row * head_size;
        for (int64_t head = 0; head < heads; ++head) {
            float* own = states + row * row_size + head * head_size;
#pragma omp simd
            for (int64_t at = 0; at < half; ++at) {
                const float first = own[at], second = own[half + at];
                own[at] = first * cosine[at] - second * sine[at];
                own[half + at] = second * cosine[half + at] + first * sine[half + at];
            }
        }
    }
}

// `output` may be either input.
inline void add_scaled(const float* residual, const float* change, float factor, float* output, int64_t rows,
                       int64_t size, int64_t threads) {
#pragma omp parallel for simd num_threads(threads) if (parallel : rows > kFewRows)
    for (int64_t at = 0; at < rows * size; ++at) output[at] = residual[at] + change[at] * factor;
}
