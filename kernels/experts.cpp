// Experts with float32 sums, on weights as a checkpoint holds them: [outputs, inputs], in 16 or 32 bits or as codes.
//
// They are never repacked, so resident and cached experts run alike. A row's result does not depend on the other rows.
#include <algorithm>
#include <cstdint>
#include <vector>

#include "experts_call.h"
#include "parallel.h"
#include "weight_codes.h"
#include "simd.h"

namespace {

constexpr int kOutputs = 4;
constexpr int kGroupRows = kSums / kOutputs;
constexpr int64_t kBlockOutputs = 32;  // one task: their weights stay in the L2 cache while every row reads them
constexpr int64_t kRoundRows = 192;
constexpr int64_t kPadding = 48;  // between rows of states, which would otherwise share the L1 cache's sets

// One vector of a row's states by one vector of an output's weights.
template <typename Weight>
inline Vec dot(Vec states, const Weight* weights, Vec sum) { return multiply_add(states, widen(weights), sum); }

#if defined(HAS_AVX2) && !defined(__AVX512F__)
// As `widen`, with the shuffle's pattern left in memory: the sums and states leave no register for it.
inline Vec dot(Vec states, const BFloat16* weights, Vec sum) {
    __m256i widened = _mm256_broadcastsi128_si256(load_128(weights));
    asm("vpshufb %1, %0, %0" : "+x"(widened) : "m"(kToHighHalves));
    return multiply_add(states, (Vec)widened, sum);
}
#endif

#if defined(__AVX512BF16__)
inline Vec dot(Vec states, const BFloat16Pair* weights, Vec sum) {
    return dot_bfloat16(states, widen(reinterpret_cast<const float*>(weights)), sum);
}
#endif

// kRows rows by kOutputs outputs. With kFetches, it prefetches as many bytes as it reads, from `ahead` on.
template <int kRows, bool kFetches, typename Weight>
__attribute__((noinline)) void multiply(const float* const* states, const Weight* weights, int64_t inputs,
                                        float* const* outputs, int64_t first, const char* ahead) {
    constexpr int kStepBytes = kOutputs * kLanes * sizeof(Weight);
    Vec sums[kRows * kOutputs] = {};
    for (int64_t input = 0; input < inputs; input += kLanes, ahead += kStepBytes) {
        for (int at = 0; kFetches && at < kStepBytes; at += kCacheLine) __builtin_prefetch(ahead + at, 0, 2);
#pragma GCC unroll 24
        for (int at = 0; at < kRows * kOutputs; ++at) {
            sums[at] = dot(widen(states[at % kRows] + input), weights + at / kRows * inputs + input, sums[at]);
        }
    }
#pragma GCC unroll 6
    for (int row = 0; row < kRows; ++row) {
        store_sums(sums[row], sums[kRows + row], sums[2 * kRows + row], sums[3 * kRows + row], outputs[row] + first);
    }
}

// Some rows times one matrix. `inputs` is a multiple of kLanes, and `outputs` of kOutputs.
template <typename Weight>
struct Product {
    const Weight* weights;
    const float* scales;  // of codes
    const float* const* states;
    float* const* results;
    int64_t rows;

    void run_block(int64_t start, int64_t stop, int64_t inputs) const {
        if constexpr (kIsCode<Weight>) {
            run_codes(start, stop, inputs);
        } else {
            run_floats(start, stop, inputs);
        }
    }

