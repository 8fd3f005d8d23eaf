"""Llama-like attention and MLP modules in a few native calls each. A decoding step is mostly Python otherwise.

A module keeps its stock forward for whenever the shortcut would skip something: compiling, or a hook on a child.
"""

import ctypes
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F

from harness.engine.cpu import x86
from harness.engine.cpu.linear import PackedLinear, SiblingLinear
from harness.engine.cpu.linear_kernel import PanelWeights
from harness.engine.passes import PassCall

# These project, rotate whole heads by halves, attend and project again, and do nothing else.
_PLAIN_ATTENTION = {
    f"{family}Attention" for family in ("Llama", "Mistral", "Mixtral", "Qwen2", "Qwen2Moe", "Granite", "GraniteMoe")
}
_ROTATE_ARGUMENTS = (*[ctypes.c_void_p] * 3, *[ctypes.c_int64] * 5)


@torch.no_grad()
def fuse_blocks(model: torch.nn.Module) -> None:
    """For a model whose linear layers are prepacked."""
    rotate = x86.kernel("elementwise.cpp", "rotate", _ROTATE_ARGUMENTS)
    for module in model.modules():
        name = type(module).__name__
        if rotate and name in _PLAIN_ATTENTION and _has_packed(module, "q_proj", "o_proj"):
            module.forward = _FusedAttention(module, rotate)
        elif name.endswith("MLP") and _has_packed(module, "gate_proj", "down_proj") and _is_swiglu(module):
            module.forward = _FusedMlp(module)


def _has_packed(module: Any, first: str, last: str) -> bool:
    children = getattr(module, first, None), getattr(module, last, None)
    return isinstance(children[0], SiblingLinear) and isinstance(children[1], PackedLinear)


class _Fused:
    def __init__(self, module: Any, first: SiblingLinear, last: PackedLinear) -> None:
        self._stock, self._first, self._last = module.forward, first.packed, last
        self._hooks = [
            hooks for child in module.children() for hooks in (child._forward_hooks, child._forward_pre_hooks)
        ]

    def _must_use_stock(self) -> bool:
        return torch.compiler.is_compiling() or any(self._hooks)


class _FusedAttention(_Fused):
    def __init__(self, module: Any, rotate: Callable) -> None:
        super().__init__(module, module.q_proj, module.o_proj)
        self._rotate, self._head_size = rotate, module.head_dim
        self._heads = [width // module.head_dim for width in self._first.widths]

    def __call__(self, *arguments: Any, **named: Any) -> Any:
        call = named.get("harness_call")
        if arguments or self._must_use_stock() or not isinstance(call, PassCall):
            return self._stock(*arguments, **named)
        projected, size = self._first.forward(named["hidden_states"]), self._head_size
        _, tokens, width = projected.shape
        cosines, sines = (part.contiguous() for part in named["position_embeddings"])
        if not (cosines.shape == sines.shape == (1, tokens, size) and cosines.dtype == sines.dtype == torch.float32):
            return self._stock(**named)
        addresses = projected.data_ptr(), cosines.data_ptr(), sines.data_ptr()
        self._rotate(*addresses, tokens, width, self._heads[0] + self._heads[1], size, torch.get_num_threads())
        by_head = projected.as_strided((1, width // size, tokens, size), (0, size, width, 1))
        mixed = call.attend(*by_head.split_with_sizes(self._heads, 1))
        return self._last.forward(mixed.view(1, tokens, -1)), None


class _FusedMlp(_Fused):
    def __init__(self, module: Any) -> None:
        super().__init__(module, module.gate_proj, module.down_proj)
        self._gate_up, self._down = module.gate_proj.packed.packed, module.down_proj.packed

    def __call__(self, states: torch.Tensor, *others: Any, **named: Any) -> Any:
        if others or named or self._must_use_stock():
            return self._stock(states, *others, **named)
        return self._gate_up.swiglu(states, self._down)


def _is_swiglu(module: Any) -> bool:
    """Whether the kernel can read its weights, and it is seen to be down(silu(gate) * up) and no more."""
    gate_up, down = module.gate_proj.packed, module.down_proj
    if any(layer.bias is not None or not isinstance(layer.packed, PanelWeights) for layer in (gate_up, down)):
        return False
    if (
        gate_up.packed.dtype != down.packed.dtype
        or down.in_features % 16
        or gate_up.out_features != 2 * down.in_features
    ):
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
