"""A loaded model and its forward pass."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import accumulate, pairwise
from typing import Literal, Protocol, TypeVar

import torch
from transformers import PreTrainedModel

from harness.core.digest import digest
from harness.core.errors import require
from harness.core.pretrained.supported import require_supported_architecture
from harness.engine.compiled import CompiledDecoder
from harness.engine.device import Device
from harness.engine.graphs import Network, PassKind
from harness.engine.kv.block import KVBlock, block_shape
from harness.engine.kv.layout import Feed
from harness.engine.kv.packing import Packing
from harness.engine.kv.store import KVStore
from harness.engine.model import wiring
from harness.engine.model.experts import expert_layers
from harness.engine.model.loading import ModelSource
from harness.engine.model.probe import HeadCall, Probe
from harness.engine.model.rotary import LengthDependentRotary
from harness.engine.model.taps import tapping
from harness.engine.passes import AfterLayer, ModelCall, Pass, PassCall, PassHooks, Stage
from harness.engine.routing import ExpertRunner, mix_experts, skip_experts

Owner = TypeVar("Owner")


class ModelLoader(Protocol):
    """A frozen dataclass, so that equal loaders share a load."""

    def __call__(self, source: ModelSource, device: Device) -> PreTrainedModel: ...


class Engine:
    """Loads the model of `source` on `device`, or has `loader` do so.

    `model` is wired to the engine: run it through `forward`, not by calling it.
    """

    def __init__(self, source: ModelSource, device: Device, loader: ModelLoader | None = None) -> None:
        self.source, self.device, self.dtype, self.loader = source, device, source.dtype, loader
        require_supported_architecture(source.config.to_dict())
        self.model = (loader(source, device) if loader else source.load(device)).requires_grad_(False)
        self.config = self.model.config.get_text_config()
        # Names what computed a KV entry: model, revision, dtype and how the weights were loaded.
        self.fingerprint = digest([source.fingerprint, repr(loader)])[:32]
        self.expert_layers = expert_layers(self.model)
        self.runtimes: Sequence[PassHooks] = ()
        self.warmed_tokens = 0  # the largest batch of prompts that a warm-up has run whole
        device.optimise(self.model)
        self._forward = wiring.connect(self.model)
        self._rotary = LengthDependentRotary.of(self.model)
        self._compiled: CompiledDecoder | None = None
        self._learn_layers()
        self.attention = device.attention(self.kv_shapes, self.dtype, self.attention_layers)
        network = Network(self.model, self.kv_shapes, self.dtype, self.attention_layers, self.attention, self._compute)
        self._graphs = device.graphs(network)
        if loader is None:  # a loader's model may be unable to run until its method has started
            self.prepare()
        device.release()

    def _learn_layers(self) -> None:
        try:
            self._run_without_store(probe := Probe())
        except wiring.CallDropped:
            self._forward = wiring.relay(self.model, self._forward)
            self._run_without_store(probe := Probe())
        self.attention_layers, self.kv_shapes = probe.layers(), probe.shapes()
        require(
            len(self.attention_layers) >= self.config.num_hidden_layers and probe.saw_hidden,
            f"{self.config.model_type} models are not supported: not every layer uses the attention interface",
        )
        self.layers = len(self.kv_shapes)  # those with KV of their own
        self.block_shape = block_shape(self.kv_shapes)
        first = self.kv_shapes[0]
        self.query_heads, self.kv_heads = self.attention_layers[0].query_heads, first.heads
        self.key_size, self.value_size = first.key_size, first.value_size

    @contextmanager
    def attached(self, runtimes: Sequence[PassHooks]) -> Iterator[None]:
        """Within it, every pass goes through these methods' hooks."""
        earlier, self.runtimes = self.runtimes, runtimes
        self._connect_experts()
        try:
            yield
        finally:
            self.runtimes = earlier
            self._connect_experts()

    def owner(self, seam: type[Owner]) -> Owner | None:
        """The attached runtime of this class."""
        return next((runtime for runtime in self.runtimes if isinstance(runtime, seam)), None)

    def new_store(
        self, planned: Sequence[int], packing: Packing | None = None, text_lengths: Sequence[int] | None = None
    ) -> KVStore:
        """A store with a row for each planned length. Give `text_lengths` if the rows hold parts of longer texts."""
        return KVStore(self.kv_shapes, planned, self.dtype, packing, text_lengths, self.attention.move_forward)

    def prepare(self, packing: Packing | None = None, keeps_queries: bool = False) -> None:
        """Compiles and records what such passes need with the attached runtimes, so that no timed pass has to."""
        self.attention.prepare(packing)
        if not self._needs_python:
            self._graphs.prepare(self._kind(packing, keeps_queries))

    def rotary_regime(self, text_length: int) -> int:
        """KV can move only between texts of equal regimes. It is 0 unless the rotary encoding depends on length."""
        return self._rotary.regime(text_length) if self._rotary else 0

    @torch.inference_mode()
    def forward(
        self,
        store: KVStore,
        feeds: Sequence[Feed],
        stage: Stage = "aside",
        logits: Literal["last", "all"] = "last",
        after_layer: AfterLayer | None = None,
        keeps_queries: bool = False,
    ) -> Pass:
        """Appends the feeds to their rows. Gives logits for each feed's last token, or for all tokens.

        `after_layer` may change a layer of the store before the next layer takes its memory. `keeps_queries` fills
        the pass's `queries`.
        """
        tokens = [token for feed in feeds for token in feed.tokens]
        positions = [position for feed in feeds for position in store.positions_of(feed)]
        require(tokens and len(tokens) == len(positions), "a feed needs at least one token, and a position for each")
        packed = torch.tensor([tokens, positions]).to(self.device.torch, non_blocking=True)
        spans = _spans([len(feed.tokens) for feed in feeds])
        lines = [len(feed.tokens) if feed.decodes or logits == "all" else 1 for feed in feeds]
        wanted = None
        if sum(lines) < len(tokens):
            last_ones = (range(span.stop - count, span.stop) for span, count in zip(spans, lines, strict=True))
            wanted = torch.tensor([token for chosen in last_ones for token in chosen])
            wanted = wanted.to(packed.device, non_blocking=True)
        current = Pass(stage, store, feeds, spans, packed[1], max(positions), _spans(lines))
        for runtime in self.runtimes:
            runtime.before_pass(current)
        kind = self._kind(store.tables.packing, keeps_queries)
        if not self._graphs.replay(current, packed, wanted, None if after_layer or self._needs_python else kind):
            call = PassCall(current, self.attention_layers, self.attention, wanted, after_layer, keeps_queries)
            self._compute(current, packed, call, kind)
        for runtime in self.runtimes:
            runtime.after_pass(current)
        return current

    @torch.inference_mode()
    def encode(
        self,
        tokens: Sequence[int],
        positions: Sequence[int] | None = None,
        stage: Stage = "aside",
        text_length: int = 0,
    ) -> KVBlock:
        """The KV of these tokens by themselves. `text_length` is that of the whole text in which it will be used."""
        store = self.new_store([len(tokens)], text_lengths=[text_length])
        self.forward(store, [Feed(0, tokens, positions)], stage)
        return store.export(0)

    def logits_of(self, hidden: torch.Tensor) -> torch.Tensor:
        """The model's logits for these final hidden states, [tokens, size], with any scaling or cap that it applies."""
        return self._run_without_store(HeadCall(hidden))

    def compile(self, most_tokens: int) -> None:
        """Compiles decode passes of up to this many tokens. All of the work is done here, none in a timed pass."""
        require(self._rotary is None, "compile=true cannot serve a rotary encoding that depends on the text's length")
        if self._compiled is None:
            self._compiled = CompiledDecoder(self._forward, self.device)
            self._connect_experts()
        for count in range(self._compiled.most_tokens + 1, self._graphs.padded(most_tokens) + 1):
            self._graphs.forget()
            self._compiled.most_tokens = count
            self.forward(self.new_store([count]), [Feed(0, [0] * count)], "decode", "all")

    @property
    def _needs_python(self) -> bool:
        """Whether the model's forward may depend on more than its tensors, so that it cannot be recorded."""
        return self._rotary is not None or any(runtime.alters_model for runtime in self.runtimes)

    def _kind(self, packing: Packing | None, keeps_queries: bool) -> PassKind:
        tapped = frozenset(layer for runtime in self.runtimes for layer in runtime.layer_inputs)
        return PassKind(packing, keeps_queries, tapped)

    def _compute(self, current: Pass, packed: torch.Tensor, call: PassCall, kind: PassKind) -> None:
        is_plain_decoding = current.stage == "decode" and call.is_plain
        if kind.layer_inputs:
            with tapping(self.model, kind.layer_inputs, current.layer_inputs):
                current.logits = self._forward(packed[:1], self._marked(packed[1:], current, call), call)
        elif is_plain_decoding and self._compiled and packed.shape[1] <= self._compiled.most_tokens:
            current.logits, current.hidden = self._compiled(packed, call)
        else:
            current.logits = self._forward(packed[:1], self._marked(packed[1:], current, call), call)

    def _marked(self, placed: torch.Tensor, current: Pass, call: PassCall) -> torch.Tensor:
        if self._rotary is not None:
            regimes: list[int] = []
            for feed, span in zip(current.feeds, current.spans, strict=True):
                length = max(current.store.text_lengths[feed.row], int(call.layout.positions[span].max()) + 1)
                regimes += [self._rotary.regime(length)] * len(feed.tokens)
            self._rotary.mark(placed, regimes)
        return placed

    @torch.inference_mode()
    def _run_without_store(self, call: ModelCall) -> torch.Tensor:
        token = torch.zeros(1, 1, dtype=torch.long, device=self.device.torch)
        for layer in self.expert_layers:  # their weights may be elsewhere
            layer.module.harness_mix = skip_experts
        try:
            return self._forward(token, token, call)
        finally:
            self._connect_experts()

    def _connect_experts(self) -> None:
        """transformers hands its experts no further arguments, so each layer is told who supplies its weights."""
        runner = self.owner(ExpertRunner)  # type: ignore[type-abstract]
        for index, layer in enumerate(self.expert_layers):
            mix = partial(mix_experts, self.device, runner, index, layer)
            layer.module.harness_mix = self._compiled.opaque(index, mix) if self._compiled else mix


def _spans(counts: Sequence[int]) -> list[slice]:
    return [slice(*edges) for edges in pairwise(accumulate(counts, initial=0))]
