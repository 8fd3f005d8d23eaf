"""Llama-like decoder layers and MLPs in about a third of the kernels that transformers launches for them."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F

from harness.engine.cuda import block_kernels
from harness.engine.model.blocks import GATE_UP, QKV, FusedLayer, FusedMlp, feed_forward, is_plain_layer, is_swiglu
from harness.engine.model.codes import Codes, QuantisedLinear
from harness.engine.model.norms import FusedNorm
from harness.engine.passes import PassCall


@torch.no_grad()
def fuse_blocks(model: Any, device: torch.device) -> None:
    """For a model whose norms are fused. Raises, with the model unchanged, if the kernels fail on this GPU."""
    block_kernels.check(like := torch.empty(0, dtype=model.dtype, device=device))
    for module in model.modules():
        if type(module).__name__.endswith("MLP") and _can_join(module, GATE_UP, "down_proj"):
            if is_swiglu(module, module.gate_proj.in_features, like):
                module.forward = _Mlp(module)
        elif is_plain_layer(module, FusedNorm) and _can_join(module.self_attn, QKV, "o_proj"):
            module.forward = _Layer(module)


class _JoinedLinears:
    """Linears that read the same input, as one product. Their own weights become views of the joined ones."""

    def __init__(self, linears: Sequence[Any]) -> None:
        self._linears = linears
        self._weight = self._join("weight")
        self._bias = None if self._linears[0].bias is None else self._join("bias")
        self._joined_addresses = self._addresses()

    def __call__(self, states: torch.Tensor) -> torch.Tensor:
        if self._addresses() != self._joined_addresses:  # a method has replaced a weight
            return torch.cat([linear(states) for linear in self._linears], dim=-1)
        return F.linear(states, self._weight, self._bias)

    def _join(self, name: str) -> torch.Tensor:
        parts = [getattr(linear, name) for linear in self._linears]
        joined = torch.cat(parts)
        for part, view in zip(parts, joined.split([len(part) for part in parts]), strict=True):
            part.data = view
        return joined

    def _addresses(self) -> list[int]:
        return [part.data_ptr() for linear in self._linears for part in linear._parameters.values() if part is not None]


def _joined(module: Any, names: Sequence[str]) -> Callable[[torch.Tensor], torch.Tensor]:
    linears = [getattr(module, name) for name in names]
    if not isinstance(linears[0], QuantisedLinear):
        return _JoinedLinears(linears)
    bias = None if linears[0].bias is None else torch.nn.Parameter(torch.cat([each.bias for each in linears]), False)
    joined, first = QuantisedLinear(Codes.side_by_side([each.codes for each in linears]), bias), 0
    joined.product = linears[0].product
    for linear in linears:
        linear.codes, first = joined.codes[first : first + linear.out_features], first + linear.out_features
    return joined.forward


class _Mlp(FusedMlp):
    def __init__(self, module: Any) -> None:
        super().__init__(module)
        self._gate_up, self._down = _joined(module, GATE_UP), module.down_proj

    def _compute(self, states: torch.Tensor) -> torch.Tensor:
        return self._down.forward(block_kernels.swiglu(self._gate_up(states)))


class _Layer(FusedLayer):
    def __init__(self, layer: Any) -> None:
        super().__init__(layer)
        self._qkv, self._output = _joined(layer.self_attn, QKV), layer.self_attn.o_proj
        self._heads = [getattr(layer.self_attn, name).out_features // self._head_size for name in QKV]
        self._feed_forward = feed_forward(layer)

    def _compute(
        self, hidden: torch.Tensor, cosines: torch.Tensor, sines: torch.Tensor, call: PassCall
    ) -> torch.Tensor:
        output, normed = self._attend(hidden, cosines, sines, call)  # its tensors are freed before the MLP's are made
        return output.add_(self._feed_forward(normed), alpha=self._multiplier)

    def _attend(
        self, hidden: torch.Tensor, cosines: torch.Tensor, sines: torch.Tensor, call: PassCall
    ) -> tuple[torch.Tensor, torch.Tensor]:
        before, after = self._norms
        parts = block_kernels.split_and_rotate(self._qkv(before.forward(hidden)), cosines, sines, self._heads)
        change = self._output.forward(call.attend(*parts).flatten(2))
        return block_kernels.add_then_norm(hidden, change, self._multiplier, after.weight, after.variance_epsilon)


def _can_join(module: Any, names: Sequence[str], last_name: str) -> bool:
    """Whether the module has plain linear layers of these names, alike in all but their widths, and a last one."""
    linears: list[Any] = [getattr(module, name, None) for name in (*names, last_name)]
    # accelerate moves a hooked layer's weights itself.
    if any(type(linear) not in (torch.nn.Linear, QuantisedLinear) or hasattr(linear, "_hf_hook") for linear in linears):
        return False
    return len({(type(each), each.in_features, each.bias is None) for each in linears[:-1]}) == 1