  private:
    // kOutputs outputs' weights at a time are dequantised, and stay in the L1 cache while every row reads them.
    void run_codes(int64_t start, int64_t stop, int64_t inputs) const {
        constexpr int64_t kBlockItems = kCodeBlock / kPerItem<Weight>;
        const int64_t blocks = kOutputs * inputs / kCodeBlock;
        const AlignedFloats expanded(kOutputs * inputs);
        for (int64_t first = start; first < stop; first += kOutputs) {
            Vec* target = reinterpret_cast<Vec*>(expanded.data);
            for (int64_t block = first * inputs / kCodeBlock, end = block + blocks; block < end; ++block) {
                __builtin_prefetch(weights + (block + blocks) * kBlockItems, 0, 2);
                const float scale = scales[block];
                Vec levels[kCodeParts];
                block_levels(weights + block * kBlockItems, levels);
                for (const Vec level : levels) *target++ = level * scale;
            }
            for (int64_t row = 0; row < rows; row += kGroupRows) {
                with_constant<kGroupRows>(rows - row, [&](auto count) {
                    multiply<count, false>(states + row, expanded.data, inputs, results + row, first, nullptr);
                });
            }
        }
    }

    // One group prefetches a little ahead of itself. Several take turns to prefetch the next block.
    void run_floats(int64_t start, int64_t stop, int64_t inputs) const {
        const int64_t groups = ceil_div(rows, kGroupRows);
        const Weight* ahead = weights + (groups == 1 ? start + kOutputs : stop) * inputs;
        for (int64_t group = 0, turn = 0; group < groups; ++group) {
            const int64_t row = rows * group / groups;
            with_constant<kGroupRows>(rows * (group + 1) / groups - row, [&](auto count) {
                for (int64_t first = start; first < stop; first += kOutputs) {
                    const bool fetches = turn++ % groups == 0;
                    const auto some = fetches ? multiply<count, true, Weight> : multiply<count, false, Weight>;
                    some(states + row, weights + first * inputs, inputs, results + row, first, (const char*)ahead);
                    if (fetches) ahead += kOutputs * inputs;
                }
            });
        }
    }
};

// How many inputs a 32-bit word of the states holds, and how many weights an item.
template <typename Weight>
constexpr int kWordInputs = std::is_same_v<Weight, BFloat16Pair> ? 2 : 1;
template <typename Weight>
constexpr int kItemWeights = kWordInputs<Weight> * kPerItem<Weight>;

// With no rows yet, and the matrix that starts at the stack's `first` weight.
template <typename Weight>
Product<Weight> product(const void* stack, const float* scales, int64_t first, const float* const* states, float* const* results) {
    return {static_cast<const Weight*>(stack) + first / kItemWeights<Weight>, scales ? scales + first / kCodeBlock : nullptr, states, results, 0};
}

template <typename Weight>
void run(const std::vector<Product<Weight>>& products, int64_t inputs, int64_t outputs, int64_t threads) {
    const int64_t blocks = ceil_div(outputs, kBlockOutputs);
    parallel_for(products.size() * blocks, threads, [&](int64_t task) {
        const int64_t start = task % blocks * kBlockOutputs;
        products[task / blocks].run_block(start, std::min(start + kBlockOutputs, outputs), inputs / kWordInputs<Weight>);
    });
}

// Copies a row of states into the form that these weights are multiplied by.
template <typename Weight>
void load_states(const ExpertsCall& call, const float* states, int64_t count, float* output) {
    if constexpr (kWordInputs<Weight> == 2) {
        narrow(states, count, reinterpret_cast<BFloat16*>(output));
    } else if (call.is_bfloat16) {
        round_to_bfloat16(states, count, output);
    } else {
        std::copy_n(states, count, output);
    }
}

// Rounds of up to kRoundRows of the (token, expert) pairs, in order of slot, so that the activations stay in the cache.
template <typename Weight>
void run_pairs(const ExpertsCall& call, const std::vector<std::pair<int64_t, int64_t>>& pairs) {
    const ExpertWeights& weights = *call.weights;
    const int64_t size = weights.size;
    const int64_t width = weights.width;
    const int64_t most = std::min<int64_t>(pairs.size(), kRoundRows);
    const AlignedFloats hidden(call.num_tokens * (size + kPadding));
    const AlignedFloats gate_up(most * 2 * width);
    const AlignedFloats gated(most * (width + kPadding));
    parallel_rows(call.num_tokens, call.threads, [&](int64_t token) {
        load_states<Weight>(call, call.hidden + token * size, size, hidden.data + token * (size + kPadding));
    });
    std::vector<const float*> states(most);
    std::vector<float*> gate_up_rows(most), gated_rows(most), outputs(most);
    for (size_t start = 0; start < pairs.size();) {
        std::vector<Product<Weight>> ups, downs;
        int64_t rows = 0;
        for (; rows < most && start + rows < pairs.size(); ++rows) {
            const auto [slot, pair] = pairs[start + rows];
            if (rows == 0 || slot != pairs[start + rows - 1].first) {
                // An expert that would be cut in two starts the next round, since each part reads all its weights.
                if (rows > 0 && start + most < pairs.size() && pairs[start + most].first == slot) break;
                ups.push_back(product<Weight>(weights.gate_up, weights.gate_up_scales, slot * 2 * width * size, &states[rows], &gate_up_rows[rows]));
                downs.push_back(product<Weight>(weights.down, weights.down_scales, slot * size * width, &gated_rows[rows], &outputs[rows]));
            }
            ++ups.back().rows;
            ++downs.back().rows;
            states[rows] = hidden.data + pair / call.top_k * (size + kPadding);
            outputs[rows] = call.outputs + pair * size;
            gate_up_rows[rows] = gate_up.data + rows * 2 * width;
            gated_rows[rows] = gated.data + rows * (width + kPadding);
        }
        run(ups, size, 2 * width, call.threads);
        parallel_rows(rows, call.threads, [&](int64_t row) {
            swiglu(gate_up_rows[row], width, gate_up_rows[row]);
            load_states<Weight>(call, gate_up_rows[row], width, gated_rows[row]);
        });
        run(downs, width, size, call.threads);
        if (call.is_bfloat16) {
            parallel_rows(rows, call.threads, [&](int64_t row) { round_to_bfloat16(outputs[row], size, outputs[row]); });
        }
        start += rows;
    }
}

// down(silu(gate(state)) * up(state)) for each token and each of its experts. Returns 1 if an index is out of range.
template <typename Weight>
int experts(const ExpertsCall& call) {
    std::vector<std::pair<int64_t, int64_t>> pairs;
    for (int64_t pair = 0; pair < call.num_tokens * call.top_k; ++pair) {
        const int64_t expert = call.topk_ids[pair];
        if (expert < 0 || expert >= call.weights->num_experts) return 1;
        const int64_t slot = call.slots ? call.slots[expert] : expert;
        if (slot >= call.weights->num_slots) return 1;
        if (slot >= 0) pairs.emplace_back(slot, pair);
    }
    std::sort(pairs.begin(), pairs.end());
    run_pairs<Weight>(call, pairs);
    return 0;
}

}  // namespace

