"""Draft trees, grown from the likeliest node down."""

import heapq
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

from harness.engine import Draft

Path = tuple[int, ...]  # the drafted tokens that lead to a node, its own included; the root's is empty


class Node(NamedTuple):
    path: Path
    chance: float  # that the whole path is accepted


# Likeliest first. No child is likelier than its parent, so the first few nodes of a tree are a tree too.
Tree = Sequence[Node]


def likeliest(children: Callable[[Path], Mapping[int, float]], levels: int) -> Iterator[Node]:
    """All nodes down to this level, likeliest first, and of equals the shallowest.

    `children` gives the tokens that may follow a path, each with its chance if the path is accepted. It is asked about
    a node only once the next node is wanted.
    """
    waiting: list[tuple[float, int, Path]] = []
    node = Node((), 1.0)
    while True:
        path, chance = node
        if len(path) < levels:
            for token, given_parent in children(path).items():
                heapq.heappush(waiting, (-chance * given_parent, len(path), (*path, token)))
        if not waiting:
            return
        negated, _, path = heapq.heappop(waiting)
        yield (node := Node(path, -negated))


def as_draft(tree: Tree) -> Draft:
    """Depth first, likeliest child first: the likeliest path then comes first, and its KV need not move."""
    ranks: dict[Path, tuple[int, ...]] = {(): ()}
    for rank, node in enumerate(tree):
        ranks[node.path] = (*ranks[node.path[:-1]], rank)
    paths = sorted((node.path for node in tree), key=ranks.__getitem__)
    is_chain = not paths or len(paths[-1]) == len(paths)
    return Draft([path[-1] for path in paths], parents=None if is_chain else parents_of(paths))


def parents_of(paths: Sequence[Path]) -> list[int]:
    """The index of each path's parent, or -1 for the root."""
    places = {path: place for place, path in enumerate(paths)} | {(): -1}
    return [places[path[:-1]] for path in paths]
