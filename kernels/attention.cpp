// Causal attention of a few new tokens over a long float32 KV cache, on a CPU.
//
// Keys are cut into chunks of a fixed length, which threads share. So all cores work even on one row with few KV heads,
// and a token's result depends neither on the thread count nor on what else is in the pass.
#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <utility>
#include <vector>

#include "tensor.h"
#include "vectors.h"

namespace {

constexpr int64_t kChunk = 256;
constexpr int64_t kValueBlock = 32;  // values that stay in the first-level cache while every query reads them

struct Feed {
    int64_t row, first_token, count, held;
};

struct Call {
    Tensor queries, keys, values;
    float *key_store, *value_store;  // [rows, kv_heads, slots, size]
    float* output;                   // [tokens, query_heads, size]
    const Feed* feeds;
    int64_t feed_count, query_heads, kv_heads, slots, size, threads;
    double scale;
    int64_t group() const { return query_heads / kv_heads; }
    int64_t offset(const Feed& feed, int64_t head, int64_t slot) const {
        return ((feed.row * kv_heads + head) * slots + slot) * size;
    }
};

template <int kSize>
struct Partial {  // one query's softmax over one chunk, not yet normalised
    float peak, total, mixed[kSize];
};

struct Task {
    int64_t feed, head, start, first_partial;
};

template <int kOffset, int... kLane>
Vec every_other(Vec a, Vec b, std::integer_sequence<int, kLane...>) {
#if defined(__clang__)
    return __builtin_shufflevector(a, b, (2 * kLane + kOffset)...);
#else
    return __builtin_shuffle(a, b, IntVec{(2 * kLane + kOffset)...});
#endif
}

// The query's products with kKeys keys, each left in kLanes / kKeys partial sums. Keys past `last` repeat it.
template <int kSize, int kKeys>
__attribute__((always_inline)) inline Vec products(const Vec* query, const float* keys, const float* last) {
    if constexpr (kKeys == 1) {
        const Vec* key = reinterpret_cast<const Vec*>(std::min(keys, last));
        Vec sum = query[0] * key[0];
        for (int part = 1; part < kSize / kLanes; ++part) sum += query[part] * key[part];
        return sum;
    } else {
        constexpr auto lanes = std::make_integer_sequence<int, kLanes>();
        Vec low = products<kSize, kKeys / 2>(query, keys, last);
        Vec high = products<kSize, kKeys / 2>(query, keys + kKeys / 2 * kSize, last);
        return every_other<0>(low, high, lanes) + every_other<1>(low, high, lanes);
    }
}

template <int kSize>
void prefetch(const float* entries, int64_t count) {
    for (int64_t at = 0; at < count * kSize; at += 16) __builtin_prefetch(entries + at, 0, 2);
}

// Turns one query's logits into weights.
template <int kSize>
void soften(float* logits, int64_t seen, Partial<kSize>& partial) {
    const int64_t blocks = (seen + kLanes - 1) / kLanes;
    std::fill(logits + seen, logits + blocks * kLanes, -INFINITY);
    Vec* block = reinterpret_cast<Vec*>(logits);
    Vec peaks = Vec{} - INFINITY, totals{};
    for (int64_t b = 0; b < blocks; ++b) peaks = block[b] > peaks ? block[b] : peaks;
    partial = {-INFINITY, 0, {}};
    for (int lane = 0; lane < kLanes; ++lane) partial.peak = std::max(partial.peak, float(peaks[lane]));
    for (int64_t b = 0; b < blocks; ++b) totals += block[b] = exp_nonpositive(block[b] - partial.peak);
    for (int lane = 0; lane < kLanes; ++lane) partial.total += totals[lane];
}

template <int kSize>
void attend_chunk(const Call& call, const Task& task, Partial<kSize>* partials) {
    constexpr int kParts = kSize / kLanes;
    const Feed& feed = call.feeds[task.feed];
    const int64_t group = call.group(), queries = feed.count * group;
    const int64_t length = std::min(kChunk, feed.held + feed.count - task.start);
    const float* keys = call.key_store + call.offset(feed, task.head, task.start);
    const float* values = call.value_store + call.offset(feed, task.head, task.start);
    auto seen_by = [&](int64_t q) { return std::clamp<int64_t>(feed.held + q / group + 1 - task.start, 0, length); };
    thread_local std::vector<float> scratch;
    scratch.resize(std::max<size_t>(scratch.size(), queries * kChunk));
    float* const weights = scratch.data();

    for (int64_t slot = 0; slot < length; slot += kLanes) {
        prefetch<kSize>(keys + (slot + kLanes) * kSize, kLanes);
        prefetch<kSize>(values + slot * kSize, kLanes);
        for (int64_t token = 0, q = 0; token < feed.count; ++token) {
            for (int64_t member = 0; member < group; ++member, ++q) {
                auto query = reinterpret_cast<const Vec*>(
                    call.queries.at(task.head * group + member, feed.first_token + token));
                const Vec logits = products<kSize, kLanes>(query, keys + slot * kSize, keys + (length - 1) * kSize);
                *reinterpret_cast<Vec*>(weights + q * kChunk + slot) = logits * float(call.scale);
            }
        }
    }
    for (int64_t q = 0; q < queries; ++q) soften(weights + q * kChunk, seen_by(q), partials[q]);
    for (int64_t start = 0; start < length; start += kValueBlock) {
        for (int64_t q = 0; q < queries; ++q) {
            Vec sums[kParts] = {};
            for (int64_t slot = start, stop = std::min(start + kValueBlock, seen_by(q)); slot < stop; ++slot) {
                auto value = reinterpret_cast<const Vec*>(values + slot * kSize);
#pragma GCC unroll 16
                for (int part = 0; part < kParts; ++part) sums[part] += weights[q * kChunk + slot] * value[part];
            }
#pragma GCC unroll 16
            for (int part = 0; part < kParts; ++part) reinterpret_cast<Vec*>(partials[q].mixed)[part] += sums[part];
        }
    }
}

// Joins the chunks of the head that `first` begins.
template <int kSize>
void join_chunks(const Call& call, const Task& first, const Partial<kSize>* partials) {
    const Feed& feed = call.feeds[first.feed];
    const int64_t group = call.group(), queries = feed.count * group;
    for (int64_t q = 0; q < queries; ++q) {
        const int64_t chunks = (feed.held + q / group) / kChunk + 1;
        float peak = -INFINITY, total = 0, mixed[kSize] = {};
        for (int64_t chunk = 0; chunk < chunks; ++chunk) peak = std::max(peak, partials[chunk * queries + q].peak);
        for (int64_t chunk = 0; chunk < chunks; ++chunk) {
            const Partial<kSize>& partial = partials[chunk * queries + q];
            const float share = std::exp(partial.peak - peak);
            total += share * partial.total;
            for (int at = 0; at < kSize; ++at) mixed[at] += share * partial.mixed[at];
        }
        const int64_t token = feed.first_token + q / group, head = first.head * group + q % group;
        float* output = call.output + (token * call.query_heads + head) * kSize;
        for (int at = 0; at < kSize; ++at) output[at] = mixed[at] / total;
    }
}

template <int kSize>
void attend(const Call& call) {
    std::vector<Task> tasks;
    int64_t partial_count = 0;
    for (int64_t index = 0; index < call.feed_count; ++index) {
        const Feed& feed = call.feeds[index];
        for (int64_t head = 0; head < call.kv_heads; ++head) {
            for (int64_t token = 0; token < feed.count; ++token) {
                const int64_t at = call.offset(feed, head, feed.held + token);
                std::memcpy(call.key_store + at, call.keys.at(head, feed.first_token + token), 4 * kSize);
                std::memcpy(call.value_store + at, call.values.at(head, feed.first_token + token), 4 * kSize);
            }
            for (int64_t start = 0; start < feed.held + feed.count; start += kChunk) {
                tasks.push_back({index, head, start, partial_count});
                partial_count += feed.count * call.group();
            }
        }
    }
    std::vector<Partial<kSize>> partials(partial_count);
#pragma omp parallel num_threads(call.threads)
    {
#pragma omp for schedule(dynamic)
        for (size_t t = 0; t < tasks.size(); ++t) attend_chunk(call, tasks[t], &partials[tasks[t].first_partial]);
#pragma omp for schedule(dynamic) nowait
        for (size_t t = 0; t < tasks.size(); ++t) {
            if (tasks[t].start == 0) join_chunks(call, tasks[t], &partials[tasks[t].first_partial]);
        }
    }
}

}  // namespace

// Stores each feed's new keys and values after those it holds, and attends. HEAD_SIZE is set when compiling.
extern "C" void append_and_attend(const void* call) {
    static_assert(HEAD_SIZE % 16 == 0 && sizeof(Call) == 20 * 8);
    attend<HEAD_SIZE>(*static_cast<const Call*>(call));
}
