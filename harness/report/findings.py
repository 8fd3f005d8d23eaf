"""Names the fastest and the smallest setting of a workload within a score loss, and says how sure that is."""

from collections.abc import Callable
from dataclasses import dataclass

from harness.report.view import Workload, size
from harness.results.display import cell, label, number
from harness.results.measures import Row

# Peaks wander by a few percent between equal runs.
_LEAST_PEAK_SAVING = 0.1
_NOTABLE_PREPARATION = 0.05  # as a share of the latency


@dataclass(frozen=True)
class Finding:
    question: str
    answer: str
    detail: str
    point: str | None = None
    doubts: tuple[str, ...] = ()


def findings(workload: Workload, max_loss: float) -> list[Finding]:
    baseline = workload.baseline
    if baseline is None:
        return [Finding("Comparison", "none", "No finished baseline ran on the same hardware.")]
    if len(workload.rows) == 1:
        return [Finding("Comparison", "none", "Only the baseline finished.")]
    eligible = [row for row in workload.rows[1:] if _is_eligible(row, max_loss)]
    found = [
        _fastest(workload, eligible, max_loss),
        _smallest("Smallest KV cache", size, 0, workload, eligible, max_loss),
    ]
    peak = _smallest(
        "Lowest peak memory", lambda row: row.get("peak_memory_bytes"), _LEAST_PEAK_SAVING, workload, eligible, max_loss
    )
    return [*found, peak] if peak.point else found


def _is_eligible(row: Row, max_loss: float) -> bool:
    """Without a score, nothing but equal tokens shows that the quality held."""
    if row.get("active_rate") == 0 or row.get("n_failed"):
        return False
    return row.get("match_rate") == 1 if row.get("score_change") is None else row["score_change"] >= -max_loss


def _fastest(workload: Workload, eligible: list[Row], max_loss: float) -> Finding:
    faster = [row for row in eligible if (row.get("speedup") or 0) > 1]
    if not faster:
        return Finding("Fastest", "baseline", "No setting within the loss was measured to be faster.")
    best = max(faster, key=lambda row: row["speedup"])
    low = best.get("speedup_low")
    rivals = sum((row.get("speedup_high") or 0) >= low for row in faster if row is not best) if low else 0
    doubts = [
        low is None and "Too few samples for an interval.",
        low is not None and low <= 1 and "The interval includes 1: it may be no faster than the baseline.",
        rivals and f"Its interval overlaps that of {rivals} other setting{'s' * (rivals > 1)}.",
        (best.get("prepare_ms") or 0) > _NOTABLE_PREPARATION * (best.get("latency_ms") or 0)
        and f"It leaves out {best['prepare_ms']:,.0f} ms a sample of work done ahead of the request.",
        best["timing"] != "measured" and f"The time is {best['timing']}.",
        best.get("pairing") == "separate"
        and best.get("baseline_drift") is None
        and "Timed apart from its baseline, once: the interval leaves out the machine's drift.",
    ]
    return _finding(
        "Fastest",
        workload,
        best,
        f"Speed-up {cell(best, 'speedup')}",
        max_loss,
        [str(doubt) for doubt in doubts if doubt],
    )


def _smallest(
    question: str,
    measure: Callable[[Row], float | None],
    least_saving: float,
    workload: Workload,
    eligible: list[Row],
    max_loss: float,
) -> Finding:
    whole = measure(workload.rows[0]) or 0
    smaller = [(part, row) for row in eligible if (part := measure(row)) and part < whole * (1 - least_saving)]
    if not smaller:
        return Finding(question, "baseline", "No setting within the loss was measured to be smaller.")
    part, best = min(smaller, key=lambda entry: (entry[0], -(entry[1].get("speedup") or 0)))
    detail = f"{number('_bytes', part)} against {number('_bytes', whole)}, {whole / part:.2f}× smaller"
    return _finding(question, workload, best, detail, max_loss, [])


def _finding(question: str, workload: Workload, row: Row, detail: str, max_loss: float, doubts: list[str]) -> Finding:
    if row.get("score_change") is None:
        quality = "every output equals the baseline's"
    else:
        quality = f"score change {cell(row, 'score_change')}"
        if row.get("score_change_low") is None or row["score_change_low"] < -max_loss:
            doubts = [f"With n = {row['n']}, a loss of more than {max_loss:g} is not ruled out.", *doubts]
    doubts = [*doubts, f"Warning: {row['warnings']}."] if row.get("warnings") else doubts
    return Finding(question, label(row, workload.knobs), f"{detail}; {quality}.", row["point"], tuple(doubts))
