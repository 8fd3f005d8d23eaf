"""Choosing tokens, and the exact acceptance of drafts (Leviathan et al. 2023; Chen et al. 2023)."""

from dataclasses import dataclass
from random import Random

import torch

from harness.engine.seams import Draft


@dataclass(frozen=True)
class Sampling:
    temperature: float = 0.0
    top_p: float = 1.0

    @property
    def greedy(self) -> bool:
        return self.temperature == 0

    def probabilities(self, logits: torch.Tensor) -> torch.Tensor:
        probabilities = torch.softmax(logits.float() / self.temperature, dim=-1)
        if self.top_p >= 1:
            return probabilities
        ranked, order = probabilities.sort(dim=-1, descending=True, stable=True)
        ranked = ranked.masked_fill(ranked.cumsum(dim=-1) - ranked >= self.top_p, 0)
        return probabilities.scatter_(-1, order, ranked / ranked.sum(dim=-1, keepdim=True))

    @staticmethod
    def draw(weights: torch.Tensor, random: Random) -> int:
        """Randomness comes from the host, so that a seed means the same on every device and in every batch."""
        edges = weights.double().cumsum(dim=0)
        return int(torch.searchsorted(edges, edges[-1] * random.random(), right=True))


def accept_greedily(draft: Draft, best: list[int]) -> list[int]:
    """The drafts that agree with the model's choices, then the model's own token."""
    agreed = next((i for i, token in enumerate(draft.tokens) if token != best[i]), len(draft.tokens))
    return best[: agreed + 1]


def accept_sampled(draft: Draft, target: torch.Tensor, random: Random) -> list[int]:
    """`target` has the model's probabilities at each draft and after the last. The result follows them exactly."""
    for index, token in enumerate(draft.tokens):
        wanted = target[index]
        if draft.probabilities is None:
            # The same rule for a draft chosen outright, with the very draws of plain decoding: equal tokens too.
            if (own := Sampling.draw(wanted, random)) != token:
                return [*draft.tokens[:index], own]
            continue
        offered = draft.probabilities[index].to(wanted)
        if random.random() * float(offered[token]) >= float(wanted[token]):
            shortfall = (wanted - offered).clamp_(min=0)
            # Rounding alone can reject a draft from an equal distribution, and then nothing falls short.
            return [*draft.tokens[:index], Sampling.draw(shortfall if shortfall.any() else wanted, random)]
    return [*draft.tokens, Sampling.draw(target[len(draft.tokens)], random)]
