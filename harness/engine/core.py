"""A loaded model and its forward pass."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from typing import Literal, TypeVar

import torch

from harness.core.digest import digest
from harness.core.errors import require
from harness.engine import attention
from harness.engine.attention_kernel import AttentionKernel
from harness.engine.attention_math import Scoring
from harness.engine.compiled import CompiledDecoder
from harness.engine.device import Device
from harness.engine.experts import Routing, expert_layers
from harness.engine.kv import KVBlock, KVStore
from harness.engine.linear import prepack_linears
from harness.engine.model import wiring
from harness.engine.model.loading import ModelSource
from harness.engine.norms import fuse_norms
from harness.engine.passes import Feed, Pass, Selection, Stage
from harness.engine.seams import ExpertSource, ModelLoader, Runtime

Owner = TypeVar("Owner", bound=Runtime)


class Engine:
    """`model` is wired to the engine: run it through `forward`, not by calling it."""

    def __init__(self, source: ModelSource, device: Device, loader: ModelLoader | None = None) -> None:
        self.source, self.device, self.dtype = source, device, source.dtype
        self._keeps_positions = wiring.needs_positions(source.config)
        self.model = (loader(source, device) if loader else source.load(device)).requires_grad_(False)
        self.config = self.model.config.get_text_config()
        # Names what computed a KV entry: model, revision, dtype and how the weights were loaded.
        self.fingerprint = digest([asdict(source.settings), str(self.dtype), repr(loader)])[:32]
        self.expert_layers = expert_layers(self.model)
        self.runtimes: Sequence[Runtime] = ()
        self.warmed_tokens = 0  # the largest batch of prompts that a warm-up has run whole
        self._expert_source: ExpertSource | None = None
        self._current: Pass | None = None
        self._hidden: list[torch.Tensor] = []
        self._probed: dict[int, tuple[torch.Tensor, ...]] = {}
        self._compiled: CompiledDecoder | None = None
        prepack_linears(self.model)
        fuse_norms(self.model)
        self._arguments = wiring.connect(self.model, self._attend, self._mix_experts)
        self.model.base_model.register_forward_hook(self._keep_hidden)
        self._probe()
        queries, keys, values = self._probed[0]
        self.layers = len(self._probed)
        self.query_heads, self.kv_heads = queries.shape[1], keys.shape[1]
        self.key_size, self.value_size = keys.shape[3], values.shape[3]
        self.attention_kernel = None if self._keeps_positions else AttentionKernel.suiting(keys, values)
        device.release()

    @contextmanager
    def attached(self, runtimes: Sequence[Runtime]) -> Iterator[None]:
        """Within it, every pass goes through these methods' hooks."""
        earlier = self.runtimes, self._expert_source
        self.runtimes = runtimes
        self._expert_source = self.owner(ExpertSource)
        try:
            yield
        finally:
            self.runtimes, self._expert_source = earlier

    def owner(self, seam: type[Owner]) -> Owner | None:
        return next((runtime for runtime in self.runtimes if isinstance(runtime, seam)), None)

    def new_store(self, planned: Sequence[int]) -> KVStore:
        """A store with a row for each planned length."""
        devices = [self._probed[layer][1].device for layer in range(self.layers)]
        return KVStore(devices, planned, self.dtype, self._keeps_positions)

    @torch.inference_mode()
    def forward(
        self,
        store: KVStore,
        feeds: Sequence[Feed],
        stage: Stage = "aside",
        logits: Literal["last", "all"] = "last",
        selection: Selection | None = None,
    ) -> Pass:
        """Appends the feeds to their rows. Gives logits for each feed's last token, or for all tokens."""
        tokens: list[int] = []
        positions: list[int] = []
        spans = []
        for feed in feeds:
            start = store.next_position(feed.row)
            placed = range(start, start + len(feed.tokens)) if feed.positions is None else feed.positions
            spans.append(slice(len(tokens), len(tokens) + len(feed.tokens)))
            tokens += feed.tokens
            positions += placed
            store.positions[feed.row] += placed
        packed = torch.tensor([tokens, positions], device=self.device.torch)
        wanted: int | torch.Tensor = 0
        if logits == "last" and len(tokens) > len(feeds):
            wanted = torch.tensor([span.stop - 1 for span in spans])
        current = Pass(stage, store, feeds, spans, packed[1], max(positions), selection)
        for runtime in self.runtimes:
            runtime.before_pass(current)
        self._current = current
        try:
            if stage == "decode" and logits == "all" and self._compiled and self._compiled.covers(len(tokens)):
                current.logits, current.hidden = self._compiled(packed)
            else:
                current.logits, current.hidden = self._run(packed[:1], packed[1:], wanted)
        finally:
            self._current = None
        for runtime in self.runtimes:
            runtime.after_pass(current)
        return current

    @torch.inference_mode()
    def encode(self, tokens: Sequence[int], positions: Sequence[int] | None = None, stage: Stage = "aside") -> KVBlock:
        """The KV of a text by itself."""
        store = self.new_store([len(tokens)])
        self.forward(store, [Feed(0, tokens, positions)], stage)
        return store.export(0)

    def compile(self, most_tokens: int) -> None:
        """Compiles decode passes of up to this many tokens. All of the work is done here, none in a timed pass."""
        if self._compiled is None:
            self._compiled = CompiledDecoder(self._run, self._attend, self._mix_experts, self.device)
            wiring.connect(self.model, self._compiled.attend, self._compiled.mix_experts)
            self.encode([0])  # shows the decoder each layer's scoring
        for count in range(1, most_tokens + 1):
            for _ in range(self._compiled.admit(count)):
                self.forward(self.new_store([count]), [Feed(0, [0] * count)], "decode", "all")

    def _run(
        self, tokens: torch.Tensor, positions: torch.Tensor, wanted: int | torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """The logits and the final hidden states."""
        output = self.model(tokens, position_ids=positions, use_cache=False, logits_to_keep=wanted, **self._arguments)
        return output.logits[0], self._hidden.pop()

    @torch.inference_mode()
    def _probe(self) -> None:
        """One pass outside any store shows each layer's shapes and device, and that none bypasses the engine."""
        token = torch.zeros(1, 1, dtype=torch.long, device=self.device.torch)
        self._run(token, token, 0)
        require(
            len(self._probed) == self.config.num_hidden_layers,
            f"{self.config.model_type} models are not supported: not every layer uses the attention interface",
        )

    def _attend(
        self, layer: int, queries: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, scoring: Scoring
    ) -> torch.Tensor:
        if (current := self._current) is not None:
            kernel = self.attention_kernel
            if kernel and scoring.is_plain and kernel.covers(current, queries, values):
                return kernel.attend(current, current.store.layers[layer], queries, [keys, values], scoring.scale)
            return attention.attend(current, layer, queries, keys, values, scoring)
        if layer in self._probed:
            raise RuntimeError("this model attends only within Engine.forward, and once in each layer")
        self._probed[layer] = queries, keys, values
        return values.new_zeros(*queries.shape[:3], values.shape[3])

    def _mix_experts(
        self, layer: int, hidden: torch.Tensor, choices: torch.Tensor, shares: torch.Tensor
    ) -> torch.Tensor:
        if self._current is None:  # probing, when the experts may not be loaded
            return torch.zeros_like(hidden)
        resident = self.expert_layers[layer]
        routing = Routing(resident.module, hidden, choices, shares)
        if self._expert_source is not None:
            self._expert_source.run_experts(layer, routing)
        else:
            for expert in routing.experts:
                routing.run(expert, resident.weights(expert))
        return routing.mixed()

    def _keep_hidden(self, _module: torch.nn.Module, _arguments: object, output: Sequence[torch.Tensor]) -> None:
        self._hidden.append(output[0][0])
