"""Routed experts, computed one at a time from whatever weights they are handed."""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import torch
import torch.nn.functional as F

from harness.engine.linear import plain_linear
from harness.engine.linear_kernel import swiglu

_WEIGHT_NAMES = ("gate_up_proj", "up_proj", "down_proj", "gate_up_proj_bias", "up_proj_bias", "down_proj_bias")


@dataclass(frozen=True)
class ExpertLayer:
    """A module behind transformers' experts interface. Each of its tensors stacks all of its experts."""

    name: str  # its path in the model
    module: Any
    weight_names: tuple[str, ...]

    @property
    def count(self) -> int:
        return len(self.module.down_proj)

    def weights(self, expert: int) -> dict[str, torch.Tensor]:
        return {name: getattr(self.module, name)[expert] for name in self.weight_names}

    def is_swiglu(self) -> bool:
        """Whether an expert is seen to be down(silu(gate) * up) and no more: families differ, whatever they declare."""
        module = self.module
        plain = self.weight_names == ("gate_up_proj", "down_proj") and not module.is_transposed
        if not plain or getattr(module, "has_post_expert_norm", False) or module.down_proj.is_cuda:
            return False
        both = 100 * torch.randn(2, 2 * module.down_proj.shape[2], generator=torch.Generator().manual_seed(0)) ** 5
        gate, up = both.chunk(2, dim=-1)
        return torch.allclose(module._apply_gate(both).cpu(), F.silu(gate) * up)


def expert_layers(model: torch.nn.Module) -> list[ExpertLayer]:
    return [
        ExpertLayer(name, module, tuple(key for key in _WEIGHT_NAMES if getattr(module, key, None) is not None))
        for name, module in model.named_modules()
        if hasattr(module, "is_transposed") and hasattr(module, "has_gate")
    ]


class Routing:
    """One layer's routing decision for a pass. Experts may run in any order; their outputs are summed in one."""

    def __init__(self, module: Any, hidden: torch.Tensor, choices: torch.Tensor, shares: torch.Tensor) -> None:
        self.hidden = hidden  # [packed tokens, hidden size]: the router's input
        self.choices = choices  # [packed tokens, k]
        self.shares = shares  # [packed tokens, k]
        self._module = module
        self._outputs: dict[int, torch.Tensor] = {}
        self._spans: dict[int, slice] | None = None
        if len(hidden) == 1:
            self._chosen: list[int] = choices[0].tolist()
            self.experts = sorted(self._chosen)  # distinct, ascending
            return
        ordered, self._order = choices.reshape(-1).sort(stable=True)
        self.experts, counts = (part.tolist() for part in ordered.unique_consecutive(return_counts=True))
        stops = accumulate(counts)
        self._spans = {e: slice(stop - n, stop) for e, n, stop in zip(self.experts, counts, stops, strict=True)}
        self._tokens = self._order // choices.shape[1]

    def run(self, expert: int, weights: Mapping[str, torch.Tensor]) -> None:
        """`weights` is as `ExpertLayer.weights` gives. On a GPU the work is only queued when this returns."""
        states = self.hidden if self._spans is None else self.hidden.index_select(0, self._tokens[self._spans[expert]])
        output = swiglu(states, weights["gate_up_proj"], weights["down_proj"]) if self._module.harness_swiglu else None
        self._outputs[expert] = self._step_by_step(expert, states, weights) if output is None else output

    def _step_by_step(self, expert: int, states: torch.Tensor, weights: Mapping[str, torch.Tensor]) -> torch.Tensor:
        module = self._module
        if module.has_gate:
            states = module._apply_gate(self._project(states, weights, "gate_up_proj"))
        else:
            states = module.act_fn(self._project(states, weights, "up_proj"))
        states = self._project(states, weights, "down_proj")
        if getattr(module, "has_post_expert_norm", False):
            states = module._apply_post_expert_norm(states, self.choices.new_full((len(states),), expert))
        return states

    def mixed(self) -> torch.Tensor:
        if self._spans is None:
            outputs = torch.cat([self._outputs[expert] for expert in self._chosen])
            return (outputs * self.shares.view(-1, 1)).sum(dim=0, keepdim=True).to(self.hidden.dtype)
        shares = self.shares.reshape(-1, 1)[self._order]
        total = torch.zeros(self.hidden.shape, dtype=torch.float32, device=self.hidden.device)
        for expert, span in self._spans.items():
            # A token meets an expert once, so even a GPU's atomic additions keep this order.
            total.index_add_(0, self._tokens[span], (self._outputs.pop(expert) * shares[span]).float())
        return total.to(self.hidden.dtype)

    def _project(self, states: torch.Tensor, weights: Mapping[str, torch.Tensor], name: str) -> torch.Tensor:
        bias = weights.get(f"{name}_bias")
        if self._module.is_transposed:
            return states @ weights[name] if bias is None else torch.addmm(bias, states, weights[name])
        return plain_linear(states, weights[name], bias)