extern "C" int experts_float32(const ExpertsCall* call) { return experts<float>(*call); }
extern "C" int experts_float16(const ExpertsCall* call) { return experts<Float16>(*call); }
extern "C" int experts_int8(const ExpertsCall* call) { return experts<Int8>(*call); }
extern "C" int experts_nf4(const ExpertsCall* call) { return experts<Nf4>(*call); }

extern "C" int experts_bfloat16(const ExpertsCall* call) {
#if defined(__AVX512BF16__)
    const bool has_whole_vectors = call->weights->size % (2 * kLanes) == 0 && call->weights->width % (2 * kLanes) == 0;
    if (call->is_bfloat16 && has_whole_vectors) return experts<BFloat16Pair>(*call);
#endif
    return experts<BFloat16>(*call);
}

// For experts of other forms, one matrix at a time.
extern "C" void linear(const float* states, const float* weights, float* output, int64_t rows, int64_t inputs,
                       int64_t outputs, int64_t threads) {
    std::vector<const float*> state_rows(rows);
    std::vector<float*> output_rows(rows);
    for (int64_t row = 0; row < rows; ++row) {
        state_rows[row] = states + row * inputs;
        output_rows[row] = output + row * outputs;
    }
    run<float>({{weights, nullptr, state_rows.data(), output_rows.data(), rows}}, inputs, outputs, threads);
}
