"""The store of encoded modules: a byte budget, least recently used out first."""

from collections import OrderedDict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np

from harness.engine import Device, KVBlock

Content = KVBlock | bytes  # bytes are a transport's payload


@dataclass(frozen=True, eq=False)
class Entry:
    key: str
    scope: str  # what made it: the model, its revision, the dtype and any transport
    start: int  # the position of its first token
    # For part of an ordinary prompt, that prompt's tokens up to the entry's last. A run of PML has none.
    prefix: np.ndarray = field(default_factory=lambda: np.zeros(0, np.int32))


class Medium(Protocol):
    def found(self) -> Iterable[tuple[Entry, int]]:
        """The entries already there and their bytes, least recently used first."""

    def write(self, entry: Entry, content: Content) -> int:
        """Returns the bytes taken."""

    def read(self, key: str) -> Content | None: ...

    def delete(self, key: str) -> None: ...

    def settle(self, used: Iterable[str]) -> None:
        """Untimed upkeep after these entries were used, in this order."""


class Memory:
    """The device's memory or, with `host_of`, the memory that this device copies from."""

    def __init__(self, host_of: Device | None = None) -> None:
        self._host_of = host_of
        self._contents: dict[str, Content] = {}

    def found(self) -> Iterable[tuple[Entry, int]]:
        return ()

    def write(self, entry: Entry, content: Content) -> int:
        if isinstance(content, KVBlock) and self._host_of and self._host_of.gpus:
            parts = content.keys, content.values
            keys, values = (self._host_of.host_tensor(part.shape, part.dtype).copy_(part) for part in parts)
            content = KVBlock(keys, values, content.positions)
        self._contents[entry.key] = content
        taken = len(content) if isinstance(content, bytes) else content.nbytes + content.positions.nbytes
        return taken + entry.prefix.nbytes

    def read(self, key: str) -> Content | None:
        return self._contents[key]

    def delete(self, key: str) -> None:
        del self._contents[key]

    def settle(self, used: Iterable[str]) -> None:
        pass


class Store:
    def __init__(self, medium: Medium, budget_bytes: int) -> None:
        self._medium, self._budget_bytes = medium, budget_bytes
        self._entries = OrderedDict((entry.key, (entry, taken)) for entry, taken in medium.found())  # oldest first
        self._written: set[str] = set()
        self._unsettled: set[str] = set()
        self.used_bytes = sum(taken for _, taken in self._entries.values())
        self.evictions = 0
        self._evict()

    def __iter__(self) -> Iterator[Entry]:
        return (entry for entry, _ in self._entries.values())

    def __contains__(self, key: str) -> bool:
        return key in self._entries

    def read(self, key: str) -> Content | None:
        """None if it is not there. Reading does not count as use: `touch` does."""
        if key not in self._entries:
            return None
        self._unsettled.add(key)
        content = self._medium.read(key)
        if content is None:  # another process evicted it
            self._remove(key)
        return content

    def touch(self, keys: Iterable[str]) -> None:
        """The last becomes the most recently used."""
        for key in keys:
            if key in self._entries:
                self._entries.move_to_end(key)
                self._unsettled.add(key)

    def put(self, entry: Entry, content: Content, outlasted_by: Iterable[str] = ()) -> None:
        """An entry larger than the budget is not kept, and evicts nothing."""
        if entry.key not in self._entries:
            taken = self._medium.write(entry, content)
            if taken > self._budget_bytes:
                self._medium.delete(entry.key)
            else:
                self._entries[entry.key] = entry, taken
                self._written.add(entry.key)
                self.used_bytes += taken
        self.touch([entry.key, *outlasted_by])
        self._evict()

    def settle(self) -> None:
        self._medium.settle([key for key in self._entries if key in self._unsettled])
        self._unsettled.clear()

    def forget_written(self) -> None:
        """Removes what was put in since the store was opened."""
        for key in list(self._written):
            self._remove(key)

    def _evict(self) -> None:
        while self.used_bytes > self._budget_bytes:
            self._remove(next(iter(self._entries)))
            self.evictions += 1

    def _remove(self, key: str) -> None:
        self.used_bytes -= self._entries.pop(key)[1]
        self._written.discard(key)
        self._medium.delete(key)
