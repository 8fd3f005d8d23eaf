"""Decides when a waiting request may start."""

import time
from collections import deque
from collections.abc import Sequence

from harness.engine.batch import Batch, Row


class Admission:
    """Rows start in order. Without a load, all of them start at once.

    A row is never pre-empted, so it starts only if the KV budget has room for all that it and the running rows can
    still add. Once a method has shrunk a row's prompt, the pages that it freed are there for the next row.
    """

    def __init__(self, batch: Batch, shrinks_prompts: bool) -> None:
        self._batch, self._load, self._shrinks_prompts = batch, batch.load, shrinks_prompts
        self.waiting = deque(batch.rows)

    def admit(self, running: Sequence[Row]) -> list[Row]:
        """The rows that start now. If nothing runs, this waits for the next to arrive."""
        admitted: list[Row] = []
        while self.waiting and self._has_place(self.waiting[0], [*running, *admitted]):
            admitted.append(row := self.waiting.popleft())
            if self._load is not None:
                time.sleep(max(row.request.arrival_s - self._batch.elapsed(), 0))
            row.started_s = self._batch.elapsed()
        return admitted

    def refusal(self, row: Row) -> str | None:
        """Why the row could not finish within the budget even alone. Asked when it starts, and after its prompt."""
        budget, store = self._load and self._load.kv_memory_bytes, self._batch.store
        if not budget or (self._shrinks_prompts and not row.output):
            return None
        needed = store.page_bytes(row.index) + self._still_to_add(row)
        return f"it needs {needed:,} bytes of KV, and the budget is {budget:,}" if needed > budget else None

    def _has_place(self, row: Row, running: Sequence[Row]) -> bool:
        if (load := self._load) is None or not running:
            return True
        if (load.concurrency and len(running) >= load.concurrency) or row.request.arrival_s > self._batch.elapsed():
            return False
        if not load.kv_memory_bytes:
            return True
        return self._batch.store.used_bytes + sum(map(self._still_to_add, [*running, row])) <= load.kv_memory_bytes

    def _still_to_add(self, row: Row) -> int:
        tokens = len(row.pending) + row.request.max_new_tokens - max(len(row.output), 1)
        return self._batch.store.bytes_to_add(row.index, tokens, packs=bool(row.output))
