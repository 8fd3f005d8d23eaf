"""Llama-like decoders, layers and MLPs in few native calls. A decoding step is mostly Python otherwise."""

import ctypes
import struct
from typing import Any

import torch
from transformers.modeling_outputs import BaseModelOutputWithPast

from harness.engine.cpu import x86
from harness.engine.cpu.attention import PassAttention
from harness.engine.cpu.linear import PackedLinear, SiblingLinear
from harness.engine.cpu.linear_kernel import PanelWeights
from harness.engine.cpu.norms import NativeNorm
from harness.engine.model.blocks import (
    Fused,
    FusedLayer,
    FusedMlp,
    feed_forward,
    is_plain_decoder,
    is_plain_layer,
    is_swiglu,
)
from harness.engine.passes import PassCall

_LAYER = struct.Struct("12q3d")  # struct Layer in kernels/dense.cpp
_ARGUMENTS = (ctypes.c_char_p, *[ctypes.c_void_p] * 4, *[ctypes.c_int64] * 2)
_DECODER_ARGUMENTS = (ctypes.c_char_p, ctypes.c_int64, *_ARGUMENTS[1:])


@torch.no_grad()
def fuse_blocks(model: torch.nn.Module) -> None:
    """For a model whose linear layers are prepacked and whose norms are fused."""
    for module in model.modules():
        if type(module).__name__.endswith("MLP") and _suits_mlp_kernel(module):
            module.forward = _Mlp(module)
    for module in model.modules():
        if is_plain_layer(module, NativeNorm) and _suits_layer_kernels(module):
            module.forward = _Layer(module)
    for module in model.modules():
        if is_plain_decoder(module) and _suits_decoder_kernel(module):
            module.forward = _Decoder(module)


class _Mlp(FusedMlp):
    def __init__(self, module: Any) -> None:
        super().__init__(module)
        self.gate_up, self.down = module.gate_proj.packed.packed, module.down_proj.packed

    def _compute(self, states: torch.Tensor) -> torch.Tensor:
        return self.gate_up.swiglu(states, self.down)


