// The dense parts of a float32 model. harness/engine/cpu/blocks.py fills the Layer.
#include "elementwise.h"
#include "packed_linear.h"

namespace {

// A Llama-like decoder layer. Its matrices are packed, and all of one type.
struct Layer {
    const float *input_norm, *mlp_norm, *qkv_bias;  // the bias may be absent
    const void *qkv, *output, *gate_up, *down;      // the last two are absent if the layer has experts
    int64_t size, query_heads, kv_heads, head_size, width;
    double input_epsilon, mlp_epsilon, residual_multiplier;
};

// Queries, keys and values side by side, with the first two rotated.
template <typename Weight>
void before_attention(const Layer& layer, const float* hidden, const float* cosines, const float* sines,
                      float* projected, int64_t rows, int64_t threads) {
    const int64_t outputs = (layer.query_heads + 2 * layer.kv_heads) * layer.head_size;
    const AlignedFloats normed(rows * layer.size);
    normalise(hidden, layer.input_norm, normed.data, rows, layer.size, threads, layer.input_epsilon);
    linear(normed.data, static_cast<const Weight*>(layer.qkv), projected, rows, layer.size, outputs, threads);
    for (int64_t row = 0; layer.qkv_bias && row < rows; ++row) {
        for (int64_t at = 0; at < outputs; ++at) projected[row * outputs + at] += layer.qkv_bias[at];
    }
    rotate(projected, cosines, sines, rows, outputs, layer.query_heads + layer.kv_heads, layer.head_size, threads);
}

// The rest of the layer. A layer with experts stops before them, and leaves their input in `normed`.
template <typename Weight>
void after_attention(const Layer& layer, const float* hidden, const float* mixed, float* output, float* normed,
                     int64_t rows, int64_t threads) {
    const int64_t size = layer.size, inputs = layer.query_heads * layer.head_size;
    linear(mixed, static_cast<const Weight*>(layer.output), output, rows, inputs, size, threads);
    add_scaled(hidden, output, layer.residual_multiplier, output, rows, size, threads);
    normalise(output, layer.mlp_norm, normed, rows, size, threads, layer.mlp_epsilon);
    if (!layer.gate_up) return;
    const auto *gate_up = static_cast<const Weight*>(layer.gate_up), *down = static_cast<const Weight*>(layer.down);
    swiglu(normed, gate_up, down, normed, rows, size, layer.width, size, threads);
    add_scaled(output, normed, layer.residual_multiplier, output, rows, size, threads);
}

}  // namespace

extern "C" void rms_norm(const float* states, const float* weight, float* output, int64_t rows, int64_t size,
                         int64_t threads, double epsilon) {
    normalise(states, weight, output, rows, size, threads, epsilon);
}

#define EXPORT(type, Weight)                                                                                        \
    extern "C" void linear_##type(const float* states, const Weight* packed, float* output, int64_t rows,           \
                                  int64_t inputs, int64_t outputs, int64_t threads) {                               \
        linear(states, packed, output, rows, inputs, outputs, threads);                                             \
    }                                                                                                               \
    extern "C" void swiglu_##type(const float* states, const Weight* gate_up, const Weight* down, float* output,    \
                                  int64_t rows, int64_t size, int64_t width, int64_t outputs, int64_t threads) {    \
        swiglu(states, gate_up, down, output, rows, size, width, outputs, threads);                                 \
    }                                                                                                               \
    extern "C" void before_attention_##type(const Layer* layer, const float* hidden, const float* cosines,          \
                                            const float* sines, float* projected, int64_t rows, int64_t threads) {  \
        before_attention<Weight>(*layer, hidden, cosines, sines, projected, rows, threads);                         \
    }                                                                                                               \
    extern "C" void after_attention_##type(const Layer* layer, const float* hidden, const float* mixed,             \
                                           float* output, float* normed, int64_t rows, int64_t threads) {           \
        after_attention<Weight>(*layer, hidden, mixed, output, normed, rows, threads);                              \
    }

static_assert(sizeof(Layer) == 15 * 8);
EXPORT(float32, float)
EXPORT(bfloat16, BFloat16)
EXPORT(float16, Float16)
EXPORT(int8, CodeBlock<Int8>)
EXPORT(nf4, CodeBlock<Nf4>)
