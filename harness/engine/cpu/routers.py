"""A block of routed experts whose router is one native call, where torch takes five and two modules."""

import ctypes
from collections.abc import Callable
from typing import Any

import torch

from harness.engine.cpu import x86
from harness.engine.model.blocks import FusedMlp
from harness.engine.model.experts import ExpertLayer

_ARGUMENTS = (*[ctypes.c_void_p] * 4, *[ctypes.c_int64] * 6)


@torch.no_grad()
def fuse_router(model: Any, layer: ExpertLayer) -> None:
    """Only where the block is seen to be a softmax over the best experts, and their mixture, and no more."""
    block, kernel = model.get_submodule(layer.name.rpartition(".")[0]), x86.kernel("experts.cpp", "route", _ARGUMENTS)
    others = [child for child in block.children() if child is not layer.module]
    is_patched = any("forward" in vars(each) for each in block.modules())  # as by accelerate, which moves weights
    if kernel is None or len(others) != 1 or is_patched:
        return
    weight, top_k = getattr(others[0], "weight", None), getattr(others[0], "top_k", None)
    if not (top_k and _suits_kernel(weight)) or len(others[0].state_dict()) != 1:
        return
    for over_all in (False, True):
        fused = _RoutedBlock(block, others[0], layer, kernel, over_all)
        if _routes_alike(block.forward, fused, layer, others[0].weight.shape[1]):
            block.forward = fused
            return


class _RoutedBlock(FusedMlp):
    def __init__(self, block: Any, router: Any, layer: ExpertLayer, kernel: Callable, over_all: bool) -> None:
        super().__init__(block)
        self._router, self._experts, self._kernel, self._over_all = router, layer.module, kernel, over_all

    def _compute(self, states: torch.Tensor) -> torch.Tensor:
        weight, top_k = self._router.weight, self._router.top_k
        if not _suits_kernel(weight) or states.dtype != torch.float32 or not 0 < top_k <= weight.shape[0]:
            return self._stock(states)
        experts, size = weight.shape
        hidden = states.reshape(-1, size).contiguous()
        tokens = hidden.shape[0]
        choices, shares = torch.empty(tokens, top_k, dtype=torch.long), hidden.new_empty(tokens, top_k)
        addresses = hidden.data_ptr(), weight.data_ptr(), choices.data_ptr(), shares.data_ptr()
        self._kernel(*addresses, tokens, size, experts, top_k, self._over_all, torch.get_num_threads())
        return self._experts.harness_mix(hidden, choices, shares).view_as(states)


def _suits_kernel(weight: Any) -> bool:
    if not (isinstance(weight, torch.Tensor) and weight.is_cpu and weight.dim() == 2 and weight.is_contiguous()):
        return False
    experts, size = weight.shape
    return weight.dtype == torch.float32 and experts % 4 == 0 and size % 16 == 0


def _routes_alike(stock: Callable, fused: _RoutedBlock, layer: ExpertLayer, size: int) -> bool:
    """Runs both with stand-ins for the experts, whose weights may be elsewhere."""
    generator = torch.Generator().manual_seed(0)
    states, signatures = (
        torch.randn(1, 8, size, generator=generator),
        torch.randn(layer.count, size, generator=generator),
    )

    def mix(hidden: torch.Tensor, choices: torch.Tensor, shares: torch.Tensor) -> torch.Tensor:
        return hidden * (shares[..., None] * signatures[choices]).sum(dim=1)

    layer.module.forward = layer.module.harness_mix = mix
    try:
        expected = stock(states)
        return isinstance(expected, torch.Tensor) and torch.allclose(fused._compute(states), expected, atol=1e-4)
    except TypeError:  # it needs further arguments
        return False
    finally:
        del layer.module.forward, layer.module.harness_mix
