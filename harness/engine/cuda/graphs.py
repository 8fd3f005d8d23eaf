"""CUDA graphs of whole passes, one for each of a ladder of sizes. A pass is padded to the next size.

A graph reads its tokens and its pass table from fixed buffers, so it serves any store, rows, trees and lengths.
"""

import sys
from bisect import bisect_left
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Protocol

import torch

from harness.engine.attention import AttendLayer, Attention
from harness.engine.cuda.attention import PagedAttention
from harness.engine.cuda.pass_table import LONGEST_SHORT_FEED, PassTable, most_numbers
from harness.engine.cuda.self_check import cause_of, differs
from harness.engine.graphs import GraphCounts, Graphs, Network, PassKind
from harness.engine.kv.layout import Feed, PassLayout
from harness.engine.kv.store import KVStore
from harness.engine.kv.tables import PageTables
from harness.engine.passes import Pass, PassCall

# The smallest are exact, because padding would make a mixture of experts read experts that no token chose.
SIZES = (*range(1, 9), 12, *range(16, 64, 8), *range(64, 256, 16), *range(256, 513, 32))
_MOST_NODES = 1 << 14  # of all the trees in a pass, with the nodes that earlier passes added
_MOST_ERROR = 0.02  # the same kernels run on both sides, so they should agree exactly

Outputs = dict[tuple[str, int], torch.Tensor]  # by a field of the pass and a layer; tokens come first in each


class Graph(Protocol):
    def replay(self) -> None: ...


class Recorder(Protocol):
    """What graphs need of their device."""

    uses_graphs: bool
    graph_counts: GraphCounts

    def record(self, work: Callable[[], None], beside: Graph | None) -> Graph: ...

    def release(self) -> None: ...


@dataclass
class _Ladder:
    """The graphs of one kind of pass. All of them leave their results in the same buffers."""

    graphs: dict[int, Graph] = field(default_factory=dict)
    outputs: Outputs = field(default_factory=dict)


class _FixedTable(Attention):
    """Attention that finds every pass's table at one address."""

    def __init__(self, paged: PagedAttention, array: torch.Tensor) -> None:
        self._paged, self._array = paged, array

    def bind(self, tables: PageTables, layout: PassLayout) -> AttendLayer:
        numbers = PassTable(tables, layout, self._paged.tiling).on_host(self._array.device)
        self._array[: len(numbers)].copy_(numbers, non_blocking=True)
        return self._paged.bind_array(self._array, tables.packing.bits if tables.packing else 0)


