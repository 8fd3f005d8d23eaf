"""CUDA graphs of whole passes, one for each capture size. A pass is padded to the next size.

A graph reads its tokens and its pass table from fixed buffers, so it serves any store, rows, trees and lengths.
Under a method that supplies the experts, capture is piecewise, with a graph break at each router.
"""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Protocol

import torch

from harness.engine.attention import AttendLayer, Attention
from harness.engine.cuda.attention import PagedAttention
from harness.engine.cuda.capture import CaptureError, Capturer, Graph
from harness.engine.cuda.graph_breaks import GraphBreak, GraphBreaks
from harness.engine.cuda.pass_table import LONGEST_SHORT_FEED, PassTable, max_table_size
from harness.engine.forward.batch import ForwardBatch, PassKind
from harness.engine.forward.dummy import DummyExperts, DummyRuns
from harness.engine.forward.runner import GraphCounts, ModelRunner
from harness.engine.kv.layout import PassLayout
from harness.engine.kv.page_format import PageFormat
from harness.engine.kv.tables import PageTables
from harness.engine.passes import Pass
from harness.engine.self_check import differs

# Capture sizes. Up to 8 there is no padding, which would make an MoE read experts that no token chose.
SIZES = (*range(1, 9), 12, *range(16, 64, 8), *range(64, 256, 16), *range(256, 513, 32))
_MAX_NODES = 1 << 14  # of all the trees in a pass, with the nodes that earlier passes added
_MAX_ERROR = 0.02  # the same kernels run on both sides, so they should agree exactly

Outputs = dict[tuple[str, tuple[int, ...]], torch.Tensor]  # by (field of the pass, layers); tokens are dimension 0


class GraphDevice(Protocol):
    uses_graphs: bool
    graph_counts: GraphCounts

    def capturer(self) -> Capturer: ...

    def fall_back(self, kernel: str, effect: str, error: Exception, for_point: bool = False) -> None: ...

    def release(self) -> None: ...


class _Key(NamedTuple):
    kind: PassKind
    has_breaks: bool


_BASELINE = _Key(PassKind(), False)


class _CapturedPass(NamedTuple):
    graphs: Sequence[Graph]
    breaks: Sequence[GraphBreak]  # one after each graph but the last


@dataclass
class _Captures:
    """The graphs of one kind of pass, by capture size. All of them leave their results in the same buffers."""

    capturer: Capturer
    breaks: GraphBreaks | None
    passes: dict[int, _CapturedPass] = field(default_factory=dict)
    outputs: Outputs = field(default_factory=dict)
    path: str = ""  # of the wrapped runner, for the smallest size


class _FixedTable(Attention):
    """Attention that reads each pass's table from one static buffer, as a graph needs."""

    def __init__(self, paged: PagedAttention, array: torch.Tensor) -> None:
        self._paged = paged
        self._array = array

    def bind(self, tables: PageTables, layout: PassLayout) -> AttendLayer:
        numbers = PassTable(tables, layout, self._paged.tiling).on_host(self._array.device)
        self._array[: len(numbers)].copy_(numbers, non_blocking=True)
        return self._paged.bind_array(self._array, tables)


