"""What the devices' fused decoder layers and MLPs share: which modules they suit, and when they must stand aside.

A module keeps its stock forward for whenever the shortcut would skip something: compiling, or a method that has
hooked, patched or replaced a part of it.
"""

from collections.abc import Iterable
from typing import Any

import torch
import torch.nn.functional as F

from harness.engine.passes import PassCall

# In these families a layer is an RMS norm, attention that rotates whole heads by halves, another norm, and an MLP or
# experts, with two residual sums and nothing else.
_FAMILIES = ("Llama", "Mistral", "Mixtral", "Qwen2", "Qwen2Moe", "Granite", "GraniteMoe")
_PLAIN_LAYERS = {(f"{family}DecoderLayer", f"{family}Attention") for family in _FAMILIES}
# Linear layers that read the same input.
QKV, GATE_UP = ("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj")


class Fused:
    """Stands in for the forward of `module`, and does the work of the `skipped` modules without calling them."""

    def __init__(self, module: Any, skipped: Iterable[torch.nn.Module]) -> None:
        self._stock, self._skipped = module.forward, [vars(each) for each in skipped]
        self._hooks = [each[kind] for each in self._skipped for kind in ("_forward_hooks", "_forward_pre_hooks")]
        self._children = [module._modules, *(each["_modules"] for each in self._skipped)]
        self._as_loaded = [dict(each) for each in self._children], [each.get("forward") for each in self._skipped]

    def _must_use_stock(self) -> bool:
        if torch.compiler.is_compiling() or any(self._hooks):
            return True
        return (self._children, [each.get("forward") for each in self._skipped]) != self._as_loaded


class FusedMlp(Fused):
    def __init__(self, module: Any) -> None:
        super().__init__(module, module.children())

    def __call__(self, states: torch.Tensor, *others: Any, **named: Any) -> Any:
        if others or named or self._must_use_stock():
            return self._stock(states, *others, **named)
        return self._compute(states)

    def _compute(self, states: torch.Tensor) -> torch.Tensor:
        raise NotImplementedError


class FusedLayer(Fused):
    """Skips the norms and attention's modules, and any of `also_skipped`."""

    def __init__(self, layer: Any, also_skipped: Iterable[torch.nn.Module] = ()) -> None:
        self._norms = layer.input_layernorm, layer.post_attention_layernorm
        super().__init__(layer, [*self._norms, *layer.self_attn.modules(), *also_skipped])
        self._size, self._head_size = len(self._norms[0].weight), layer.self_attn.head_dim
        self._dtype = self._norms[0].weight.dtype
        self._multiplier = getattr(layer, "residual_multiplier", 1.0)

    def __call__(self, hidden: torch.Tensor, *others: Any, **named: Any) -> Any:
        call = named.get("harness_call")
        if others or self._must_use_stock() or not isinstance(call, PassCall):
            return self._stock(hidden, *others, **named)
        cosines, sines = named["position_embeddings"]
        if not self.can_read(hidden, cosines, sines):
            return self._stock(hidden, **named)
        return self._compute(hidden.contiguous(), cosines.contiguous(), sines.contiguous(), call)

    def can_read(self, hidden: torch.Tensor, cosines: torch.Tensor, sines: torch.Tensor) -> bool:
        tokens = hidden.shape[1]
        return (
            hidden.shape == (1, tokens, self._size)
            and cosines.shape == sines.shape == (1, tokens, self._head_size)
            and hidden.dtype == cosines.dtype == sines.dtype == self._dtype
        )

    def _compute(
        self, hidden: torch.Tensor, cosines: torch.Tensor, sines: torch.Tensor, call: PassCall
    ) -> torch.Tensor:
        raise NotImplementedError


def is_plain_layer(layer: Any, norm: type[torch.nn.Module]) -> bool:
    """Whether it is a Llama-like decoder layer whose norms are of this class."""
    names = type(layer).__name__, type(getattr(layer, "self_attn", None)).__name__
    if names not in _PLAIN_LAYERS or hasattr(layer, "_hf_hook"):
        return False
    return isinstance(layer.input_layernorm, norm) and isinstance(layer.post_attention_layernorm, norm)


def is_plain_decoder(module: Any) -> bool:
    """Whether it is an embedding, which Granite scales, one rotary encoding, Llama-like layers and a norm."""
    return type(module).__name__.removesuffix("Model") in _FAMILIES


def feed_forward(layer: Any) -> Any:
    """A plain layer's MLP or block of experts."""
    return layer.mlp if hasattr(layer, "mlp") else layer.block_sparse_moe


def is_swiglu(module: Any, size: int, like: torch.Tensor) -> bool:
    """Whether it is seen to be down(silu(gate) * up) and no more, on states with the dtype and device of `like`."""
    # One row is large enough for any clamp to show, and small enough for float16.
    spreads = torch.tensor([[1], [30 if like.dtype == torch.float16 else 1e3]])
    states = (torch.randn(1, 2, size, generator=torch.Generator().manual_seed(0)) * spreads).to(like)
    try:
        stock = module(states)
    except TypeError:  # it needs further arguments
        return False
    expected = module.down_proj(F.silu(module.gate_proj(states)) * module.up_proj(states))
    return isinstance(stock, torch.Tensor) and torch.allclose(stock, expected, rtol=0, atol=0, equal_nan=True)
