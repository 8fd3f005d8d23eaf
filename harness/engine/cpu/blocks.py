"""Llama-like decoder layers and MLPs in a few native calls each. A decoding step is mostly Python otherwise.

A module keeps its stock forward for whenever the shortcut would skip something: compiling, or a method that has
hooked, patched or replaced a part of it.
"""

import ctypes
import struct
from collections.abc import Iterable
from typing import Any

import torch
import torch.nn.functional as F

from harness.engine.cpu import x86
from harness.engine.cpu.linear import PackedLinear, SiblingLinear
from harness.engine.cpu.linear_kernel import PanelWeights
from harness.engine.cpu.norms import NativeNorm
from harness.engine.passes import PassCall

# In these families a layer is an RMS norm, attention that rotates whole heads by halves, another norm, and an MLP or
# experts, with two residual sums and nothing else.
_FAMILIES = ("Llama", "Mistral", "Mixtral", "Qwen2", "Qwen2Moe", "Granite", "GraniteMoe")
_PLAIN_LAYERS = {(f"{family}DecoderLayer", f"{family}Attention") for family in _FAMILIES}
_LAYER = struct.Struct("12q3d")  # struct Layer in kernels/dense.cpp
_ARGUMENTS = (ctypes.c_char_p, *[ctypes.c_void_p] * 4, *[ctypes.c_int64] * 2)


@torch.no_grad()
def fuse_blocks(model: torch.nn.Module) -> None:
    """For a model whose linear layers are prepacked and whose norms are fused."""
    for module in model.modules():
        if (
            type(module).__name__.endswith("MLP")
            and _are_panels(module, "gate_proj", "down_proj")
            and _is_swiglu(module)
        ):
            module.forward = _FusedMlp(module)
    for module in model.modules():
        if _is_plain_layer(module):
            module.forward = _FusedLayer(module)


class _Fused:
    def __init__(self, module: Any, skipped: Iterable[torch.nn.Module]) -> None:
        self._stock, self._skipped = module.forward, [vars(each) for each in skipped]
        self._hooks = [each[kind] for each in self._skipped for kind in ("_forward_hooks", "_forward_pre_hooks")]
        self._children = [module._modules, *(each["_modules"] for each in self._skipped)]
        self._as_loaded = [dict(each) for each in self._children], [each.get("forward") for each in self._skipped]

    def _must_use_stock(self) -> bool:
        if torch.compiler.is_compiling() or any(self._hooks):
            return True
        return (self._children, [each.get("forward") for each in self._skipped]) != self._as_loaded


class _FusedMlp(_Fused):
    def __init__(self, module: Any) -> None:
        super().__init__(module, module.children())
        self.gate_up, self.down = module.gate_proj.packed.packed, module.down_proj.packed

    def __call__(self, states: torch.Tensor, *others: Any, **named: Any) -> Any:
        if others or named or self._must_use_stock():
            return self._stock(states, *others, **named)
        return self.gate_up.swiglu(states, self.down)