class GraphRunner(ModelRunner):
    """Wraps either model runner. A pass that no graph serves goes to that runner."""

    def __init__(self, runner: ModelRunner, dummy_runs: DummyRuns, device: GraphDevice) -> None:
        assert isinstance(dummy_runs.attention, PagedAttention)
        self._runner = runner
        self._dummy_runs = dummy_runs
        self._device = device
        self._sizes = SIZES
        gpu = dummy_runs.shapes[0].device
        heads = max(layer.query_heads for layer in dummy_runs.layers)
        numbers = max_table_size(
            len(dummy_runs.shapes), heads, self._sizes[-1], _MAX_NODES, dummy_runs.attention.tiling
        )
        self._attention = _FixedTable(dummy_runs.attention, torch.zeros(numbers, dtype=torch.long, device=gpu))
        self._ids = torch.zeros(2, self._sizes[-1], dtype=torch.long, device=gpu)  # input ids, then position ids
        self._captures: dict[_Key, _Captures | None] = {}  # None where capture failed
        self._shared_outputs: Outputs = {}  # logits and hidden states, for all kinds of pass

    def prepare(self, kind: PassKind) -> None:
        key = self._key(kind)
        if key in self._captures or not self._is_on:
            return
        self.drop_method_graphs()
        self._device.release()
        try:
            self._captures[key] = self._capture_all(kind, key.has_breaks)
        except CaptureError:
            raise
        except Exception as error:  # a model may do anything that capture forbids
            self._device.fall_back("graphs", "passes will run without CUDA graphs", error, key != _BASELINE)
            self._captures[key] = None
        self._device.release()

    def drop_method_graphs(self) -> None:
        """Frees all graphs but the baseline's, since they would add to the next point's peak memory."""
        self._captures = {key: captures for key, captures in self._captures.items() if key == _BASELINE}

    @property
    def _is_on(self) -> bool:
        """Whether graphs are in use. If a method's capture fails, the baseline runs eagerly too, to be fair."""
        return self._device.uses_graphs and None not in self._captures.values()

    def _key(self, kind: PassKind) -> _Key:
        if isinstance(kind.format, PageFormat):  # formats with equal bits run the same kernels
            kind = kind._replace(format=PageFormat(kind.format.bits, 0))
        return _Key(kind, not self._dummy_runs.experts.is_resident)

    def padded(self, num_tokens: int) -> int:
        return self._sizes[bisect_left(self._sizes, num_tokens)] if num_tokens <= self._sizes[-1] else num_tokens

    def logits(self, hidden: torch.Tensor) -> torch.Tensor:
        return self._runner.logits(hidden)

    def forward(self, batch: ForwardBatch) -> str:
        feeds = batch.current.feeds
        if any(len(feed.tokens) > LONGEST_SHORT_FEED for feed in feeds):
            return self._runner.forward(batch)
        self._device.graph_counts.small_passes += 1
        captures = self._captures.get(self._key(batch.kind)) if batch.allows_graphs and self._is_on else None
        nodes = sum(len(feed.parents or ()) for feed in feeds)
        if captures is None or batch.num_tokens > self._sizes[-1] or nodes > _MAX_NODES:
            return self._runner.forward(batch)
        self._device.graph_counts.replayed += 1
        self._replay(captures, batch)
        return f"{captures.path}+graphs"

    def _replay(self, captures: _Captures, batch: ForwardBatch) -> None:
        current = batch.current
        tokens = batch.num_tokens
        size = self.padded(tokens)
        self._load(batch)
        if size > tokens:
            self._ids[:, tokens:size] = 0  # identical padding tokens route to the fewest experts
        graphs, breaks = captures.passes[size]
        graphs[0].replay()
        for graph_break, graph in zip(breaks, graphs[1:], strict=True):
            graph_break(batch)
            graph.replay()
        # Copies, since the next replay overwrites the buffers.
        for (name, layers), buffer in captures.outputs.items():
            if name == "logits":
                current.logits = buffer[:tokens].clone() if batch.logits_indices is None else batch.for_logits(buffer)
            elif name == "hidden":
                current.hidden = buffer[:tokens].clone()
            elif name == "queries":
                current.queries.update(zip(layers, buffer[:tokens].clone().movedim(0, 2), strict=True))
            else:
                current.layer_inputs.update((layer, buffer[:tokens, at].clone()) for at, layer in enumerate(layers))

    def _load(self, batch: ForwardBatch) -> ForwardBatch:
        """Puts the pass's tokens and its table where the graphs read them. Returns the pass as the graphs see it."""
        ids = self._ids[:, : batch.num_tokens]
        ids.copy_(torch.cat([batch.input_ids, batch.position_ids]))
        fixed = replace(batch, input_ids=ids[:1], position_ids=ids[1:], attention=self._attention)
        fixed.bind_attention()
        return fixed

    @torch.inference_mode()
    def _capture_all(self, kind: PassKind, has_breaks: bool) -> _Captures:
        dummy_runs = self._dummy_runs
        breaks = GraphBreaks(dummy_runs.experts, sorted(kind.layer_inputs), self._sizes[-1]) if has_breaks else None
        if has_breaks:  # the method must not see passes that belong to no request
            dummy_runs = replace(dummy_runs, experts=DummyExperts(dummy_runs.experts))
        captures = _Captures(self._device.capturer(), breaks)
        for size in reversed(self._sizes):  # the largest first, so that the others fit in its memory
            eager = dummy_runs.batch(size, kind, seed=0)
            captures.path = self._runner.forward(eager)
            expected = _outputs(eager.current)
            captures.outputs = captures.outputs or self._buffers(expected, has_breaks)
            captures.passes[size] = self._capture(captures, dummy_runs.batch(size, kind, seed=1))
            # Replay with other tokens and another store, to catch anything that the capture baked in.
            replayed = dummy_runs.batch(size, kind, seed=0)
            self._replay(captures, replayed)
            for key, part in _outputs(replayed.current).items():
                if differs(part[None], expected[key][None], _MAX_ERROR):
                    raise RuntimeError(f"a graph of {size} tokens gave other {key[0]} than the eager pass")
        return captures

    def _buffers(self, outputs: Outputs, has_breaks: bool) -> Outputs:
        buffers = {}
        for (name, layers), part in outputs.items():
            if not layers and (name, layers) not in self._shared_outputs:
                self._shared_outputs[name, layers] = torch.empty_like(part)
            if layers and not (has_breaks and name == "layer inputs"):  # a graph break passes those on
                buffers[name, layers] = torch.empty_like(part)
        return self._shared_outputs | buffers

    def _capture(self, captures: _Captures, batch: ForwardBatch) -> _CapturedPass:
        breaks = captures.breaks
        fixed = self._load(batch if breaks is None else replace(batch, experts=breaks, runtimes=[breaks]))

        def work(split: Callable[[], None]) -> None:
            if breaks is not None:
                breaks.begin(split)
            self._runner.forward(fixed)
            for key, part in _outputs(fixed.current).items():
                captures.outputs[key][: fixed.num_tokens] = part

        graphs = captures.capturer.capture(work)
        return _CapturedPass(graphs, breaks.found if breaks else ())


def _outputs(current: Pass) -> Outputs:
    """Layers of equal shapes are stacked, so that one copy takes them out of a graph's buffers."""
    outputs: Outputs = {("logits", ()): current.logits, ("hidden", ()): current.hidden}
    queries = {layer: part.transpose(0, 1) for layer, part in current.queries.items()}
    for name, by_layer in (("queries", queries), ("layer inputs", current.layer_inputs)):
        alike: defaultdict[Hashable, list[int]] = defaultdict(list)
        for layer, part in sorted(by_layer.items()):
            alike[part.shape].append(layer)
        for layers in alike.values():
            outputs[name, tuple(layers)] = torch.stack([by_layer[layer] for layer in layers], dim=1)
    return outputs
