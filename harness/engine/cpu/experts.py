"""Binds the kernel that runs all of a layer's experts in one call."""

import ctypes
from collections.abc import Mapping
from ctypes import c_int64, c_void_p
from functools import cache
from typing import Any

import torch

from harness.engine.cpu import bindings, huge_pages
from harness.engine.cpu.linear_kernel import DTYPES, narrowest
from harness.engine.model.codes import BLOCK, Codes
from harness.engine.model.experts import ExpertLayer

_FLOATS = {torch.float32: "float32", torch.bfloat16: "bfloat16", torch.float16: "float16"}


# These mirror the structs in kernels/experts_call.h.
class ExpertWeights(ctypes.Structure):
    _fields_ = (
        *((name, c_void_p) for name in ("run", "gate_up", "down", "gate_up_scales", "down_scales")),
        *((name, c_int64) for name in ("size", "width", "num_experts", "num_slots")),
    )


class _ExpertsCall(ctypes.Structure):
    _fields_ = (
        *((name, c_void_p) for name in ("weights", "hidden", "topk_ids", "slots", "outputs")),
        *((name, c_int64) for name in ("num_tokens", "top_k", "threads", "is_bfloat16")),
    )


_Kernel = ctypes.CFUNCTYPE(ctypes.c_int, c_void_p)


def kernel_for(layer: ExpertLayer, weight_type: torch.dtype | str) -> int | None:
    """The kernel's address. `weight_type` is a dtype, or the format of codes."""
    name, step = (weight_type, BLOCK) if isinstance(weight_type, str) else (_FLOATS.get(weight_type), 16)
    if name is None or not layer.is_swiglu or any(size % step for size in layer.shapes["down_proj"]):
        return None
    return _address(name)


@cache
def _address(type_name: str) -> int | None:
    kernel: Any = bindings.kernel("experts.cpp", f"experts_{type_name}", ())
    return kernel and ctypes.cast(kernel, c_void_p).value


def narrow_experts(layer: ExpertLayer) -> None:
    """Stores resident float32 experts in 16 bits if that loses nothing, which halves the bytes that decoding reads."""
    stacks = layer.stacks()
    if not all(
        isinstance(stack, torch.Tensor) and stack.is_cpu and stack.dtype == torch.float32 for stack in stacks.values()
    ):
        return
    if not kernel_for(layer, torch.float32):
        return
    narrowed = {name: narrowest(stack.detach()) for name, stack in stacks.items()}
    if len({stack.dtype for stack in narrowed.values()}) == 1:
        for name, stack in narrowed.items():
            setattr(layer.module, name, torch.nn.Parameter(huge_pages.copy_of(stack), requires_grad=False))


def resident_weights(layer: ExpertLayer) -> ExpertWeights:
    """The layer's own experts. `run` is null if they are offloaded, or if no kernel suits them."""
    stacks = layer.stacks()
    is_resident = all(stack.device.type == "cpu" for stack in stacks.values())
    return (is_resident and _describe(layer, stacks)) or ExpertWeights()


def run_experts(
    layer: ExpertLayer,
    hidden: torch.Tensor,
    topk_ids: torch.Tensor,
    stacks: Mapping[str, Any],
    slots: torch.Tensor | None,
    outputs: torch.Tensor,
) -> bool:
    """As `Device.run_experts`."""
    weights = _describe(layer, stacks)
    if weights is None or hidden.dtype not in DTYPES:
        return False
    states = hidden.float().contiguous()
    results = outputs.float()  # `outputs` itself in a float32 model
    topk_ids = topk_ids.long().contiguous()
    addresses = (None if part is None else part.data_ptr() for part in (states, topk_ids, slots, results))
    is_bfloat16 = hidden.dtype == torch.bfloat16
    call = _ExpertsCall(ctypes.addressof(weights), *addresses, *topk_ids.shape, torch.get_num_threads(), is_bfloat16)
    if hidden.shape != (len(topk_ids), weights.size) or _Kernel(weights.run)(ctypes.addressof(call)):
        raise RuntimeError(f"the routing of {layer.name} does not match its experts' weights")
    if results is not outputs:
        outputs.copy_(results)
    return True


def _describe(layer: ExpertLayer, stacks: Mapping[str, Any]) -> ExpertWeights | None:
    down = stacks["down_proj"]
    kernel = kernel_for(layer, down.format if isinstance(down, Codes) else down.dtype)
    if kernel is None:
        return None
    gate_up = stacks["gate_up_proj"]
    num_slots, size, width = down.shape
    if gate_up.shape != (num_slots, 2 * width, size):
        raise RuntimeError(f"the experts' weights of {layer.name} do not match one another")
    if isinstance(down, Codes):
        tensors: tuple[Any, ...] = gate_up.codes, down.codes, gate_up.scales, down.scales
    elif gate_up.dtype == down.dtype and gate_up.is_contiguous() and down.is_contiguous():
        tensors = gate_up, down, None, None
    else:
        return None
    addresses = (None if tensor is None else tensor.data_ptr() for tensor in tensors)
    return ExpertWeights(kernel, *addresses, size, width, layer.count, num_slots)
