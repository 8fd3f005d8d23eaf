# mypy: disable-error-code="no-untyped-def"
"""Keeps a tree's accepted path in every layer with one kernel. Layer by layer, it would take as long as a pass."""

from collections.abc import Sequence

import numpy as np
import torch
import triton
import triton.language as tl

from harness.engine.cuda.launch import launch, padded
from harness.engine.kv.pages import PAGE
from harness.engine.kv.tables import PageTables


@triton.jit(do_not_specialize=["width"])
def move_entries(lines, width, BLOCK: tl.constexpr):
    """A program has one head in one buffer. Its line is an address, an entry's size in 16-bit words, then moves."""
    line, words = lines + tl.program_id(0) * width, tl.arange(0, BLOCK)
    buffer, size = tl.load(line).to(tl.pointer_type(tl.int16)), tl.load(line + 1)
    for move in range(2, width, 2):
        entry = tl.load(buffer + tl.load(line + move) * size + words, words < size)
        tl.store(buffer + tl.load(line + move + 1) * size + words, entry, words < size)


def move_forward(tables: PageTables, seat: int, count: int, chosen: Sequence[int]) -> None:
    """As `contents.move_forward`. The chosen entries ascend, so no move overwrites what a later one reads."""
    layer, head = np.nonzero(np.arange(tables.lengths.shape[2]) < tables.heads[:, seat, None])
    moves = np.ravel([(source, target) for target, source in enumerate(chosen)])
    entries = (tables.lengths[layer, seat, head] - count)[:, None] + moves
    slots = tables.pages[layer[:, None], seat, head[:, None], entries // PAGE].astype(np.int64) * PAGE + entries % PAGE
    buffers = tables.derived("cuda buffers", lambda: _buffers(tables))[layer]
    lines = np.concatenate([buffers, slots[:, None].repeat(buffers.shape[1], axis=1)], axis=2)
    block = padded(int(buffers[..., 1].max()))
    for device in {shape.device for shape in tables.shapes}:
        is_here = np.array([shape.device == device for shape in tables.shapes])[layer]
        own = torch.from_numpy(lines[is_here]).flatten(0, 1).to(device, non_blocking=True)
        launch(move_entries, (len(own),), own, own.shape[1], BLOCK=block, num_warps=1)


def _buffers(tables: PageTables) -> np.ndarray:
    """[layers, buffers, 2]: the start of a line."""
    return np.array(
        [
            [(buffer.data_ptr(), buffer.stride(1) * buffer.itemsize // 2) for buffer in pool.buffers]
            for pool in tables.exact
        ]
    )
