"""Decode passes through torch.compile.

Attention and experts depend on the store and on routing, so they stay as they are, behind opaque operators. What lies
between them is compiled and, on a GPU, replayed as CUDA graphs.
"""

from collections.abc import Callable
from itertools import count
from weakref import WeakValueDictionary

import torch

from harness.core.errors import require
from harness.engine.attention_math import Attend, Scoring
from harness.engine.device import Device
from harness.engine.model.wiring import MixExperts

_RUNS_TO_RECORD_A_GRAPH = 3  # one warms up, one records, one replays
# An operator takes only tensors and numbers, so it finds its decoder by number.
_decoders: WeakValueDictionary[int, "CompiledDecoder"] = WeakValueDictionary()
_numbers = count()
_OUTSIDE_GRAPHS = (torch.Tag.cudagraph_unsafe,)


@torch.library.custom_op("harness::attend", mutates_args=(), tags=_OUTSIDE_GRAPHS)
def _attend(decoder: int, layer: int, queries: torch.Tensor, keys: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    owner = _decoders[decoder]
    return owner.eager_attend(layer, queries, keys, values, owner.scorings[layer]).transpose(1, 2).contiguous()


@_attend.register_fake
def _(decoder: int, layer: int, queries: torch.Tensor, keys: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    return queries.new_empty(1, queries.shape[2], queries.shape[1], values.shape[3])


@torch.library.custom_op("harness::mix_experts", mutates_args=(), tags=_OUTSIDE_GRAPHS)
def _mix(decoder: int, layer: int, hidden: torch.Tensor, choices: torch.Tensor, shares: torch.Tensor) -> torch.Tensor:
    return _decoders[decoder].eager_mix(layer, hidden, choices, shares)


@_mix.register_fake
def _(decoder: int, layer: int, hidden: torch.Tensor, choices: torch.Tensor, shares: torch.Tensor) -> torch.Tensor:
    return hidden.new_empty(hidden.shape)


class CompiledDecoder:
    def __init__(self, run: Callable, attend: Attend, mix_experts: MixExperts, device: Device) -> None:
        require(len(device.gpus) < 2, "compile=true cannot span several GPUs")
        self.eager_attend, self.eager_mix = attend, mix_experts
        self.scorings: dict[int, Scoring] = {}
        self._on_gpu = bool(device.gpus)
        self._most_tokens = 0
        self._number = next(_numbers)
        _decoders[self._number] = self
        torch.compiler.reset()  # an earlier model's graphs would count against the limit on recompiling
        self._run = torch.compile(run, fullgraph=True, mode="reduce-overhead" if self._on_gpu else None)

    def covers(self, tokens: int) -> bool:
        return tokens <= self._most_tokens

    def admit(self, tokens: int) -> int:
        """Covers passes of up to this size, and says how many must be run before one is timed."""
        if self.covers(tokens):
            return 0
        self._most_tokens = tokens
        return _RUNS_TO_RECORD_A_GRAPH if self._on_gpu else 1

    def __call__(self, packed: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        torch.compiler.cudagraph_mark_step_begin()
        logits, hidden = self._run(packed[:1].clone(), packed[1:].clone(), 0)
        return logits.clone(), hidden.clone()  # the next replay overwrites a graph's outputs

    def attend(
        self, layer: int, queries: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, scoring: Scoring
    ) -> torch.Tensor:
        if torch.compiler.is_compiling():
            return _attend(self._number, layer, queries, keys, values).transpose(1, 2)
        self.scorings[layer] = scoring
        return self.eager_attend(layer, queries, keys, values, scoring)

    def mix_experts(
        self, layer: int, hidden: torch.Tensor, choices: torch.Tensor, shares: torch.Tensor
    ) -> torch.Tensor:
        if torch.compiler.is_compiling():
            return _mix(self._number, layer, hidden, choices, shares)
        return self.eager_mix(layer, hidden, choices, shares)
