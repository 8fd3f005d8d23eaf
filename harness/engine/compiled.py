"""Decode passes through torch.compile.

Attention and experts depend on the store and on routing, so they stay as they are, behind opaque operators. What lies
between them is compiled.
"""

from collections.abc import Callable
from functools import partial
from itertools import count
from weakref import WeakValueDictionary

import torch

from harness.core.errors import require
from harness.engine.device import Device
from harness.engine.model.wiring import Forward
from harness.engine.passes import ModelCall, PassCall

# An operator takes only tensors and numbers, so it finds its decoder by number.
_decoders: WeakValueDictionary[int, "CompiledDecoder"] = WeakValueDictionary()
_numbers = count()
_OUTSIDE_GRAPHS = (torch.Tag.cudagraph_unsafe,)


@torch.library.custom_op("harness::attend", mutates_args=(), tags=_OUTSIDE_GRAPHS)
def _attend(decoder: int, queries: torch.Tensor, keys: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    return _decoders[decoder].call.attend(queries, keys, values)


@_attend.register_fake
def _(decoder: int, queries: torch.Tensor, keys: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    return queries.new_empty(1, queries.shape[2], queries.shape[1], values.shape[3])


@torch.library.custom_op("harness::mix_experts", mutates_args=(), tags=_OUTSIDE_GRAPHS)
def _mix(decoder: int, layer: int, hidden: torch.Tensor, choices: torch.Tensor, shares: torch.Tensor) -> torch.Tensor:
    return _decoders[decoder].mixers[layer](hidden, choices, shares)


@_mix.register_fake
def _(decoder: int, layer: int, hidden: torch.Tensor, choices: torch.Tensor, shares: torch.Tensor) -> torch.Tensor:
    return hidden.new_empty(hidden.shape)


class _TracedCall(ModelCall):
    """What the compiler sees in place of the pass."""

    def __init__(self, decoder: int) -> None:
        self._decoder = decoder

    def attend(self, queries: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, rule: object) -> torch.Tensor:
        return _attend(self._decoder, queries, keys, values)

    def for_logits(self, hidden: torch.Tensor) -> torch.Tensor:
        self.hidden = hidden[0]
        return hidden


class CompiledDecoder:
    call: PassCall  # the pass under way, for the operators

    def __init__(self, forward: Forward, device: Device) -> None:
        require(len(device.gpus) < 2, "compile=true cannot span several GPUs")
        self.mixers: dict[int, Callable[..., torch.Tensor]] = {}
        self._runs, self._most_tokens = device.compile_runs, 0
        self._number = number = next(_numbers)
        _decoders[number] = self
        self._opaque_mixers: dict[int, Callable[..., torch.Tensor]] = {}

        def run(tokens: torch.Tensor, positions: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
            call = _TracedCall(number)
            return forward(tokens, positions, call), call.hidden

        torch.compiler.reset()  # an earlier model's graphs would count against the limit on recompiling
        self._run = torch.compile(run, fullgraph=True, mode=device.compile_mode)

    def opaque(self, layer: int, mix: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
        """Stands for `mix`. It is the same object whoever supplies the experts, so that nothing is compiled again."""
        self.mixers[layer] = mix
        return self._opaque_mixers.setdefault(layer, partial(_mix, self._number, layer))

    def covers(self, tokens: int) -> bool:
        return tokens <= self._most_tokens

    def admit(self, tokens: int) -> int:
        """Covers passes of up to this size, and says how many must be run before one is timed."""
        if self.covers(tokens):
            return 0
        self._most_tokens = tokens
        return self._runs

    def __call__(self, packed: torch.Tensor, call: PassCall) -> tuple[torch.Tensor, torch.Tensor]:
        torch.compiler.cudagraph_mark_step_begin()
        self.call = call
        try:
            logits, hidden = self._run(packed[:1].clone(), packed[1:].clone())
        finally:
            del self.call
        return logits.clone(), hidden.clone()  # the next replay overwrites a graph's outputs
