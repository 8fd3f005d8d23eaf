"""Builds a point's back end from its keys, and refuses what that back end cannot do."""

from dataclasses import asdict
from typing import Any

from harness.core.backend_config import BACKENDS, BackendConfig, Transformers
from harness.core.errors import UserError, require
from harness.core.method import Method, Seam
from harness.core.models import ModelConfig
from harness.core.point import Point
from harness.core.workload import LOAD_KEYS, Workload
from harness.plan.config import build

_NEAREST_FLAGS = {
    "llamacpp": {
        Seam.WEIGHTS: "backend.args='--n-cpu-moe N'",
        Seam.CONTEXT: "backend.args=--cache-prompt",
        Seam.TRANSPORT: "backend.args='--cache-type-k q8_0 --cache-type-v q8_0'",
        Seam.FORMAT: "backend.args='--cache-type-k q8_0 --cache-type-v q8_0'",
        Seam.KEEP: "backend.args='--context-shift --keep N'",
        Seam.PROPOSE: "backend.args='--spec-type ngram-simple'",
    },
    "openai": {
        Seam.WEIGHTS: "the server's --cpu-offload-gb",
        Seam.CONTEXT: "backend.prefix_cache=true",
        Seam.TRANSPORT: "the server's --kv-cache-dtype",
        Seam.FORMAT: "the server's --kv-cache-dtype",
        Seam.KEEP: "the server's --kv-cache-dtype",
        Seam.PROPOSE: "vLLM's --speculative-config, or SGLang's --speculative-algorithm",
    },
}
_SERVER_MODEL_KEYS = ("random_weights", "overrides", "adapter")


class WrongBackend(UserError):
    """The point is valid, but not on this back end."""


def build_backend(values: dict[str, Any]) -> BackendConfig:
    backend = build(BACKENDS[values["name"]], {key: values[key] for key in values if key != "name"}, "backend.")
    for each in (backend, backend.for_baseline()):
        each.validate()
    return backend


def backend_section(backend: BackendConfig) -> dict[str, Any]:
    return {"name": backend.name, **asdict(backend)}


def require_backend_can_run(backend: BackendConfig, methods: tuple[Method, ...], workload: Workload) -> None:
    if methods and not backend.is_engine:
        flags = _NEAREST_FLAGS.get(backend.name, {})
        nearest = next((flag for seam, flag in flags.items() if seam in methods[0].seams), None)
        hint = f"the nearest there is {nearest}" if nearest else "methods run on backend=harness"
        raise WrongBackend(f"backend={backend.name} does not have {methods[0].name}: {hint}")
    if isinstance(backend, Transformers) and workload.under_load:
        raise WrongBackend("backend=transformers runs fixed batches only: give batch_size and arrivals=batches")


def require_server_can_load(backend: BackendConfig, model: ModelConfig) -> None:
    """A server reads its own weights, so these keys would only mislabel the point."""
    if "dtype" in backend.unused_keys:
        for key in _SERVER_MODEL_KEYS:
            require(not getattr(model, key, None), f"backend={backend.name} cannot apply model.{key}: leave it out")


def drop_unused_keys(workload: Workload, backend: BackendConfig) -> None:
    on_this_machine = {"device": "cpu", "dtype": "float32"}  # where the tokenizer runs
    for key in backend.unused_keys:
        setattr(workload, key, on_this_machine.get(key, getattr(Workload, key)))


def keys_in_force(workload: Workload, backend: BackendConfig) -> dict[str, Any]:
    """The workload without the keys that cannot act. Fixed batches have no key of load."""
    idle = {*backend.unused_keys, *(key for key in ("offset", *LOAD_KEYS) if getattr(workload, key) is None)}
    idle |= {"batch_size"} if workload.under_load else {"arrivals"}
    idle |= {"cuda_graphs"} if workload.device == "cpu" else set()
    idle |= {"burstiness"} if workload.request_rate is None else set()
    return {key: value for key, value in vars(workload).items() if key not in idle}


def backend_columns(point: Point) -> dict[str, Any]:
    """A point that tests a server's own settings bears the server's name as its method."""
    backend = point.backend
    found = {"backend": backend.name} | {f"backend.{key}": value for key, value in backend.knobs().items()}
    found |= {f"slo.{key}": limit for key, limit in point.slo.limits.items()}
    if not backend.is_engine and point.id != point.baseline_id:
        found |= {"method": backend.name, "lossless": False}
    return found
