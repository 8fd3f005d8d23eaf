// Causal attention of many new tokens over one row's float32 keys, on an x86 CPU.
//
// Each lane of a vector is one query, so the running softmax needs no sums across lanes, and keys and values are read
// where they lie. Blocks of keys count from the first, so a token's result does not depend on how a prompt was cut.
#include <algorithm>
#include <cmath>
#include <cstdint>
#include <vector>

#include "tensor.h"
#include "x86.h"

namespace {

constexpr int kRows = 6, kWidth = kSums / kRows;
constexpr int64_t kTileQueries = kWidth * kLanes;
constexpr int64_t kTaskQueries = 128;  // these share each block of keys while it is in the first-level cache
constexpr int64_t kKeyBlock = 8 * kRows;

struct Call {
    Tensor queries, keys, values, output;
    int64_t heads, kv_heads, count, slots, key_size, value_size, threads;
    double scale;
};

struct alignas(64) Across {  // one number for each query of a tile
    Vec part[kWidth];
    float& operator[](int64_t query) { return reinterpret_cast<float*>(part)[query]; }
};

// output[row] = the sum over steps of left[row, step] * right[step], added to `kept` times itself if that is given.
template <int kCount>
void multiply(const float* left, int64_t row_stride, int64_t step_stride, const Across* right, int64_t steps,
              const Across* kept, Across* output) {
    Vec sums[kCount * kWidth];
#pragma GCC unroll 24
    for (int at = 0; at < kCount * kWidth; ++at) {
        sums[at] = kept ? output[at / kWidth].part[at % kWidth] * kept->part[at % kWidth] : Vec{};
    }
    for (int64_t step = 0; step < steps; ++step, left += step_stride) {
#pragma GCC unroll 24
        for (int at = 0; at < kCount * kWidth; ++at) {
            sums[at] = multiply_add(repeated(left[at / kWidth * row_stride]), right[step].part[at % kWidth], sums[at]);
        }
    }
#pragma GCC unroll 24
    for (int at = 0; at < kCount * kWidth; ++at) output[at / kWidth].part[at % kWidth] = sums[at];
}

constexpr decltype(&multiply<1>) kByRows[] = {multiply<1>, multiply<2>, multiply<3>,
                                              multiply<4>, multiply<5>, multiply<6>};

void multiply_rows(int64_t rows, const float* left, int64_t row_stride, int64_t step_stride, const Across* right,
                   int64_t steps, const Across* kept, Across* output) {
    for (int64_t row = 0; row < rows; row += kRows) {
        const auto some = kByRows[std::min<int64_t>(kRows, rows - row) - 1];
        some(left + row * row_stride, row_stride, step_stride, right, steps, kept, output + row);
    }
}

class Tile {
  public:
    Tile(const Call& call, int64_t head, int64_t first)
        : call_(call), head_(head), first_(first), count_(std::min(kTileQueries, call.count - first)),
          queries_(call.key_size), mixed_(call.value_size) {
        for (int64_t query = 0; query < kTileQueries; ++query) peak_[query] = -INFINITY;
        for (int64_t query = 0; query < count_; ++query) {
            const float* own = call.queries.at(head, first + query);
            for (int64_t at = 0; at < call.key_size; ++at) queries_[at][query] = own[at] * float(call.scale);
        }
    }

    int64_t slots_seen() const { return first_slot() + count_; }

    void attend_block(int64_t start) {
        const int64_t length = std::min(kKeyBlock, slots_seen() - start);
        if (length <= 0) return;
        const int64_t kv_head = head_ / (call_.heads / call_.kv_heads);
        Across weights[kKeyBlock];
        multiply_rows(length, call_.keys.at(kv_head, start), call_.keys.token_stride, 1, queries_.data(),
                      call_.key_size, nullptr, weights);
        for (int64_t key = std::max<int64_t>(0, first_slot() + 1 - start); key < length; ++key) {
            std::fill_n(&weights[key][0], start + key - first_slot(), -INFINITY);
        }
        const Across kept = soften(weights, length);
        multiply_rows(call_.value_size, call_.values.at(kv_head, start), 1, call_.values.token_stride, weights, length,
                      &kept, mixed_.data());
    }

    void write() {
        for (int64_t query = 0; query < count_; ++query) {
            float* own = call_.output.at(head_, first_ + query);
            for (int64_t at = 0; at < call_.value_size; ++at) own[at] = mixed_[at][query] / total_[query];
        }
    }

  private:
    int64_t first_slot() const { return call_.slots - call_.count + first_; }

    // Turns logits into weights. Returns the factor that puts the earlier blocks on the same scale.
    Across soften(Across* logits, int64_t length) {
        Across kept;
        for (int part = 0; part < kWidth; ++part) {
            Vec peak = peak_.part[part], total{};
            for (int64_t key = 0; key < length; ++key) {
                peak = logits[key].part[part] > peak ? logits[key].part[part] : peak;
            }
            for (int64_t key = 0; key < length; ++key) {
                total += logits[key].part[part] = exp_nonpositive(logits[key].part[part] - peak);
            }
            kept.part[part] = exp_nonpositive(peak_.part[part] - peak);
            total_.part[part] = total_.part[part] * kept.part[part] + total;
            peak_.part[part] = peak;
        }
        return kept;
    }

    const Call& call_;
    int64_t head_, first_, count_;
    std::vector<Across> queries_, mixed_;
    Across peak_, total_{};
};

}  // namespace

// The new tokens are the last `count` of the `slots`.
extern "C" void attend(const void* packed) {
    static_assert(sizeof(Call) == 20 * 8);
    const Call& call = *static_cast<const Call*>(packed);
    const int64_t tasks = (call.count + kTaskQueries - 1) / kTaskQueries;
#pragma omp parallel for schedule(dynamic) collapse(2) num_threads(call.threads)
    for (int64_t head = 0; head < call.heads; ++head) {
        for (int64_t task = tasks - 1; task >= 0; --task) {  // the longest first
            std::vector<Tile> tiles;
            const int64_t stop = std::min(call.count, (task + 1) * kTaskQueries);
            for (int64_t at = task * kTaskQueries; at < stop; at += kTileQueries) tiles.emplace_back(call, head, at);
            for (int64_t start = 0; start < tiles.back().slots_seen(); start += kKeyBlock) {
                for (Tile& tile : tiles) tile.attend_block(start);
            }
            for (Tile& tile : tiles) tile.write();
        }
    }
}
