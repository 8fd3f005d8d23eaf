"""Which entries each head keeps. Indices count a layer's entries in the order they were stored."""

import torch
import torch.nn.functional as F

from harness.engine import LayerView


def window_votes(view: LayerView, window: int) -> torch.Tensor:
    """[query heads, earlier entries]: the attention that the last `window` tokens pay to each entry before them."""
    queries = view.queries[:, -window:]
    heads, voters, size = queries.shape
    folded = queries.reshape(len(view.keys), -1, size) * view.scale
    logits = (folded @ view.keys.mT).view(heads, voters, -1).float()
    if view.bias is not None:
        logits += view.bias[:, -voters:]
    logits[..., -voters:] += logits.new_full((voters, voters), -torch.inf).triu_(1)
    return logits.softmax(dim=-1)[..., :-window].sum(dim=1)


def smoothed(votes: torch.Tensor, kernel_size: int, pooling: str) -> torch.Tensor:
    pool = F.max_pool1d if pooling == "maxpool" else F.avg_pool1d
    return pool(votes, kernel_size, stride=1, padding=kernel_size // 2)


def winners_and_window(votes: torch.Tensor, budget: int, window: int) -> torch.Tensor:
    """[heads, budget], ascending. The sort is stable, so that on every device the earlier entry wins a tie."""
    heads, earlier = votes.shape
    winners = votes.argsort(dim=1, descending=True, stable=True)[:, : budget - window].sort(dim=1).values
    return torch.cat([winners, torch.arange(earlier, earlier + window, device=votes.device).expand(heads, -1)], dim=1)


def sinks_and_recent(view: LayerView, budget: int, sinks: int) -> torch.Tensor:
    heads, length, _ = view.keys.shape
    kept = torch.arange(budget, device=view.keys.device)
    kept[sinks:] += length - budget
    return kept.expand(heads, -1)
