"""Binds kernels/prefill_attention.cpp: one row's causal attention on a CPU."""

import ctypes
import struct

import torch

from harness.engine import x86

_CALL = struct.Struct("19qd")  # the kernel's struct Call


def attend_natively(
    queries: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, scale: float
) -> torch.Tensor | None:
    """[1, heads, tokens, size], where the queries belong to the last keys. None where the kernel does not suit."""
    suits = all(part.is_cpu and part.dtype == torch.float32 for part in (queries, keys, values))
    function = suits and x86.kernel("prefill_attention.cpp", "attend", (ctypes.c_char_p,))
    if not function:
        return None
    _, heads, count, key_size = queries.shape
    _, kv_heads, slots, value_size = values.shape
    output = queries.new_empty(1, count, heads, value_size).transpose(1, 2)
    parts = [part if part.stride(3) == 1 else part.contiguous() for part in (queries, keys, values)]
    layouts = (field for part in (*parts, output) for field in (part.data_ptr(), part.stride(1), part.stride(2)))
    function(_CALL.pack(*layouts, heads, kv_heads, count, slots, key_size, value_size, torch.get_num_threads(), scale))
    return output
