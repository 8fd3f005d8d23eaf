"""Decode passes through torch.compile.

Attention and experts depend on the store and on routing, so they stay as they are, behind opaque operators. What lies
between them is compiled. On a GPU, the graphs then record the compiled pass.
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


@torch.library.custom_op("harness::attend", mutates_args=())
def _attend(decoder: int, queries: torch.Tensor, keys: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    return _decoders[decoder].call.attend(queries, keys, values).contiguous()


@_attend.register_fake
def _(decoder: int, queries: torch.Tensor, keys: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    return queries.new_empty(1, queries.shape[2], queries.shape[1], values.shape[3])


@torch.library.custom_op("harness::mix_experts", mutates_args=())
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
        self.most_tokens = 0
        self._number = number = next(_numbers)
        _decoders[number] = self
        self._opaque_mixers: dict[int, Callable[..., torch.Tensor]] = {}

        def run(tokens: torch.Tensor, positions: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
            call = _TracedCall(number)
            return forward(tokens, positions, call), call.hidden

        torch.compiler.reset()  # an earlier model's graphs would count against the limit on recompiling
        self._run = torch.compile(run, fullgraph=True)

    def opaque(self, layer: int, mix: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
        """Stands for `mix`. It is the same object whoever supplies the experts, so that nothing is compiled again."""
        self.mixers[layer] = mix
        return self._opaque_mixers.setdefault(layer, partial(_mix, self._number, layer))

    def __call__(self, packed: torch.Tensor, call: PassCall) -> tuple[torch.Tensor, torch.Tensor]:
        self.call = call
        try:
            return self._run(packed[:1].clone(), packed[1:].clone())
        finally:
            del self.call
