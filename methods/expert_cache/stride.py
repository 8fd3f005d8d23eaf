"""Which layer predicts which, and at what moment of a pass."""


def stride_plan(layers: int, interval: int, window: int, first_window: int, nearest: int = 0) -> dict[int, range]:
    """Each source's target layers: those still uncovered, from `nearest` layers ahead to the end of its window."""
    plan, covered = {}, 0
    for source in range(0, layers, interval):
        targets = range(max(covered, source + nearest), min(source + (window if source else first_window), layers))
        if targets:
            plan[source], covered = targets, targets.stop
    return plan


def on_entry(layer: int) -> int:
    """The moment at which a layer's block begins. That of the layer after the last is the end of the blocks."""
    return 2 * layer


def on_routing(layer: int) -> int:
    return 2 * layer + 1