class _FusedLayer(_Fused):
    def __init__(self, layer: Any) -> None:
        attention, norms = layer.self_attn, (layer.input_layernorm, layer.post_attention_layernorm)
        qkv, output = attention.q_proj.packed, attention.o_proj.packed
        block = layer.mlp if hasattr(layer, "mlp") else layer.block_sparse_moe
        mlp = (
            block.forward if isinstance(block.forward, _FusedMlp) and block.forward.down.dtype == output.dtype else None
        )
        super().__init__(layer, [*norms, *attention.modules(), *(block.modules() if mlp else ())])
        self._block = None if mlp else block  # computed by its own forward
        self._size, self._head_size = output.outputs, attention.head_dim
        self._heads = [width // attention.head_dim for width in qkv.widths]
        self._multiplier = getattr(layer, "residual_multiplier", 1.0)
        self._vectors = norms[0].weight.data, norms[1].weight.data, qkv.bias  # alive for as long as their addresses
        self._layer = _LAYER.pack(
            *(0 if part is None else part.data_ptr() for part in self._vectors),
            *(qkv.packed.address, output.address, *((mlp.gate_up.address, mlp.down.address) if mlp else (0, 0))),
            *(self._size, *self._heads[:2], self._head_size, mlp.down.inputs if mlp else 0),
            *(norms[0].variance_epsilon, norms[1].variance_epsilon, self._multiplier),
        )
        self._before: Any = x86.kernel("dense.cpp", f"before_attention_{output.type_name}", _ARGUMENTS)
        self._after: Any = x86.kernel("dense.cpp", f"after_attention_{output.type_name}", _ARGUMENTS)

    def __call__(self, hidden: torch.Tensor, *others: Any, **named: Any) -> Any:
        call = named.get("harness_call")
        if others or self._must_use_stock() or not isinstance(call, PassCall):
            return self._stock(hidden, *others, **named)
        cosines, sines = named["position_embeddings"]
        tokens, size, heads, threads = hidden.shape[1], self._head_size, sum(self._heads), torch.get_num_threads()
        shaped = hidden.shape == (1, tokens, self._size) and cosines.shape == sines.shape == (1, tokens, size)
        if not (shaped and hidden.dtype == cosines.dtype == sines.dtype == torch.float32):
            return self._stock(hidden, **named)
        hidden, cosines, sines = hidden.contiguous(), cosines.contiguous(), sines.contiguous()
        projected = hidden.new_empty_strided((1, heads, tokens, size), (0, size, heads * size, 1))
        addresses = hidden.data_ptr(), cosines.data_ptr(), sines.data_ptr(), projected.data_ptr()
        self._before(self._layer, *addresses, tokens, threads)
        mixed = call.attend(*projected.split_with_sizes(self._heads, 1)).contiguous()
        output, normed = torch.empty_like(hidden), torch.empty_like(hidden)
        self._after(self._layer, addresses[0], mixed.data_ptr(), output.data_ptr(), normed.data_ptr(), tokens, threads)
        return output if self._block is None else output.add_(self._block(normed), alpha=self._multiplier)


def _is_plain_layer(layer: Any) -> bool:
    attention = getattr(layer, "self_attn", None)
    if (type(layer).__name__, type(attention).__name__) not in _PLAIN_LAYERS or hasattr(layer, "_hf_hook"):
        return False
    norms = layer.input_layernorm, layer.post_attention_layernorm
    has_plain_norms = all(isinstance(norm, NativeNorm) and norm.weight.dtype == torch.float32 for norm in norms)
    return has_plain_norms and _are_panels(attention, "q_proj", "o_proj")


def _are_panels(module: Any, first_name: str, last_name: str) -> bool:
    """Whether the kernels can read the module's first layers, side by side, and its last."""
    first, last = getattr(module, first_name, None), getattr(module, last_name, None)
    if not (isinstance(first, SiblingLinear) and isinstance(last, PackedLinear)) or last.bias is not None:
        return False
    weights = first.packed.packed, last.packed
    return (
        isinstance(weights[0], PanelWeights)
        and isinstance(weights[1], PanelWeights)
        and weights[0].dtype == weights[1].dtype
    )


def _is_swiglu(module: Any) -> bool:
    """Whether it is seen to be down(silu(gate) * up) and no more."""
    gate_up, down = module.gate_proj.packed, module.down_proj
    if gate_up.bias is not None or down.in_features % 16 or gate_up.out_features != 2 * down.in_features:
        return False
    # One row is large enough for any clamp to show.
    states = torch.randn(1, 2, gate_up.in_features, generator=torch.Generator().manual_seed(0)) * torch.tensor(
        [[1], [1e3]]
    )
    gate, up = gate_up(states).chunk(2, dim=-1)
    try:
        stock = module(states)
    except TypeError:  # it needs further arguments
        return False
    return isinstance(stock, torch.Tensor) and stock.equal(down(F.silu(gate) * up))
