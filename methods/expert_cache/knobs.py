"""The expert cache's knobs. docs/methods/expert_cache.md explains each."""

from dataclasses import asdict, dataclass, fields, replace
from pathlib import Path
from typing import Any, ClassVar, Self

from harness.core.digest import file_digest
from harness.core.method import Method, Seam, Timing
from harness.core.workload import Workload
from methods.expert_cache.stride import Stride

STRIDE_KNOBS = tuple(field.name for field in fields(Stride))
PREDICTOR_KNOBS = ("predictor_model_path", *STRIDE_KNOBS)
_PREFETCH_KNOBS = (
    "chunk_prefetch",
    "demand_first",
    "promote_hit_in_prefetch",
    "max_prefetch_layer_distance",
    "limit_layer_0_num_predict",
    *PREDICTOR_KNOBS,
)


@dataclass
class Knobs(Method):
    """What `ExpertCache` is set by. The rest of the package reads this class, and is started by that one."""

    name: ClassVar[str] = "expert_cache"
    seams: ClassVar = frozenset({Seam.WEIGHTS})
    aliases: ClassVar = ("cache_rate",)
    commands: ClassVar = {"train-predictor": "methods.expert_cache.training.command:train_predictor"}
    self_check: ClassVar = {"cache_rate": 0.25}

    mode: str = "live"  # live, replay, or accelerate: whole layers offloaded, at equal memory
    cache_rate: float = 0.5
    cache_policy: str = "lru"
    per_layer_cache: bool = True
    link_gbps: float | None = None  # throttles the copies
    expert_bits: int | None = None  # 8 or 4: lossy
    cache_trace_path: str | None = None  # recorded by the sweep itself by default

    num_predict_expert_per_layer: int | None = None  # the router's k by default; 0 turns prefetch off
    early_preempt: bool | None = None  # on if prefetching
    reorder_experts: bool | None = None  # on if prefetching
    chunk_prefetch: bool = True
    demand_first: bool = True
    promote_hit_in_prefetch: bool = True
    cache_only: bool | None = None  # copies never overlap computation; see `for_workload`
    max_prefetch_layer_distance: int | None = None
    limit_layer_0_num_predict: int = -1

    predictor_model_path: str | None = None  # from `harness train-predictor`; the model's own routers by default
    predict_input_mode: str | None = None  # this and the next five are a trained predictor's own by default
    predictor_type: str | None = None
    layer_predict_interval: int | None = None
    layer_predict_max_window: int | None = None
    limit_layer_0_window: int | None = None
    layer_predict_use_last_output: bool | None = None

    trace_event: bool = False
    module_trace_event: bool = False

    @property
    def trace_file(self) -> Path | None:
        return None if self.cache_trace_path is None else Path(self.cache_trace_path).expanduser()

    @property
    def predictor_file(self) -> Path | None:
        return None if self.predictor_model_path is None else Path(self.predictor_model_path).expanduser()

    @property
    def reads_routing_log(self) -> bool:
        """Whether the trace is another tool's, which holds no predictions, sizes or times."""
        return self.trace_file is not None and self.trace_file.suffix.lower() != ".safetensors"

    @property
    def prefetches(self) -> bool:
        return self.num_predict_expert_per_layer != 0 and not self.reads_routing_log

    @property
    def overlaps(self) -> bool:
        return not self.cache_only and (self.prefetches or bool(self.early_preempt))

    @property
    def seconds_per_byte(self) -> float:
        return 8e-9 / self.link_gbps if self.link_gbps else 0.0

    def given(self, names: tuple[str, ...]) -> dict[str, Any]:
        return {name: value for name in names if (value := getattr(self, name)) is not None}

    def stride(self) -> Stride:
        """That of the router predictor where nothing is prefetched, so that one trace serves both kinds of point."""
        if not self.prefetches:
            return Stride()
        if self.predictor_file is None:
            return Stride(**self.given(STRIDE_KNOBS))
        from methods.expert_cache.stored import read_header

        return Stride(**read_header(self.predictor_file, "predictor")["stride"])

    def with_switches(self) -> Self:
        """With the two switches whose default depends on prefetch set."""
        unset: dict[str, Any] = dict.fromkeys(("early_preempt", "reorder_experts"), self.prefetches)
        return replace(self, **unset | self.given(tuple(unset)))

    def for_workload(self, workload: Workload) -> Self:
        """Where all cores compute and a copy is only more work for them, a copier thread would just fight them."""
        if self.cache_only is not None or self.stand_in_labels():
            return self
        return replace(self, cache_only=workload.device == "cpu" and not workload.threads and not self.link_gbps)

    def knobs(self) -> dict[str, Any]:
        if self.mode == "accelerate":
            return self.given(("mode", "cache_rate", "link_gbps"))
        values = asdict(self.with_switches()) | asdict(self.stride())
        if not self.prefetches:
            values |= dict.fromkeys(_PREFETCH_KNOBS) | {"num_predict_expert_per_layer": 0}
            values["cache_only"] = self.cache_only if self.early_preempt else True
        if self.stand_in_labels():
            values |= dict.fromkeys(PREDICTOR_KNOBS)
        return {name: value for name, value in values.items() if value is not None}

    def identity(self) -> dict[str, Any]:
        values = self.knobs()
        files = {"predictor_model_path": self.predictor_file, "cache_trace_path": self.trace_file}
        return values | {name: file_digest(path) for name, path in files.items() if path and name in values}

    def setup_label(self) -> str:
        """A short name for a plot's legend."""
        if self.mode == "accelerate":
            return self.mode
        knobs = self.with_switches()
        parts = {
            self.cache_policy: True,
            "pooled": not self.per_layer_cache,
            "prefetch": self.prefetches,
            "chunk": self.prefetches and self.chunk_prefetch,
            "preempt": knobs.early_preempt,
            "reorder": knobs.reorder_experts,
        }
        return "+".join(part for part, on in parts.items() if on)

    @property
    def lossless(self) -> bool:
        return self.expert_bits is None

    @property
    def timing(self) -> Timing:
        return "modelled" if self.mode == "replay" else "emulated" if self.link_gbps else "measured"

    @property
    def carries_state(self) -> bool:
        return self.mode != "accelerate"
