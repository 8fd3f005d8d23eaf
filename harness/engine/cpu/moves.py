"""Compacts the KV of a draft tree's accepted path. Call overhead dominates, so this uses few NumPy calls."""

from collections.abc import Sequence

import numpy as np
import torch

from harness.core.paging import PAGE
from harness.engine.kv.pages import PagePool
from harness.engine.kv.tables import PageTables


def compact_path(tables: PageTables, req_index: int, count: int, chosen: Sequence[int]) -> None:
    """As `contents.compact_path`, but it finds all the layers' slots at once, and skips entries that are in place."""
    moves = np.array([(place, node) for place, node in enumerate(chosen) if place != node]).T
    entries = np.maximum(tables.lengths[:, req_index, :, None] - count, 0) + moves.ravel()
    pages = np.take_along_axis(tables.pages[:, req_index], entries // PAGE, axis=2).astype(np.int64)
    targets, sources = np.split(pages * PAGE + entries % PAGE, 2, axis=2)
    by_layer = tables.derived("entries", lambda: [_entries(pool) for pool in tables.main_pools])
    for layer, heads in enumerate(tables.heads[:, req_index].tolist()):
        target = targets[layer, :heads]
        source = sources[layer, :heads]
        for buffer in by_layer[layer]:
            buffer[target] = buffer[source]


def _entries(pool: PagePool) -> list[np.ndarray]:
    """Each buffer as a flat array of opaque entries."""
    stored = [buffer for buffer in pool.buffers if buffer.numel()]  # latent attention stores no values
    arrays = [buffer.view(torch.uint8).view(pool.capacity * PAGE, -1).numpy() for buffer in stored]
    return [array.view(f"V{array.shape[1]}")[:, 0] for array in arrays]
