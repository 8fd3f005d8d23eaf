// The dense parts of a float32 model. harness/engine/cpu/blocks.py fills the Layer.
#include "amx_linear.h"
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

// `attend_layer` in attention.cpp, with its first argument.
struct Attention {
    int (*attend)(const void* layers, int64_t index, const float* projected, float* mixed);
    const void* layers;
};

// Dense layers of one shape, one after another, in place. Returns 1 if attention refuses a layer.
template <typename Weight>
int decoder(const Layer* layers, int64_t count, const Attention& attention, float* hidden, const float* cosines,
            const float* sines, int64_t rows, int64_t threads) {
    const int64_t size = layers->size, head_floats = rows * layers->head_size;
    const AlignedFloats projected((layers->query_heads + 2 * layers->kv_heads) * head_floats);
    const AlignedFloats mixed(layers->query_heads * head_floats), normed(rows * size), spare(rows * size);
    float *input = hidden, *output = spare.data;
    for (int64_t index = 0; index < count; ++index, std::swap(input, output)) {
        before_attention<Weight>(layers[index], input, cosines, sines, projected.data, rows, threads);
        if (attention.attend(attention.layers, index, projected.data, mixed.data)) return 1;
        after_attention<Weight>(layers[index], input, mixed.data, output, normed.data, rows, threads);
    }
    if (input != hidden) std::copy_n(input, rows * size, hidden);
    return 0;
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
    }                                                                                                               \
    extern "C" int decoder_##type(const Layer* layers, int64_t count, const Attention* attention, float* hidden,    \
                                  const float* cosines, const float* sines, int64_t rows, int64_t threads) {        \
        return decoder<Weight>(layers, count, *attention, hidden, cosines, sines, rows, threads);                   \
    }

static_assert(sizeof(Layer) == 15 * 8);
EXPORT(float32, float)
EXPORT(bfloat16, BFloat16)
EXPORT(float16, Float16)
EXPORT(int8, CodeBlock<Int8>)
EXPORT(nf4, CodeBlock<Nf4>)

#if defined(HAS_AMX)
EXPORT(amx, amx::Weights)
extern "C" bool enable_amx() { return amx::request(); }
#else
extern "C" bool enable_amx() { return false; }
#endif
