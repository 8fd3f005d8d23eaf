"""Rotary encoding of keys, found by probing the model, so that it can be undone and done again."""

from dataclasses import dataclass
from itertools import product

import torch

from harness.engine import Engine

_PROBE_POSITION = 101


@dataclass(frozen=True)
class Rotation:
    """Any choice here decodes correctly. The model's own makes keys from all positions alike."""

    frequencies: torch.Tensor  # [layers, pairs]; zero in a layer that does not rotate
    first: int  # the first channel that rotates
    interleaved: bool  # a pair is two neighbours, or else one channel from each half

    def apply(self, keys: torch.Tensor, positions: torch.Tensor) -> None:
        """Rotates float32 [layers, heads, tokens, size] keys in place. Negative positions undo a rotation."""
        pairs = self.frequencies.shape[1]
        rotating = keys[..., self.first : self.first + 2 * pairs]
        left, right = rotating.unflatten(-1, (pairs, 2) if self.interleaved else (2, pairs)).unbind(
            -1 if self.interleaved else -2
        )
        distinct, kinds = self.frequencies.unique(dim=0, return_inverse=True)
        angles = positions.to(keys.device, torch.float32)[:, None] * distinct.to(keys.device)[:, None]
        cosines, sines = angles.cos(), angles.sin()
        for x, y, kind in zip(left, right, kinds.tolist(), strict=True):
            carried = x * sines[kind]
            x.mul_(cosines[kind]).addcmul_(y, sines[kind], value=-1)
            torch.addcmul(carried, y, cosines[kind], out=y)


def find_rotation(engine: Engine, token: int) -> Rotation:
    """A token by itself has the same keys at any position but for their rotation: take the one that fits best."""
    start, moved = (engine.encode([token], [position]).keys.float().cpu() for position in (0, _PROBE_POSITION))

    def misfit(rotation: Rotation) -> torch.Tensor:
        keys = start.clone()
        rotation.apply(keys, torch.tensor([_PROBE_POSITION]))
        return (keys - moved).square().sum(dim=(1, 2, 3))

    layers, _, key_size, _ = engine.block_shape
    known = [buffer.float().cpu() for name, buffer in engine.model.named_buffers() if name.endswith("inv_freq")]
    candidates = [Rotation(torch.zeros(layers, 1), 0, False)]
    for pairs in sorted({len(frequencies) for frequencies in known if 2 * len(frequencies) <= key_size}):
        options = torch.stack([torch.zeros(pairs), *(each for each in known if len(each) == pairs)])
        for first, interleaved in product(sorted({0, key_size - 2 * pairs}), (False, True)):
            misfits = [misfit(Rotation(option.expand(layers, -1), first, interleaved)) for option in options]
            candidates.append(Rotation(options[torch.stack(misfits).argmin(dim=0)], first, interleaved))
    return min(candidates, key=lambda rotation: float(misfit(rotation).sum()))
