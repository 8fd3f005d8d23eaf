"""One forward pass. The rows' new tokens are packed end to end, so that no padding is ever computed or routed."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal, TypeVar

import torch

from harness.engine.kv import KVStore

if TYPE_CHECKING:
    from harness.engine.batch import Row
    from harness.engine.seams import Keeper

# "aside" is work that belongs to no request's time: encoding a context beforehand, measuring KL.
Stage = Literal["prefill", "decode", "aside"]
Value = TypeVar("Value")


@dataclass(frozen=True)
class Feed:
    """New tokens for one row. They see all that the row holds, and one another causally."""

    row: int
    tokens: Sequence[int]
    positions: Sequence[int] | None = None  # by default they follow the row's last token


@dataclass(frozen=True)
class Selection:
    """Asks a pass to store only what the keeper keeps."""

    keeper: "Keeper"
    rows: Sequence["Row"]
    room: Mapping[int, int]  # entries that each row will gain afterwards


@dataclass
class Pass:
    stage: Stage
    store: KVStore
    feeds: Sequence[Feed]
    spans: list[slice]  # each feed's place among the packed tokens
    positions: torch.Tensor  # [packed tokens]
    last_position: int  # the highest
    selection: Selection | None = None
    hidden: torch.Tensor = field(init=False)  # [packed tokens, hidden size], after the final norm
    logits: torch.Tensor = field(init=False)  # [packed tokens, or one for each feed, vocabulary]
    _shared: dict[Hashable, Any] = field(default_factory=dict)

    def shared(self, key: Hashable, build: Callable[[], Value]) -> Value:
        """A mask or index that is built once and serves every layer."""
        if key not in self._shared:
            self._shared[key] = build()
        return self._shared[key]
