"""SnapKV's knobs and their checks."""

from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass
from fractions import Fraction
from typing import TYPE_CHECKING, Any, ClassVar

from harness.core.errors import require, require_choice
from harness.core.method import Method, Seam
from harness.core.models import ModelFacts
from harness.core.registry import register
from harness.core.workload import Workload

if TYPE_CHECKING:
    from harness.engine import Runtime
    from harness.runner.job import Job

_DEFAULT_CAPACITY = 2048
_UNUSED_BY = {
    "vote": {"sinks"},
    "random": {"sinks", "kernel_size", "pooling"},
    "recent": {"window_size", "kernel_size", "pooling", "selection"},
}
_PER_LAYER: dict[str, tuple[str, Callable[[Any], bool]]] = {
    "max_capacity_prompt": ("a whole number above 0", lambda value: type(value) is int and value > 0),
    "kept_fraction": ("above 0 and at most 1", lambda value: type(value) in (int, float) and 0 < value <= 1),
    "window_size": ("a whole number above 0", lambda value: type(value) is int and value > 0),
    "kernel_size": ("an odd number above 0", lambda value: type(value) is int and value > 0 and value % 2 == 1),
}


def at_layer(knob: Any, layer: int) -> Any:
    return knob[layer] if isinstance(knob, list) else knob


@register
@dataclass
class SnapKV(Method):
    """After prefill, each head keeps the KV entries that the prompt's last tokens vote for (arXiv 2404.14469)."""

    name: ClassVar[str] = "snapkv"
    seams: ClassVar[frozenset[Seam]] = frozenset({Seam.KEEP})
    self_check: ClassVar[Mapping[str, Any]] = {"kept_fraction": 1.0}

    # The first four are a number or a list with one for each layer, a union that OmegaConf cannot type.
    max_capacity_prompt: Any = None  # entries that a head keeps, the window included
    kept_fraction: Any = None  # in its place: the share of the entries to keep
    window_size: Any = 32
    kernel_size: Any = 5
    pooling: str = "avgpool"
    selection: str = "kv_head"
    sees_question: bool = True  # if not, the context is compressed before the question is appended
    policy: str = "vote"  # or a control: recent, random
    sinks: int = 4  # leading entries that policy=recent keeps

    def validate(self, workload: Workload, model: ModelFacts | None, others: tuple[Method, ...]) -> None:
        require_choice("snapkv.policy", self.policy, _UNUSED_BY)
        require_choice("snapkv.pooling", self.pooling, ("avgpool", "maxpool"))
        require_choice("snapkv.selection", self.selection, ("kv_head", "query_head"))
        require(self.sinks >= 0, f"snapkv.sinks must be 0 or more, not {self.sinks}")
        require(
            self.max_capacity_prompt is None or self.kept_fraction is None,
            "give snapkv.max_capacity_prompt or snapkv.kept_fraction, not both",
        )
        knobs = self.knobs()
        given = {name: knobs[name] for name in _PER_LAYER if name in knobs}
        lengths = {name: len(knob) for name, knob in given.items() if isinstance(knob, list)}
        layers = (model and model.layers) or max([1, *lengths.values()])
        for name, length in lengths.items():
            require(length == layers, f"snapkv.{name} lists {length} values for {layers} layers")
        for layer in range(layers):
            values = {name: at_layer(knob, layer) for name, knob in given.items()}
            for name, value in values.items():
                wanted, is_valid = _PER_LAYER[name]
                require(is_valid(value), f"snapkv.{name} must be {wanted}, not {value!r}")
            if capacity := values.get("max_capacity_prompt"):
                name, least = ("sinks", self.sinks) if "sinks" in knobs else ("window_size", values["window_size"])
                require(capacity > least, f"snapkv.max_capacity_prompt={capacity} must exceed snapkv.{name}={least}")

    def knobs(self) -> dict[str, Any]:
        knobs = asdict(self) | {"max_capacity_prompt": self._capacity}
        unused = _UNUSED_BY[self.policy] | {"kept_fraction" if self.kept_fraction is None else "max_capacity_prompt"}
        return {name: value for name, value in knobs.items() if name not in unused}

    def budget(self, layer: int, length: int) -> int:
        """The entries that each head of this layer may keep, out of `length`."""
        if self.kept_fraction is None:
            return at_layer(self._capacity, layer)
        # As typed, not as a float: 0.29 of 100 is 29.
        return max(int(length * Fraction(str(at_layer(self.kept_fraction, layer)))), 1)

    @property
    def _capacity(self) -> Any:
        return _DEFAULT_CAPACITY if self.max_capacity_prompt is None else self.max_capacity_prompt

    def start(self, job: "Job") -> "Runtime":
        from methods.snapkv.runtime import SnapKVKeeper

        return SnapKVKeeper(self, job.engine.layers)
