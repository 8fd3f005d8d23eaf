"""Routed experts, computed one at a time from whatever weights they are handed."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from typing import Any, Protocol, runtime_checkable

import torch
import torch.nn.functional as F

from harness.engine.blame import broken_rule, describe
from harness.engine.device import Device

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

    @cached_property
    def shapes(self) -> dict[str, torch.Size]:
        """Of one expert's weights."""
        return {name: getattr(self.module, name).shape[1:] for name in self.weight_names}

    @cached_property
    def is_swiglu(self) -> bool:
        """Whether an expert is seen to be down(silu(gate) * up) and no more: families differ, whatever they declare."""
        module = self.module
        plain = self.weight_names == ("gate_up_proj", "down_proj") and not module.is_transposed
        if not plain or getattr(module, "has_post_expert_norm", False):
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

    def __init__(
        self,
        device: Device,
        layer: ExpertLayer,
        hidden: torch.Tensor,
        choices: torch.Tensor,
        shares: torch.Tensor,
        runner: object = None,
    ) -> None:
        self.hidden = hidden  # [packed tokens, hidden size]: the router's input
        self.choices = choices  # [packed tokens, k]
        self.shares = shares  # [packed tokens, k]
        self._device, self._layer, self._module, self._runner = device, layer, layer.module, runner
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
        if self._runner is not None:
            self._check(expert, weights)
        states = self.hidden if self._spans is None else self.hidden.index_select(0, self._tokens[self._spans[expert]])
        if self._layer.is_swiglu:
            self._outputs[expert] = self._device.swiglu(states, weights["gate_up_proj"], weights["down_proj"])
        else:
            self._outputs[expert] = self._step_by_step(expert, states, weights)

    def _check(self, expert: int, weights: Mapping[str, torch.Tensor]) -> None:
        if expert not in self.experts:
            raise broken_rule(self._runner, f"routing.run takes only the chosen experts, {self.experts}, not {expert}")
        for name, shape in self._layer.shapes.items():
            weight = weights.get(name) if isinstance(weights, Mapping) else weights
            if not isinstance(weight, torch.Tensor) or weight.shape != shape:
                rule = f"routing.run needs weights['{name}'] of shape {list(shape)}, not {describe(weight)}"
                raise broken_rule(self._runner, rule)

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
        if skipped := [expert for expert in self.experts if expert not in self._outputs]:
            raise broken_rule(self._runner, f"run_experts must run each of routing.experts, but left out {skipped}")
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
        return self._device.linear(states, weights[name], bias)


@runtime_checkable
class ExpertRunner(Protocol):
    """What the engine knows of the `ExpertSource` seam."""

    def run_experts(self, layer: int, routing: Routing) -> None: ...


def mix_experts(
    device: Device,
    runner: ExpertRunner | None,
    index: int,
    layer: ExpertLayer,
    hidden: torch.Tensor,
    choices: torch.Tensor,
    shares: torch.Tensor,
) -> torch.Tensor:
    """One layer's output. Without a runner, the experts' weights are the model's own."""
    routing = Routing(device, layer, hidden, choices, shares, runner)
    if runner is not None:
        runner.run_experts(index, routing)
    else:
        for expert in routing.experts:
            routing.run(expert, layer.weights(expert))
    return routing.mixed()


def skip_experts(hidden: torch.Tensor, _choices: torch.Tensor, _shares: torch.Tensor) -> torch.Tensor:
    return torch.zeros_like(hidden)
