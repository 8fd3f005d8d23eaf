"""Outputs that differ from the baseline's, to read side by side."""

from dataclasses import dataclass
from os.path import commonprefix

from harness.results.pairing import match
from harness.results.runs import Pair
from harness.results.samples import record_key

_SHOWN_FOR_A_POINT = 3
_MOST_CHARACTERS = 1500


@dataclass(frozen=True)
class Difference:
    sample_id: str
    token: int | None
    common: str
    baseline_rest: str
    rest: str
    baseline_score: float | None
    score: float | None

    @property
    def loss(self) -> float:
        return (self.baseline_score or 0) - (self.score or 0)


def differences(pair: Pair) -> list[Difference]:
    """The samples that lost most score, each once."""
    if pair.baseline_samples is None:
        return []
    theirs = {record_key(record): record for record in pair.baseline_samples.records}
    found: dict[str, Difference] = {}
    for record in pair.records:
        equal, token = match(record, pair.baseline_samples)
        if equal is False and record["sample_id"] not in found:
            other = theirs[record_key(record)]
            texts = [other.get("output_text") or "", record.get("output_text") or ""]
            common = commonprefix(texts)  # noqa: RUF071
            before = common if len(common) <= _MOST_CHARACTERS else f"…{common[-_MOST_CHARACTERS:]}"
            baseline_rest, rest = (_shortened(text[len(common) :]) for text in texts)
            found[record["sample_id"]] = Difference(
                record["sample_id"], token, before, baseline_rest, rest, other.get("score"), record.get("score")
            )
    return sorted(found.values(), key=lambda difference: -difference.loss)[:_SHOWN_FOR_A_POINT]


def _shortened(text: str) -> str:
    return text if len(text) <= _MOST_CHARACTERS else f"{text[:_MOST_CHARACTERS]}…"
