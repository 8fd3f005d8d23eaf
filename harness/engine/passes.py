"""One forward pass. The rows' new tokens are packed end to end, so that no padding is ever computed or routed."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, TypeVar

import torch

from harness.engine.attention import AttendLayer, Attention, AttentionRule
from harness.engine.kv.layout import Feed
from harness.engine.kv.store import KVStore

# "aside" is work that belongs to no request's time, such as encoding a context beforehand. Under load, a pass that
# mixes prompts with decoding rows counts as "prefill".
Stage = Literal["prefill", "decode", "aside"]
Value = TypeVar("Value")


@dataclass
class Pass:
    """What `before_pass` and `after_pass` receive. `hidden` and `logits` are set in between."""

    stage: Stage
    store: KVStore
    feeds: Sequence[Feed]
    spans: list[slice]  # each feed's place among the packed tokens
    positions: torch.Tensor  # [packed tokens]
    last_position: int  # the highest
    logit_spans: list[slice] = field(default_factory=list)  # each feed's lines of `logits`
    queries: dict[int, torch.Tensor] = field(
        default_factory=dict
    )  # if asked for: [heads, packed tokens, size] by layer
    layer_inputs: dict[int, torch.Tensor] = field(default_factory=dict)  # if asked for: [packed tokens, hidden size]
    hidden: torch.Tensor = field(init=False)  # [packed tokens, hidden size], after the final norm
    logits: torch.Tensor = field(init=False)  # [lines, vocabulary]: for each feed's last token, or for all its tokens
    _shared: dict[Hashable, Any] = field(default_factory=dict)

    def shared(self, key: Hashable, build: Callable[[], Value]) -> Value:
        """Something that is built once for the pass, such as an index that serves every layer."""
        if key not in self._shared:
            self._shared[key] = build()
        return self._shared[key]


class PassHooks:
    # `Pass.layer_inputs` then has the residual stream that enters these layers. The number of layers stands for
    # what leaves the last.
    layer_inputs: Sequence[int] = ()
    # Whether it may change what the model's modules compute. If so, no pass is replayed from a CUDA graph.
    alters_model = True

    def before_pass(self, current: Pass) -> None:
        """Called before each forward pass of the engine's model, while the store does not yet hold its tokens."""

    def after_pass(self, current: Pass) -> None:
        """Called after it, with `current.hidden` and `current.logits` set."""


# Called with a layer of the store and its queries, [heads, packed tokens, size], once the pass is done with it.
AfterLayer = Callable[[Pass, int, torch.Tensor], None]


@dataclass(frozen=True)
class AttentionLayer:
    """One of the calls that the model makes to attention in a pass. Several may share one layer of the store."""

    rule: AttentionRule
    query_heads: int
    store_layer: int
    stores: bool  # whether it computes that layer's keys and values
    reads_last: bool  # whether no later call reads them


class ModelCall:
    """Travels through the model's forward as an argument. The model's attention and its last norm report to it."""

    def attend(
        self, queries: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, rule: Callable[[], AttentionRule]
    ) -> torch.Tensor:
        """Takes [1, heads, packed tokens, size] and returns [1, packed tokens, query heads, value size]."""
        raise NotImplementedError

    def for_logits(self, hidden: torch.Tensor) -> torch.Tensor:
        """Given the final hidden states, [1, packed tokens, size], returns those that the output layer is to read."""
        return hidden


class PassCall(ModelCall):
    """A pass over a store. With `after_layer`, each layer takes its pages only when its turn comes."""

    def __init__(
        self,
        current: Pass,
        layers: Sequence[AttentionLayer],
        attention: Attention,
        wanted: torch.Tensor | None,
        after_layer: AfterLayer | None,
        keeps_queries: bool,
    ) -> None:
        self._current, self.layers, self._attention = current, layers, attention
        self.rewind()
        self._wanted, self._after_layer, self._keeps_queries = wanted, after_layer, keeps_queries
        self.is_plain = wanted is None and after_layer is None and not keeps_queries
        self.layout = current.store.describe(current.feeds)
        if after_layer is None:
            current.store.make_room(self.layout)
            self._attend = attention.bind(current.store.tables, self.layout)

    def rewind(self) -> None:
        """The next call is the first layer's."""
        self._remaining = iter(self.layers)

    @property
    def unobserved_attention(self) -> AttendLayer | None:
        """The pass's attention, unless something must see its layers one by one."""
        return None if self._after_layer or self._keeps_queries else self._attend

    def attend(
        self, queries: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, rule: object = None
    ) -> torch.Tensor:
        layer, current = next(self._remaining), self._current
        index = layer.store_layer
        if self._after_layer is not None:
            if layer.stores:
                current.store.make_room(self.layout, slice(index, index + 1))
            self._attend = self._attention.bind(current.store.tables, self.layout)
        mixed = self._attend(index, layer.rule, queries, *((keys, values) if layer.stores else (None, None)))
        if self._keeps_queries:
            current.queries[index] = queries[0]
        if self._after_layer is not None and layer.reads_last:
            self._after_layer(current, index, queries[0])
        return mixed

    def for_logits(self, hidden: torch.Tensor) -> torch.Tensor:
        self._current.hidden = hidden[0]
        return hidden if self._wanted is None else hidden[:, self._wanted.to(hidden.device)]
