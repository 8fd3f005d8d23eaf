"""Binds the x86 kernel that runs all of a layer's experts in one call."""

import ctypes
import struct
from collections.abc import Callable, Mapping
from typing import Any

import torch

from harness.engine.cpu import huge_pages, x86
from harness.engine.cpu.linear_kernel import narrowest
from harness.engine.model.codes import BLOCK, Codes
from harness.engine.model.experts import ExpertLayer

_CALL = struct.Struct("15q")
_FLOATS = {torch.float32: "float32", torch.bfloat16: "bfloat16", torch.float16: "float16"}


def kernel_for(layer: ExpertLayer, weight_type: torch.dtype | str) -> Callable[[bytes], int] | None:
    """`weight_type` is a dtype, or the format of codes."""
    name, step = (weight_type, BLOCK) if isinstance(weight_type, str) else (_FLOATS.get(weight_type), 16)
    if name is None or not layer.is_swiglu or any(size % step for size in layer.shapes["down_proj"]):
        return None
    return x86.kernel("experts.cpp", f"experts_{name}", (ctypes.c_char_p,), ctypes.c_int)


def narrow_experts(layer: ExpertLayer) -> None:
    """Holds resident float32 experts in 16 bits where that is exact. Decoding then reads half the bytes."""
    stacks = layer.stacks()
    if not all(
        isinstance(stack, torch.Tensor) and stack.is_cpu and stack.dtype == torch.float32 for stack in stacks.values()
    ):
        return
    if hasattr(layer.module, "_hf_hook") or not kernel_for(layer, torch.float32):  # accelerate moves hooked weights
        return
    narrowed = {name: narrowest(stack.detach()) for name, stack in stacks.items()}
    if len({stack.dtype for stack in narrowed.values()}) == 1:
        for name, stack in narrowed.items():
            setattr(layer.module, name, torch.nn.Parameter(huge_pages.copy_of(stack), requires_grad=False))


def run_experts(
    layer: ExpertLayer,
    hidden: torch.Tensor,
    choices: torch.Tensor,
    stacks: Mapping[str, Any],
    slots: torch.Tensor | None,
    outputs: torch.Tensor,
) -> bool:
    """As `Device.run_experts`."""
    down = stacks["down_proj"]
    kernel = kernel_for(layer, down.format if isinstance(down, Codes) else down.dtype)
    if kernel is None or hidden.dtype != torch.float32:
        return False
    gate_up, (slot_count, size, width) = stacks["gate_up_proj"], down.shape
    if isinstance(down, Codes):
        weights: tuple[Any, ...] = gate_up.codes, down.codes, gate_up.scales, down.scales
    elif gate_up.dtype == down.dtype and gate_up.is_contiguous() and down.is_contiguous():
        weights = gate_up, down, None, None
    else:
        return False
    hidden, choices = hidden.contiguous(), choices.long().contiguous()
    fits = gate_up.shape == (slot_count, 2 * width, size) and hidden.shape == (choices.shape[0], size)
    addresses = (0 if part is None else part.data_ptr() for part in (hidden, choices, slots, *weights, outputs))
    sizes = *choices.shape, size, width, layer.count, slot_count
    if not fits or kernel(_CALL.pack(*addresses, *sizes, torch.get_num_threads())):
        raise RuntimeError(f"the routing of {layer.name} does not match its experts' weights")
    return True
