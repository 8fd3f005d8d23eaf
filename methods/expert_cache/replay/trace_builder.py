"""Gathers a trace as it comes, in compact arrays."""

from array import array
from collections.abc import Sequence
from typing import Any

import numpy as np
import orjson

from methods.expert_cache.counts import STAGES
from methods.expert_cache.geometry import Geometry
from methods.expert_cache.replay.trace import Trace

_STORED_TYPES = {
    "batches": "int32",
    "stages": "uint8",
    "counts": "int32",
    "experts": "uint16",
    "tokens": "int32",
    "run_s": "float32",
    "lead_s": "float32",
    "guess_at": "int32",
    "guess_scores": "float16",
    "guess_s": "float32",
}


class TraceBuilder:
    def __init__(self) -> None:
        self._columns: dict[str, array[Any]] = {
            name: array("f" if kind.startswith("float") else "i") for name, kind in _STORED_TYPES.items()
        }
        self._batched_passes = 0

    def begin_pass(self, stage: str) -> None:
        self._columns["stages"].append(STAGES.index(stage))

    def layer(self, experts: Sequence[int], lead_s: float, run_s: Sequence[float], tokens: Sequence[int] = ()) -> None:
        """Without `tokens`, one token chose each expert."""
        self._columns["tokens"].extend(tokens or [1] * len(experts))
        self._columns["counts"].append(len(experts))
        self._columns["experts"].extend(experts)
        self._columns["lead_s"].append(lead_s)
        self._columns["run_s"].extend(run_s)

    def guess(self, moment: int, layer: int, scores: Sequence[float], seconds: float) -> None:
        self._columns["guess_at"].extend((len(self._columns["stages"]) - 1, moment, layer))
        self._columns["guess_scores"].extend(scores)
        self._columns["guess_s"].append(seconds)

    def end_pass(self, tail_s: float) -> None:
        self._columns["lead_s"].append(tail_s)

    def end_batch(self, rows: int) -> None:
        passes = len(self._columns["stages"])
        self._columns["batches"].extend((passes - self._batched_passes, rows))
        self._batched_passes = passes

    def build(
        self, geometry: Geometry, labels: dict[str, str], records: Sequence[object], copy_s_per_byte: float | None
    ) -> Trace:
        arrays = {name: np.asarray(self._columns[name], dtype=kind) for name, kind in _STORED_TYPES.items()}
        widths = {"counts": geometry.layers, "lead_s": geometry.layers + 1, "guess_scores": geometry.experts}
        for name, width in (widths | {"batches": 2, "guess_at": 3}).items():
            arrays[name] = arrays[name].reshape(-1, width)
        arrays["records"] = np.frombuffer(orjson.dumps(records), dtype=np.uint8)
        return Trace(geometry, labels, arrays, copy_s_per_byte)
