"""A point: one resolved configuration."""

from dataclasses import dataclass, field

from harness.core.backend_config import BackendConfig
from harness.core.dataset import Dataset
from harness.core.method import Method
from harness.core.models import ModelConfig
from harness.core.workload import Slo, Workload


@dataclass(frozen=True)
class Point:
    id: str
    baseline_id: str  # the id of the same model and workload with method=none
    model: ModelConfig  # with its revision resolved
    dataset: Dataset
    workload: Workload
    methods: tuple[Method, ...]  # empty for the baseline
    backend: BackendConfig = field(default_factory=BackendConfig)
    slo: Slo = field(default_factory=Slo)
