"""The released quantiser, which the uniform baseline and the paper's anchors share."""

import torch

from harness.core.errors import require


def centres_of(bins: torch.Tensor) -> torch.Tensor:
    return bins.int() // 2 - 1


def as_float16(scales: torch.Tensor) -> torch.Tensor:
    stored = scales.half()
    require(stored.isfinite().all(), "the KV cache holds values beyond float16's range, which this codec cannot scale")
    return stored


def quantise(planes: torch.Tensor, bins: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Symbols in 0…2C for [layers, tokens, channels], and each token's largest magnitude. `bins` is [layers]."""
    largest = as_float16(planes.abs().amax(dim=2))
    return to_symbols(planes, step_sizes(largest, bins), centres_of(bins)), largest


def step_sizes(largest: torch.Tensor, bins: torch.Tensor) -> torch.Tensor:
    return largest.float() / centres_of(bins)[:, None]


def to_symbols(planes: torch.Tensor, steps: torch.Tensor, centres: torch.Tensor) -> torch.Tensor:
    """Rounds to the nearest multiple of each token's step, within ±centre. A step of zero gives the centre."""
    limit = centres.float()[:, None, None]
    multiples = planes / steps.where(steps > 0, torch.inf)[..., None]
    return multiples.round_().clamp_(-limit, limit).add_(limit).short()


def dequantise(symbols: torch.Tensor, steps: torch.Tensor, centres: torch.Tensor) -> torch.Tensor:
    return symbols.float().sub_(centres.float()[:, None, None]).mul_(steps[..., None])
