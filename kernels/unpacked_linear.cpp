// A float32 linear layer on weights as a checkpoint holds them, [outputs, inputs], for AVX-512.
//
// oneDNN would repack them at every call, which costs more than multiplying an expert's few rows.
#include <immintrin.h>

#include <cstdint>

namespace {

constexpr int kLanes = 16;
constexpr int kOutputs = 4, kGroupRows = 6;  // their sums fill the registers

// Meanwhile it fetches the weights of `fetches` outputs, from `ahead`.
template <int kRows>
void multiply(const float* states, const float* weights, float* output, int64_t inputs, int64_t outputs,
              const float* ahead, int64_t fetches) {
    __m512 sums[kRows * kOutputs] = {};
    for (int64_t input = 0; input < inputs; input += kLanes) {
        for (int64_t next = 0; next < fetches; ++next) __builtin_prefetch(ahead + next * inputs + input, 0, 2);
#pragma GCC unroll 24
        for (int at = 0; at < kRows * kOutputs; ++at) {
            sums[at] = _mm512_fmadd_ps(_mm512_loadu_ps(states + at / kOutputs * inputs + input),
                                       _mm512_loadu_ps(weights + at % kOutputs * inputs + input), sums[at]);
        }
    }
#pragma GCC unroll 24
    for (int at = 0; at < kRows * kOutputs; ++at) {
        output[at / kOutputs * outputs + at % kOutputs] = _mm512_reduce_add_ps(sums[at]);
    }
}

constexpr decltype(&multiply<1>) kByRows[] = {multiply<1>, multiply<2>, multiply<3>,
                                              multiply<4>, multiply<5>, multiply<6>};

}  // namespace

// `inputs` is a multiple of kLanes, and `outputs` of kOutputs. A row's result does not depend on the other rows.
extern "C" void linear(const float* states, const float* weights, float* output, int64_t rows, int64_t inputs,
                       int64_t outputs, int64_t threads) {
    const int64_t groups = (rows + kGroupRows - 1) / kGroupRows;
#pragma omp parallel for schedule(static) num_threads(threads)
    for (int64_t first = 0; first < outputs; first += kOutputs) {
        for (int64_t group = 0; group < groups; ++group) {
            const int64_t row = rows * group / groups, stop = rows * (group + 1) / groups;
            // The groups share out the fetching of the next outputs' weights.
            const int64_t fetched = kOutputs * group / groups, fetches = kOutputs * (group + 1) / groups - fetched;
            kByRows[stop - row - 1](states + row * inputs, weights + first * inputs, output + row * outputs + first,
                                    inputs, outputs, weights + (first + kOutputs + fetched) * inputs, fetches);
        }
    }
}
