// Float32 linear layers on weights as a checkpoint holds them, [outputs, inputs].
//
// oneDNN would repack them at every call, which costs more than multiplying an expert's few rows.
#include <cstdint>
#include <memory>

#include "x86.h"

namespace {

constexpr int kOutputs = 4, kGroupRows = kSums / kOutputs;

// Meanwhile it fetches the weights of `fetches` outputs, from `ahead`.
template <int kRows>
void multiply(const float* states, const float* weights, float* output, int64_t inputs, int64_t outputs,
              const float* ahead, int64_t fetches) {
    Vec sums[kRows * kOutputs] = {};
    for (int64_t input = 0; input < inputs; input += kLanes) {
        for (int64_t next = 0; next < fetches; ++next) __builtin_prefetch(ahead + next * inputs + input, 0, 2);
#pragma GCC unroll 24
        for (int at = 0; at < kRows * kOutputs; ++at) {
            sums[at] = multiply_add(widen(states + at % kRows * inputs + input),
                                    widen(weights + at / kRows * inputs + input), sums[at]);
        }
    }
#pragma GCC unroll 24
    for (int at = 0; at < kRows * kOutputs; ++at) {
        output[at % kRows * outputs + at / kRows] = sum_of(sums[at]);
    }
}

constexpr decltype(&multiply<1>) kByRows[] = {multiply<1>, multiply<2>, multiply<3>,
                                              multiply<4>, multiply<5>, multiply<6>};

// By the threads of the enclosing team. `inputs` is a multiple of kLanes, and `outputs` of kOutputs.
void project(const float* states, const float* weights, float* output, int64_t rows, int64_t inputs, int64_t outputs) {
    const int64_t groups = (rows + kGroupRows - 1) / kGroupRows;
#pragma omp for schedule(guided, 4)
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

}  // namespace

// In both, a row's result does not depend on the other rows.
extern "C" void linear(const float* states, const float* weights, float* output, int64_t rows, int64_t inputs,
                       int64_t outputs, int64_t threads) {
#pragma omp parallel num_threads(threads)
    project(states, weights, output, rows, inputs, outputs);
}

// A whole expert: down(silu(gate(states)) * up(states)).
extern "C" void swiglu(const float* states, const float* gate_up, const float* down, float* output, int64_t rows,
                       int64_t size, int64_t width, int64_t threads) {
    const std::unique_ptr<float[]> both(new float[rows * 2 * width]), gated(new float[rows * width]);
#pragma omp parallel num_threads(threads)
    {
        project(states, gate_up, both.get(), rows, size, 2 * width);
#pragma omp for schedule(static) collapse(2)
        for (int64_t row = 0; row < rows; ++row) {
            for (int64_t at = 0; at < width; at += kLanes) {
                const Vec gate = widen(&both[row * 2 * width + at]);
                const Vec up = widen(&both[(row * 2 + 1) * width + at]);
                const Vec small = exp_nonpositive(gate < 0 ? gate : -gate);
                *(Vec*)&gated[row * width + at] = (gate < 0 ? gate * small : gate) / (1 + small) * up;
            }
        }
        project(gated.get(), down, output, rows, width, size);
    }
}
