# mypy: disable-error-code="no-untyped-def"
"""Moves KV entries in all layers with one launch. A launch for each layer would take as long as a forward pass."""

from collections.abc import Sequence

import numpy as np
import torch
import triton
import triton.language as tl

from harness.core.paging import PAGE
from harness.engine.cuda.launch import launch, padded
from harness.engine.kv.copier import Copier, as_words, upload
from harness.engine.kv.tables import PageTables

_COPIED_WORDS = 2048  # by one program


@triton.jit(do_not_specialize=["width"])
def move_entries(jobs, width, BLOCK: tl.constexpr):
    """A program serves one head in one buffer. Its job is [address, entry size in 16-bit words, moves...]."""
    job = jobs + tl.program_id(0) * width
    words = tl.arange(0, BLOCK)
    buffer = tl.load(job).to(tl.pointer_type(tl.int16))
    size = tl.load(job + 1)
    for move in range(2, width, 2):
        entry = tl.load(buffer + tl.load(job + move) * size + words, words < size)
        tl.store(buffer + tl.load(job + move + 1) * size + words, entry, words < size)


@triton.jit(do_not_specialize=["size"])
def copy_rows(layers, index, rows, size, GATHERS: tl.constexpr, BLOCK: tl.constexpr):
    """A row of `layers` is a buffer's address, its first row in `index` and `rows`, and its number of rows."""
    layer = layers + tl.program_id(1) * 3
    buffer = tl.load(layer).to(tl.pointer_type(rows.dtype.element_ty))
    first = tl.load(layer + 1)
    words = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    mask = words < tl.load(layer + 2) * size
    in_buffer = buffer + tl.load(index + first + words // size, mask, 0) * size + words % size
    in_rows = rows + first * size + words
    if GATHERS:
        tl.store(in_rows, tl.load(in_buffer, mask), mask)
    else:
        tl.store(in_buffer, tl.load(in_rows, mask), mask)


class TritonCopier(Copier):
    def gather(self, buffers: Sequence[torch.Tensor], index: torch.Tensor, counts: Sequence[int]) -> torch.Tensor:
        if len(buffers) == 1:
            return super().gather(buffers, index, counts)
        rows = buffers[0].new_empty(len(index), *buffers[0].shape[1:])
        _copy(buffers, index, counts, rows, gathers=True)
        return rows

    def scatter(
        self, buffers: Sequence[torch.Tensor], index: torch.Tensor, counts: Sequence[int], rows: torch.Tensor
    ) -> None:
        if len(buffers) == 1:
            super().scatter(buffers, index, counts, rows)
        else:
            _copy(buffers, index, counts, rows.contiguous(), gathers=False)


def _copy(
    buffers: Sequence[torch.Tensor], index: torch.Tensor, counts: Sequence[int], rows: torch.Tensor, gathers: bool
) -> None:
    if rows.numel():
        words = as_words(rows)
        addresses = [buffer.data_ptr() for buffer in buffers]
        layers = upload(np.column_stack([addresses, np.cumsum(counts) - counts, counts]), rows.device)
        grid = triton.cdiv(max(counts) * words.shape[1], _COPIED_WORDS), len(buffers)
        launch(copy_rows, grid, layers, index, words, words.shape[1], GATHERS=gathers, BLOCK=_COPIED_WORDS)


def compact_path(tables: PageTables, req_index: int, count: int, chosen: Sequence[int]) -> None:
    """As `contents.compact_path`. The chosen entries ascend, so no move overwrites what a later one reads."""
    layer, head = np.nonzero(np.arange(tables.lengths.shape[2]) < tables.heads[:, req_index, None])
    moves = np.ravel([(source, target) for target, source in enumerate(chosen)])
    entries = (tables.lengths[layer, req_index, head] - count)[:, None] + moves
    pages = tables.pages[layer[:, None], req_index, head[:, None], entries // PAGE].astype(np.int64)
    slots = pages * PAGE + entries % PAGE
    buffers = tables.derived("cuda buffers", lambda: _buffers(tables))[layer]
    jobs = np.concatenate([buffers, slots[:, None].repeat(buffers.shape[1], axis=1)], axis=2)
    block = padded(int(buffers[..., 1].max()))
    for device in {shape.device for shape in tables.shapes}:
        is_here = np.array([shape.device == device for shape in tables.shapes])[layer]
        own = torch.from_numpy(jobs[is_here]).flatten(0, 1).to(device, non_blocking=True)
        launch(move_entries, (len(own),), own, own.shape[1], BLOCK=block, num_warps=1)


def _buffers(tables: PageTables) -> np.ndarray:
    """[layers, buffers, 2]: each buffer's address and entry size, as a job of `move_entries` starts."""
    return np.array(
        [
            [(buffer.data_ptr(), buffer.stride(1) * buffer.itemsize // 2) for buffer in pool.buffers]
            for pool in tables.main_pools
        ]
    )
