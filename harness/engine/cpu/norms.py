"""On a CPU, torch's own RMS norm is the six operations that it would replace."""

import torch

from harness.engine.model.norms import FusedNorm


class VectorNorm(FusedNorm):
    def __init__(self, weight: torch.nn.Parameter, epsilon: float) -> None:
        super().__init__(weight, epsilon)
        self._epsilon = torch.tensor(epsilon)

    def forward(self, states: torch.Tensor) -> torch.Tensor:
        if states.dtype != torch.float32:
            return super().forward(states)
        length = torch.linalg.vector_norm(states, dim=-1, keepdim=True)
        scale = torch.addcmul(self._epsilon, length, length, value=1 / self._shape[0]).rsqrt_()
        return (states * scale).mul_(self.weight)
