"""Prompt Cache's knobs and their checks."""

from dataclasses import asdict, dataclass
from math import isfinite
from typing import Any, ClassVar

from harness.core.errors import require, require_choice
from harness.core.method import Method, Seam
from harness.core.models import ModelFacts
from harness.core.workload import Workload


@dataclass
class Knobs(Method):
    name: ClassVar[str] = "prompt_cache"
    seams: ClassVar[frozenset[Seam]] = frozenset({Seam.CONTEXT})

    # Entries are kept on the `device`, on the `host` (pinned, if there is a GPU) or on `disk`. On a CPU the first two
    # are the same.
    store: str = "host"
    # After each write, the least recently used entries are dropped until the rest fit in this many bytes. A
    # conversation loses its last turns first, and an entry that is larger than the budget is not kept.
    budget_bytes: float = 8e9
    # With `store=disk`, entries are kept in this folder, which outlives the point and can be shared between processes.
    # It needs `precompute=true`.
    directory: str | None = None
    # Contexts are encoded before a request's clock starts, as in the paper. With `false` the first use pays for that,
    # and each request's prompt and reply are kept too, as in a server.
    precompute: bool = True
    # Each module of a PML schema is encoded with the text before it (`joint`) or by itself (`isolated`).
    encoding: str = "joint"

    def validate(self, workload: Workload, model: ModelFacts | None, others: tuple[Method, ...]) -> None:
        require_choice("prompt_cache.store", self.store, ("device", "host", "disk"))
        require_choice("prompt_cache.encoding", self.encoding, ("joint", "isolated"))
        require(
            isfinite(self.budget_bytes) and self.budget_bytes >= 1,
            f"prompt_cache.budget_bytes must be 1 or more, not {self.budget_bytes:g}",
        )
        require(self.store == "disk" or not self.directory, "prompt_cache.directory needs prompt_cache.store=disk")
        require(
            self.precompute or not self.directory,
            "prompt_cache.directory needs prompt_cache.precompute=true, or times would depend on earlier runs",
        )
        for other in others:
            require(
                self.store != "device" or Seam.TRANSPORT not in other.seams,
                f"what {other.name} packs is kept on the host or on disk: prompt_cache.store cannot be device",
            )

    def knobs(self) -> dict[str, Any]:
        knobs = asdict(self) | {"budget_bytes": int(self.budget_bytes)}
        return {name: value for name, value in knobs.items() if value is not None}

    @property
    def carries_state(self) -> bool:
        return True
