"""Binds the CPU's attention kernels: decoding's, for all rows in one call, and prefill's, for one row."""

import ctypes
import struct
import sys
from array import array

import torch

from harness.core.errors import UserError
from harness.core.native import load_library
from harness.engine import x86
from harness.engine.kv import LayerKV
from harness.engine.passes import Pass

_MOST_TOKENS = 32  # past this, torch's matrix products win
_CALL = struct.Struct("19qd")  # either kernel's struct Call


class AttentionKernel:
    def __init__(self, size: int) -> None:
        self._size = size
        self._function = load_library("attention.cpp", [f"-DHEAD_SIZE={size}"]).append_and_attend
        self._function.argtypes, self._function.restype = [ctypes.c_char_p], None

    @classmethod
    def suiting(cls, keys: torch.Tensor, values: torch.Tensor) -> "AttentionKernel | None":
        size = keys.shape[3]
        if not (keys.is_cpu and keys.dtype == torch.float32 and size == values.shape[3] and size % 16 == 0):
            return None
        try:
            return cls(size)
        except UserError as error:
            print(f"note: long contexts will decode more slowly: {error}", file=sys.stderr)
            return None

    def covers(self, current: Pass, queries: torch.Tensor, values: torch.Tensor) -> bool:
        return queries.shape[3] == values.shape[3] == self._size and current.shared(
            "suits the kernel",
            lambda: current.selection is None and max(len(feed.tokens) for feed in current.feeds) <= _MOST_TOKENS,
        )

    def attend(
        self, current: Pass, layer: LayerKV, queries: torch.Tensor, entries: list[torch.Tensor], scale: float
    ) -> torch.Tensor:
        feeds = array("q")
        slots = 0
        for feed, span in zip(current.feeds, current.spans, strict=True):
            held, count = layer.lengths[feed.row], span.stop - span.start
            feeds.extend((feed.row, span.start, count, held))
            slots = max(slots, held + count)
        inputs = _with_contiguous_vectors(queries, *layer.make_room(entries, slots))
        keys, values = layer.buffers
        output = queries.new_empty(1, queries.shape[2], queries.shape[1], self._size)
        self._function(
            _CALL.pack(
                *_tensor_fields(*inputs),
                *(keys.data_ptr(), values.data_ptr(), output.data_ptr(), feeds.buffer_info()[0], len(current.feeds)),
                *(queries.shape[1], keys.shape[1], keys.shape[2], self._size, torch.get_num_threads(), scale),
            )
        )
        for feed in current.feeds:
            layer.lengths[feed.row] += len(feed.tokens)
        return output.transpose(1, 2)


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
    parts = _with_contiguous_vectors(queries, keys, values)
    layouts = _tensor_fields(*parts, output)
    function(_CALL.pack(*layouts, heads, kv_heads, count, slots, key_size, value_size, torch.get_num_threads(), scale))
    return output


def _with_contiguous_vectors(*parts: torch.Tensor) -> list[torch.Tensor]:
    return [part if part.stride(3) == 1 else part.contiguous() for part in parts]


def _tensor_fields(*parts: torch.Tensor) -> list[int]:
    """Each one's struct Tensor. The caller keeps the tensors alive."""
    return [field for part in parts for field in (part.data_ptr(), part.stride(1), part.stride(2))]
