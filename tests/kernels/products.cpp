// Prints the products of seeded states and weights of every type, so that builds for two processors can be compared.
#include <cstdio>
#include <random>

#include "matrix.h"

constexpr int64_t kRows = 7;
constexpr int64_t kInputs = 2 * kCodeBlock;
std::mt19937 random_bits(0);

float random_float() { return int(random_bits() % 2001) / 1000.0f - 1; }

template <typename Weight>
void print_product(Matrix::Type type, const std::vector<Weight>& weights) {
    std::vector<float> states(kRows * kInputs);
    std::vector<float> output(kRows * kPanel);
    for (float& state : states) state = random_float();
    Matrix{weights.data(), nullptr, type, kInputs, kPanel, false}.multiply(states.data(), output.data(), kRows, 1);
    for (float number : output) std::printf("%.9g\n", number);
}

template <typename Weight, typename Make>
std::vector<Weight> filled(const Make& make) {
    std::vector<Weight> weights(kInputs * kPanel);
    for (Weight& weight : weights) weight = make();
    return weights;
}

template <typename Code>
std::vector<CodeBlock<Code>> code_blocks(float scale) {
    std::vector<CodeBlock<Code>> blocks(kInputs / kCodeBlock);
    for (auto& block : blocks) {
        for (float& own : block.scales) own = scale * random_float();
        auto* codes = reinterpret_cast<int8_t*>(block.steps);
        for (size_t at = 0; at < sizeof block.steps; ++at) codes[at] = int(random_bits() % 255) - 127;
    }
    return blocks;
}

int main() {
    print_product(Matrix::kFloat32, filled<float>(random_float));
    print_product(Matrix::kBFloat16, filled<BFloat16>([] { return to_bfloat16(random_float()); }));
    print_product(Matrix::kFloat16, filled<Float16>([] { return Float16{uint16_t(random_bits() & 0xbfff)}; }));
    print_product(Matrix::kInt8, code_blocks<Int8>(0.01f));
    print_product(Matrix::kNf4, code_blocks<Nf4>(1));
    // Only the experts widen int8 codes to floats.
    const int8_t codes[kLanes] = {-127, -1, 0, 127};
    for (int lane = 0; lane < kLanes; ++lane) std::printf("%g\n", widen(codes)[lane]);
}
