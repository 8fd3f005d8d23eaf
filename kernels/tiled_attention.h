// Attention for many new tokens of a row, as in prefill.
//
// Each lane of a vector is one query, so the running softmax needs no sums across lanes. Blocks of keys count from the
// first slot, so a token's result does not depend on the prefill chunk size.
#pragma once

#include <vector>

#include "attention_call.h"

namespace tiled {

constexpr int kRows = 6, kWidth = kSums / kRows;
constexpr int64_t kTileQueries = kWidth * kLanes;
constexpr int64_t kTaskQueries = 256;  // these share each block of keys while it is in the processor's cache
constexpr int64_t kKeyBlock = 8 * kRows;

struct alignas(4 * kLanes) PerQuery {  // one number for each query of a tile
    Vec part[kWidth];
    float& operator[](int64_t query) { return reinterpret_cast<float*>(part)[query]; }
};
static_assert(sizeof(PerQuery) == 4 * kTileQueries, "`Tile` indexes an array of these as a matrix of floats");

// output[row] = the sum over steps of left[row, step] * right[step], added to `rescale` times itself if that is given.
template <int kCount>
void multiply(const float* left, int64_t row_stride, int64_t step_stride, const PerQuery* right, int64_t steps,
              const PerQuery* rescale, PerQuery* output) {
    Vec sums[kCount * kWidth];
#pragma GCC unroll 24
    for (int at = 0; at < kCount * kWidth; ++at) {
        sums[at] = rescale ? output[at / kWidth].part[at % kWidth] * rescale->part[at % kWidth] : Vec{};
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

inline void multiply_rows(int64_t rows, const float* left, int64_t row_stride, int64_t step_stride, const PerQuery* right,
                   int64_t steps, const PerQuery* rescale, PerQuery* output) {
    for (int64_t row = 0; row < rows; row += kRows) {
        const auto some = kByRows[std::min<int64_t>(kRows, rows - row) - 1];
        some(left + row * row_stride, row_stride, step_stride, right, steps, rescale, output + row);
    }
}

// A stretch of a head's entries, gathered from their pages as float32.
struct alignas(64) Block {
    float keys[kKeyBlock * kHeadDim], values[kKeyBlock * kVHeadDim];
    int32_t positions[kKeyBlock];
    int64_t start;

    void load(const Head& head, int64_t from) {
        start = from;
        const int64_t end = std::min(start + kKeyBlock, head.length);
        for (int64_t slot = start; slot < end; slot += kPage - slot % kPage) {
            const int64_t page = slot / kPage, first = slot % kPage, count = std::min(kPage - first, end - slot);
            float *own_keys = keys + (slot - start) * kHeadDim, *own_values = values + (slot - start) * kVHeadDim;
            std::memmove(own_keys, head.keys(page, first, first + count, own_keys), 4 * count * kHeadDim);
            std::memmove(own_values, head.values(page, first, first + count, own_values), 4 * count * kVHeadDim);
            std::copy_n(head.positions(page) + first, count, positions + slot - start);
        }
    }
};

class Tile {
  public:
    Tile(const Head& head, int64_t first)
        : head_(head), first_(first), count_(std::min(kTileQueries, head.queries() - first)) {
        for (int64_t lane = 0; lane < kTileQueries; ++lane) {
            const int64_t query = first + std::min(lane, count_ - 1), slot = head.own_slot(query);
            head.load_query(query, &queries_[0][lane], kTileQueries);
            max_logit_[lane] = kInitialMax;
            slopes_[lane] = head.slope(query);
            slots_[lane / kLanes][lane % kLanes] = slot;
            positions_[lane / kLanes][lane % kLanes] = head.position(query);
            places_[lane / kLanes][lane % kLanes] = head.feed.nodes ? head.node(slot).place : 0;
        }
    }

    int64_t first_slot() const { return head_.first_slot(first_); }
    int64_t slots_seen() const { return head_.own_slot(first_ + count_ - 1) + 1; }

    void attend(const Block& block) {
        const int64_t length = std::min(kKeyBlock, slots_seen() - block.start);
        if (length <= 0 || block.start + length <= first_slot()) return;
        PerQuery weights[kKeyBlock];
        multiply_rows(length, block.keys, kHeadDim, 1, queries_, kHeadDim, nullptr, weights);
        if (head_.adjusts_logits()) adjust(block, length, weights);
        apply_mask(block.start, length, weights);
        const PerQuery rescale = softmax(weights, length);
        multiply_rows(kVHeadDim, block.values, 1, kVHeadDim, weights, length, &rescale, acc_);
    }

    void write() {
        for (int64_t lane = 0; lane < count_; ++lane) {
            float* own = head_.output(first_ + lane);
            const float total = total_[lane] + head_.sink_weight(first_ + lane, max_logit_[lane]);
            for (int64_t at = 0; at < kVHeadDim; ++at) own[at] = acc_[at][lane] / total;
        }
    }

  private:
    void adjust(const Block& block, int64_t length, PerQuery* logits) const {
        for (int64_t key = 0; key < length; ++key) {
            for (int part = 0; part < kWidth; ++part) {
                Vec& own = logits[key].part[part];
                own = head_.adjusted(own, positions_[part] - block.positions[key], slopes_.part[part]);
            }
        }
    }

    // A query sees no later slot, and of a tree's nodes only its ancestors.
    void apply_mask(int64_t start, int64_t length, PerQuery* logits) const {
        const int64_t seen_by_all = std::min(head_.own_slot(first_) + 1, head_.first_node_slot());
        for (int64_t slot = std::max(start, seen_by_all); slot < start + length; ++slot) {
            const Node node = slot < head_.first_node_slot() ? Node{0, INT32_MAX} : head_.node(slot);
            for (int part = 0; part < kWidth; ++part) {
                const IntVec seen = (slots_[part] >= int32_t(slot)) & (places_[part] >= node.place) & (places_[part] < node.stop);
                Vec& own = logits[slot - start].part[part];
                own = seen ? own : Vec{} - INFINITY;
            }
        }
    }

    // Turns logits into weights. Returns the factor that puts the earlier blocks on the same scale.
    PerQuery softmax(PerQuery* logits, int64_t length) {
        PerQuery rescale;
        for (int part = 0; part < kWidth; ++part) {
            Vec max_logit = max_logit_.part[part], total{};
            for (int64_t key = 0; key < length; ++key) {
                max_logit = logits[key].part[part] > max_logit ? logits[key].part[part] : max_logit;
            }
            for (int64_t key = 0; key < length; ++key) {
                total += logits[key].part[part] = exp_nonpositive(logits[key].part[part] - max_logit);
            }
            rescale.part[part] = exp_nonpositive(max_logit_.part[part] - max_logit);
            total_.part[part] = total_.part[part] * rescale.part[part] + total;
            max_logit_.part[part] = max_logit;
        }
        return rescale;
    }

    const Head& head_;
    const int64_t first_, count_;
    PerQuery queries_[kHeadDim], acc_[kVHeadDim] = {}, max_logit_, total_{}, slopes_;
    IntVec slots_[kWidth], positions_[kWidth], places_[kWidth];
};

inline int64_t task_count(const Head& head) { return (head.queries() + kTaskQueries - 1) / kTaskQueries; }

inline void attend(const Head& head, int64_t task) {
    std::vector<Tile> tiles;
    tiles.reserve(kTaskQueries / kTileQueries);
    const int64_t stop = std::min(head.queries(), (task + 1) * kTaskQueries);
    for (int64_t query = task * kTaskQueries; query < stop; query += kTileQueries) tiles.emplace_back(head, query);
    Block block;
    const int64_t first = tiles.front().first_slot() / kKeyBlock * kKeyBlock;
    for (int64_t start = first; start < tiles.back().slots_seen(); start += kKeyBlock) {
        block.load(head, start);
        for (Tile& tile : tiles) tile.attend(block);
    }
    for (Tile& tile : tiles) tile.write();
}

}  // namespace tiled