class _Layer(FusedLayer):
    def __init__(self, layer: Any) -> None:
        qkv, output, block = layer.self_attn.q_proj.packed, layer.self_attn.o_proj.packed, feed_forward(layer)
        mlp = (
            block.forward
            if isinstance(block.forward, _Mlp) and block.forward.down.type_name == output.type_name
            else None
        )
        super().__init__(layer, block.modules() if mlp else ())
        norms = self._norms
        self._block = None if mlp else block  # computed by its own forward
        self._heads = [width // self._head_size for width in qkv.widths]
        self.key_shape = self._heads[1], self._head_size
        self._vectors = norms[0].weight.data, norms[1].weight.data, qkv.bias  # alive for as long as their addresses
        self.type_name, self.is_dense = output.type_name, mlp is not None
        self.struct = _LAYER.pack(
            *(0 if part is None else part.data_ptr() for part in self._vectors),
            *(qkv.packed.address, output.address, *((mlp.gate_up.address, mlp.down.address) if mlp else (0, 0))),
            *(self._size, *self._heads[:2], self._head_size, mlp.down.inputs if mlp else 0),
            *(norms[0].variance_epsilon, norms[1].variance_epsilon, self._multiplier),
        )
        self._before: Any = x86.kernel("dense.cpp", f"before_attention_{output.type_name}", _ARGUMENTS)
        self._after: Any = x86.kernel("dense.cpp", f"after_attention_{output.type_name}", _ARGUMENTS)

    def _compute(
        self, hidden: torch.Tensor, cosines: torch.Tensor, sines: torch.Tensor, call: PassCall
    ) -> torch.Tensor:
        tokens, size, heads, threads = hidden.shape[1], self._head_size, sum(self._heads), torch.get_num_threads()
        projected = hidden.new_empty_strided((1, heads, tokens, size), (0, size, heads * size, 1))
        addresses = hidden.data_ptr(), cosines.data_ptr(), sines.data_ptr(), projected.data_ptr()
        self._before(self.struct, *addresses, tokens, threads)
        mixed = call.attend(*projected.split_with_sizes(self._heads, 1)).contiguous()
        output, normed = torch.empty_like(hidden), torch.empty_like(hidden)
        self._after(self.struct, addresses[0], mixed.data_ptr(), output.data_ptr(), normed.data_ptr(), tokens, threads)
        return output if self._block is None else output.add_(self._block(normed), alpha=self._multiplier)


class _Decoder(Fused):
    """All the layers in one call."""

    def __init__(self, decoder: Any) -> None:
        super().__init__(decoder, decoder.layers.modules())
        self._decoder, self._count = decoder, len(decoder.layers)
        self._layers = [layer.forward for layer in decoder.layers]
        self._structs = b"".join(layer.struct for layer in self._layers)
        name = f"decoder_{self._layers[0].type_name}"
        self._kernel: Any = x86.kernel("dense.cpp", name, _DECODER_ARGUMENTS, ctypes.c_int)

    def __call__(self, *others: Any, **named: Any) -> Any:
        decoder, call = self._decoder, named.get("harness_call")
        is_changed = self._must_use_stock() or decoder.config.num_hidden_layers != self._count
        if is_changed or named.get("input_ids") is None or not isinstance(call, PassCall):
            return self._stock(*others, **named)
        if not isinstance(attention := call.unobserved_attention, PassAttention):
            return self._stock(*others, **named)
        hidden = decoder.embed_tokens(named["input_ids"]) * getattr(decoder, "embedding_multiplier", 1)
        cosines, sines = decoder.rotary_emb(hidden, named["position_ids"])
        if not self._layers[0].can_read(hidden, cosines, sines):
            return self._stock(*others, **named)
        tensors, tokens = [part.contiguous() for part in (hidden, cosines, sines)], hidden.shape[1]
        callback = attention.for_decoder(call.layers, (tokens, *self._layers[0].key_shape))
        addresses = callback.address, *(part.data_ptr() for part in tensors)
        if self._kernel(self._structs, self._count, *addresses, tokens, torch.get_num_threads()):
            raise RuntimeError("the KV store's tables do not match the pass")
        return BaseModelOutputWithPast(last_hidden_state=decoder.norm(tensors[0]))


def _suits_decoder_kernel(decoder: Any) -> bool:
    layers = [layer.forward for layer in decoder.layers]
    are_dense = all(isinstance(layer, _Layer) and layer.is_dense for layer in layers)
    return are_dense and len({layer.type_name for layer in layers}) == 1


def _are_panels(module: Any, first_name: str, last_name: str) -> bool:
    """Whether the kernels can read the module's first layers, side by side, and its last."""
    first, last = getattr(module, first_name, None), getattr(module, last_name, None)
    if not (isinstance(first, SiblingLinear) and isinstance(last, PackedLinear)) or last.bias is not None:
        return False
    weights = first.packed.packed, last.packed
    return (
        isinstance(weights[0], PanelWeights)
        and isinstance(weights[1], PanelWeights)
        and weights[0].type_name == weights[1].type_name
    )


def _suits_layer_kernels(layer: Any) -> bool:
    norms = layer.input_layernorm, layer.post_attention_layernorm
    in_float32 = all(norm.weight.dtype == torch.float32 for norm in norms)
    return in_float32 and _are_panels(layer.self_attn, "q_proj", "o_proj")


def _suits_mlp_kernel(module: Any) -> bool:
    if not _are_panels(module, "gate_proj", "down_proj"):
        return False
    gate_up, width = module.gate_proj.packed, module.down_proj.in_features
    fits = gate_up.bias is None and width % 16 == 0 and gate_up.out_features == 2 * width
    return fits and is_swiglu(module, gate_up.in_features, torch.empty(0))
