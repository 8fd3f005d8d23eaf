"""Decides when a waiting request may start."""

import time
from collections import deque
from collections.abc import Iterator, Sequence

from harness.core.request import Load
from harness.engine.batch import Batch, Row


class Admission:
    """Rows start in order. Without a load, all of them start at once.

    A row is never pre-empted, so it starts only if the KV budget has room for all that it and the running rows can
    still add. Once a method has shrunk a row's prompt, the pages that it freed are there for the next row.
    """

    def __init__(self, batch: Batch, load: Load | None, shrinks_prompts: bool) -> None:
        self._batch, self._load, self._shrinks_prompts = batch, load, shrinks_prompts
        self.waiting = deque(batch.rows)

    def admit(self, running: Sequence[Row]) -> Iterator[Row]:
        """The caller adds each row to `running` before it asks for the next. If nothing runs, this waits for a row."""
        load = self._load
        while self.waiting:
            row = self.waiting[0]
            if load is not None:
                if not running:
                    time.sleep(max(row.request.arrival_s - self._batch.elapsed(), 0))
                elif not self._has_place(row, running, load):
                    return
            yield self.waiting.popleft()

    def refusal(self, row: Row) -> str | None:
        """Why the row could not finish within the budget even alone. Asked when it starts, and after its prompt."""
        budget, store = self._load and self._load.kv_memory_bytes, self._batch.store
        if not budget or (self._shrinks_prompts and not row.output):
            return None
        needed = store.page_bytes(row.index) + self._still_to_add(row)
        return f"it needs {needed:,} bytes of KV, and the budget is {budget:,}" if needed > budget else None

    def _has_place(self, row: Row, running: Sequence[Row], load: Load) -> bool:
        if (load.concurrency and len(running) >= load.concurrency) or row.request.arrival_s > self._batch.elapsed():
            return False
        if not load.kv_memory_bytes:
            return True
        return self._batch.store.used_bytes + sum(map(self._still_to_add, [*running, row])) <= load.kv_memory_bytes

    def _still_to_add(self, row: Row) -> int:
        tokens = len(row.pending) + row.request.max_new_tokens - max(len(row.output), 1)
        return self._batch.store.bytes_to_add(row.index, tokens, packs=bool(row.output))
