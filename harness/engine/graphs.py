"""Small passes that a device records once and then replays, so that they cost no launches."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from harness.engine.attention import Attention
from harness.engine.kv.block import KVShape
from harness.engine.kv.packing import Packing
from harness.engine.passes import AttentionLayer, Pass, PassCall


class PassKind(NamedTuple):
    """What a pass must read and give, beyond plain logits and hidden states."""

    packing: Packing | None = None
    keeps_queries: bool = False
    layer_inputs: frozenset[int] = frozenset()


@dataclass(frozen=True)
class Network:
    """What graphs know of an engine."""

    model: torch.nn.Module
    shapes: Sequence[KVShape]
    dtype: torch.dtype
    layers: Sequence[AttentionLayer]
    attention: Attention
    # Runs the model on tokens and positions, [2, packed tokens], and fills in the pass.
    compute: Callable[[Pass, torch.Tensor, PassCall, PassKind], None]


@dataclass
class GraphCounts:
    small_passes: int = 0  # those with no long feed, in which launching the kernels can take longer than running them
    replayed: int = 0


class Graphs:
    """This class is for a device that records nothing."""

    def prepare(self, kind: PassKind) -> None:
        """Records passes of this kind, unless that has been done."""

    def forget(self) -> None:
        """Drops all that was recorded."""

    def padded(self, tokens: int) -> int:
        """The size in which a pass of this many tokens is replayed."""
        return tokens

    def replay(self, current: Pass, packed: torch.Tensor, wanted: torch.Tensor | None, kind: PassKind | None) -> bool:
        """Runs the pass if a graph serves it. `kind` is None for a pass that needs Python between its layers."""
        return False
