// How both attention kernels are handed a tensor.
#pragma once

#include <cstdint>

struct Tensor {  // [heads, tokens, size], with the last dimension contiguous
    float* data;
    int64_t head_stride, token_stride;
    float* at(int64_t head, int64_t token) const { return data + head * head_stride + token * token_stride; }
};