class CudaGraphs(Graphs):
    def __init__(self, network: Network, device: Recorder) -> None:
        assert isinstance(network.attention, PagedAttention)
        self._network, self._device, self._sizes = network, device, SIZES
        place, heads = network.shapes[0].device, max(layer.query_heads for layer in network.layers)
        numbers = most_numbers(len(network.shapes), heads, self._sizes[-1], _MOST_NODES, network.attention.tiling)
        self._attention = _FixedTable(network.attention, torch.zeros(numbers, dtype=torch.long, device=place))
        self._packed = torch.zeros(2, self._sizes[-1], dtype=torch.long, device=place)
        self._ladders: dict[Hashable, _Ladder | None] = {}  # None where recording failed
        modules = list(network.model.modules())
        self._hooks = [hooks for module in modules for hooks in (module._forward_hooks, module._forward_pre_hooks)]
        self._loaded_hooks, self._loaded_parts = self._count_hooks(), _parts(network.model)
        self._has_loaded_parts = True

    def prepare(self, kind: PassKind) -> None:
        self._has_loaded_parts = _parts(self._network.model) == self._loaded_parts
        if _key(kind) in self._ladders or not self._is_usable:
            return
        # The baseline's graphs stay. Another method's would only add to this one's peak memory.
        self._ladders = {key: ladder for key, ladder in self._ladders.items() if key == _key(PassKind())}
        self._device.release()
        try:
            self._ladders[_key(kind)] = self._record_ladder(kind)
        except Exception as error:  # a model may do anything that capture forbids
            print(f"note: passes will run without CUDA graphs: {cause_of(error)}", file=sys.stderr)
            self._ladders[_key(kind)] = None

    def forget(self) -> None:
        self._ladders.clear()

    def padded(self, tokens: int) -> int:
        return self._sizes[bisect_left(self._sizes, tokens)] if tokens <= self._sizes[-1] else tokens

    def replay(self, current: Pass, packed: torch.Tensor, wanted: torch.Tensor | None, kind: PassKind | None) -> bool:
        if any(len(feed.tokens) > LONGEST_SHORT_FEED for feed in current.feeds):
            return False
        self._device.graph_counts.small_passes += 1
        ladder = self._ladders.get(_key(kind)) if kind and self._is_usable else None
        nodes = sum(len(feed.parents or ()) for feed in current.feeds)
        if ladder is None or packed.shape[1] > self._sizes[-1] or nodes > _MOST_NODES:
            return False
        self._device.graph_counts.replayed += 1
        self._run(ladder, current, packed, wanted)
        return True

    @property
    def _is_usable(self) -> bool:
        """A graph would pass over a hook or a patch in silence, and read weights that have been freed."""
        return self._device.uses_graphs and self._has_loaded_parts and self._count_hooks() == self._loaded_hooks

    def _count_hooks(self) -> int:
        return sum(map(len, self._hooks))

    def _run(self, ladder: _Ladder, current: Pass, packed: torch.Tensor, wanted: torch.Tensor | None) -> None:
        tokens = packed.shape[1]
        size = self.padded(tokens)
        self._load(current, packed, keeps_queries=False)
        if size > tokens:
            self._packed[:, tokens:size] = 0  # equal tokens choose the fewest experts
        ladder.graphs[size].replay()
        # Copies, since the next replay overwrites the buffers.
        for (name, layer), buffer in ladder.outputs.items():
            if name == "logits":
                current.logits = buffer[:tokens].clone() if wanted is None else buffer.index_select(0, wanted)
            elif name == "hidden":
                current.hidden = buffer[:tokens].clone()
            elif name == "queries":
                current.queries[layer] = buffer[:tokens].clone().transpose(0, 1)
            else:
                current.layer_inputs[layer] = buffer[:tokens].clone()

    def _load(self, current: Pass, packed: torch.Tensor, keeps_queries: bool) -> PassCall:
        """Adds the pass to its store, and puts its tokens and its table where the graphs read them."""
        self._packed[:, : packed.shape[1]] = packed
        return PassCall(current, self._network.layers, self._attention, None, None, keeps_queries)

    @torch.inference_mode()
    def _record_ladder(self, kind: PassKind) -> _Ladder:
        ladder = _Ladder()
        for size in reversed(self._sizes):  # the largest first, so that the others fit in its memory
            expected, packed = self._trial(size, kind, seed=0)
            call = PassCall(expected, self._network.layers, self._network.attention, None, None, kind.keeps_queries)
            self._network.compute(expected, packed, call, kind)
            ladder.outputs = ladder.outputs or {key: torch.empty_like(part) for key, part in _outputs(expected).items()}
            ladder.graphs[size] = self._record(ladder, size, kind)
            # Other tokens and another store than were recorded, so that whatever the graph has frozen shows.
            replayed, packed = self._trial(size, kind, seed=0)
            self._run(ladder, replayed, packed, None)
            for key, part in _outputs(replayed).items():
                if differs(part[None], _outputs(expected)[key][None], _MOST_ERROR):
                    raise RuntimeError(f"a graph of {size} tokens gave other {key[0]} than the plain pass")
        return ladder

    def _record(self, ladder: _Ladder, size: int, kind: PassKind) -> Graph:
        current, packed = self._trial(size, kind, seed=1)
        call = self._load(current, packed, kind.keeps_queries)

        def work() -> None:
            call.rewind()
            self._network.compute(current, self._packed[:, :size], call, kind)
            for key, part in _outputs(current).items():
                ladder.outputs[key][:size] = part

        return self._device.record(work, ladder.graphs.get(self._sizes[-1]))

    def _trial(self, size: int, kind: PassKind, seed: int) -> tuple[Pass, torch.Tensor]:
        """A pass of this size into a store of its own."""
        tokens = [1 + (seed + 7 * place) % 100 for place in range(size)]
        positions = [seed + place % LONGEST_SHORT_FEED for place in range(size)]
        spans = [slice(start, start + LONGEST_SHORT_FEED) for start in range(0, size, LONGEST_SHORT_FEED)]
        feeds = [Feed(row, tokens[span], positions[span]) for row, span in enumerate(spans)]
        store = KVStore(self._network.shapes, [0] * len(feeds), self._network.dtype, kind.packing)
        packed = torch.tensor([tokens, positions], device=self._packed.device)
        return Pass("decode", store, feeds, spans, packed[1], max(positions)), packed


def _key(kind: PassKind) -> Hashable:
    return kind.packing.bits if kind.packing else 0, kind.keeps_queries, kind.layer_inputs


def _outputs(current: Pass) -> Outputs:
    outputs = {("logits", 0): current.logits, ("hidden", 0): current.hidden}
    outputs |= {("queries", layer): part.transpose(0, 1) for layer, part in current.queries.items()}
    return outputs | {("layer inputs", layer): part for layer, part in current.layer_inputs.items()}


def _parts(model: torch.nn.Module) -> list[object]:
    """Changes when a module, a module's `forward` or a weight is replaced."""
    modules = [(id(module), vars(module).get("forward")) for module in model.modules()]
    return [*modules, *(tensor.data_ptr() for tensor in (*model.parameters(), *model.buffers()))]
