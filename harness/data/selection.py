"""Which samples a `limit` keeps, and the identity of those kept."""

import heapq
from collections.abc import Callable, Iterable, Sequence
from itertools import islice
from pathlib import Path
from typing import TypeVar

from harness.core.dataset import Loaded
from harness.core.digest import derived_seed, digest

Item = TypeVar("Item")
_digests: dict[str, str] = {}


def take(items: Iterable[Item], limit: int | None, shuffle_seed: int | None) -> list[Item]:
    """The first items or, with a seed, a random draw. It holds `limit` items, and a larger limit extends it."""
    if shuffle_seed is None:
        return list(islice(items, limit))
    ranked = ((derived_seed("shuffle", shuffle_seed, index), item) for index, item in enumerate(items))
    drawn = sorted(ranked, key=_rank) if limit is None else heapq.nsmallest(limit, ranked, key=_rank)
    return [item for _, item in drawn]


def _rank(ranked: tuple[int, object]) -> int:
    return ranked[0]


def samples_digest(settings: object, files: Sequence[Path], load: Callable[[], Loaded]) -> str:
    """Hashes the samples themselves, so how a file was saved does not count. Equal settings and files load once."""
    stats = [(str(file.resolve()), file.stat()) for file in files]
    key = repr((settings, [(name, stat.st_size, stat.st_ctime_ns) for name, stat in stats]))
    if key not in _digests:
        # Empty fields are left out, so that a field added to Sample changes no identity.
        fields = ({name: value for name, value in vars(sample).items() if value} for sample in load().samples)
        _digests[key] = digest([digest(sample) for sample in fields])
    return _digests[key]
