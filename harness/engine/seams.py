"""What a method implements to shape the generation loop."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol

import torch

if TYPE_CHECKING:
    from transformers import PreTrainedModel

    from harness.engine.batch import Batch, Row
    from harness.engine.device import Device
    from harness.engine.experts import Routing
    from harness.engine.kv import KVBlock
    from harness.engine.model.loading import ModelSource
    from harness.engine.passes import Pass


class ModelLoader(Protocol):
    """A frozen dataclass, so that equal loaders share a load."""

    def __call__(self, source: "ModelSource", device: "Device") -> "PreTrainedModel": ...


@dataclass(frozen=True)
class LayerView:
    """One row's attention inputs in one layer, after rotary encoding."""

    row: "Row"
    layer: int
    queries: torch.Tensor  # [query heads, new tokens, size]; the new tokens are the last of the keys
    keys: torch.Tensor  # [KV heads, all tokens, size]
    scale: float
    bias: torch.Tensor | None  # [query heads, observed, all tokens]: sliding window and ALiBi, to add to logits


@dataclass(frozen=True)
class Draft:
    tokens: Sequence[int] = ()
    probabilities: torch.Tensor | None = None  # [tokens, vocabulary] they were drawn from; None if chosen outright


@dataclass(frozen=True)
class Verdict:
    """What became of one row's draft."""

    row: "Row"
    drafted: int  # drafts verified, after the cut at the length limit
    accepted: int
    committed: Sequence[int]  # accepted drafts and the model's own token, cut where the row ended


class Runtime:
    """The live side of a method. The hooks here are called on every method; each seam adds its own."""

    def reset(self) -> None:
        """Forgets all that earlier requests left. Called, untimed, after warm-up and before each repeat."""

    def prepare(self, batch: "Batch") -> None:
        """One-off work for a batch, before the clock starts. Reported as `prepare_ms`."""

    def before_pass(self, current: "Pass") -> None:
        """Called before each forward pass of the engine's model."""

    def after_pass(self, current: "Pass") -> None:
        """Called after it, with `current.hidden` and `current.logits` set."""

    def finish(self, batch: "Batch") -> None:
        """Called after the clock stops. Writes each row's `figures` and `ratios`, and calls `row.mark_active`."""

    def close(self) -> None:
        """Removes hooks and ends threads, leaving the model as it was found."""


class ExpertSource(Runtime):
    """The WEIGHTS seam, for routed experts."""

    def run_experts(self, layer: int, routing: "Routing") -> None:
        """Calls `routing.run(expert, weights)` once for each of `routing.experts`. `layer` counts MoE layers."""
        raise NotImplementedError


class ContextSource(Runtime):
    """The CONTEXT seam."""

    def load_context(self, batch: "Batch", row: "Row") -> None:
        """Timed. Fills the row's KV, then calls `row.skip` or `row.set_pending` to say what is left to prefill.

        At most `row.reusable` leading tokens of an ordinary prompt may be covered. Where `batch.transport` is set,
        what is stored goes through its `pack` and `deliver`.
        """
        raise NotImplementedError


class Transport(Runtime):
    """The TRANSPORT seam. Without a ContextSource, the engine packs each context untimed and times its delivery."""

    def pack(self, block: "KVBlock", token_ids: Sequence[int]) -> bytes:
        raise NotImplementedError

    def deliver(self, payload: bytes, batch: "Batch", row: "Row") -> None:
        """Timed. Appends the packed entries to the row's KV. Time not really spent goes in `batch.modelled_s`."""
        raise NotImplementedError


class Keeper(Runtime):
    """The KEEP seam."""

    observed: int = 0  # this many tokens before the cut are always prefilled, so that `keep` sees their queries

    def cut(self, row: "Row") -> int:
        """After how many prompt tokens to select. The rest is then prefilled over what was kept."""
        return len(row.request.prompt)

    def keep(self, view: LayerView) -> torch.Tensor | None:
        """Ascending indices into `view.keys`, [KV heads or query heads, kept]; None keeps all."""
        raise NotImplementedError


class Proposer(Runtime):
    """The PROPOSE seam. The engine verifies exactly, for greedy decoding and for sampling."""

    def propose(self, batch: "Batch", rows: Sequence["Row"]) -> Sequence[Draft]:
        """One draft for each unfinished row, to follow `row.request.prompt + row.output`."""
        raise NotImplementedError

    def observe(self, batch: "Batch", verdicts: Sequence[Verdict], draft_s: float, verify_s: float) -> None:
        """Timed. Called after each round, with the synchronised seconds that it took."""
