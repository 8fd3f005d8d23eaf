"""What is reported for a row: its rounds as played, and every fixed arm's rounds in hindsight."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from harness.engine import Row, Verdict
from methods.banditspec.arms import Arm
from methods.banditspec.drafters.base import Drafter


@dataclass
class Ledger:
    plays: Counter[Arm] = field(default_factory=Counter)
    drafted: int = 0
    accepted: int = 0
    draft_s: float = 0.0
    verify_s: float = 0.0

    def add(self, arm: Arm, verdict: Verdict, draft_s: float, verify_s: float) -> None:
        self.plays[arm] += 1
        self.drafted += verdict.drafted
        self.accepted += min(verdict.accepted, len(verdict.committed))
        self.draft_s += draft_s
        self.verify_s += verify_s

    def report(self, row: Row, arms: Sequence[Arm], drafters: Mapping[str, Drafter]) -> None:
        rounds, tokens = self.plays.total(), len(row.output) - 1  # the first token comes from prefill
        row.mark_active(self.drafted > 0)
        row.figures["rounds"] = rounds
        row.figures |= {f"plays_{str(arm).replace(':', '_')}": self.plays[arm] for arm in arms}
        if not rounds:
            return
        row.ratios["mean_accepted_tokens"] = tokens, rounds
        row.ratios["verified_tokens"] = self.drafted + rounds, rounds
        row.ratios["draft_ms"] = self.draft_s * 1e3, rounds
        row.ratios["verify_ms"] = self.verify_s * 1e3, rounds
        if self.drafted:
            row.ratios["acceptance_rate"] = self.accepted, self.drafted
        if len(arms) > 1 and (fixed := fixed_rounds(row, arms, drafters)):
            for label, pick in (("best", min), ("worst", max)):
                arm = pick(fixed, key=fixed.__getitem__)
                row.figures[f"{label}_arm"] = str(arm)
                row.ratios[f"{label}_arm_accepted_tokens"] = tokens, fixed[arm]
            row.figures["regret_rounds"] = rounds - min(fixed.values())


def fixed_rounds(row: Row, arms: Sequence[Arm], drafters: Mapping[str, Drafter]) -> dict[Arm, int] | None:
    """The rounds in which each arm alone would have written the row's output. None unless known for all."""
    runs = {}
    for name, drafter in drafters.items():
        replayed = drafter.replay(row, max(arm.length for arm in arms if arm.drafter == name))
        if replayed is None:
            return None
        runs[name] = replayed
    tokens = len(row.output) - 1
    return {arm: _rounds(runs[arm.drafter], arm.length) if arm.length else tokens for arm in arms}


def _rounds(runs: Sequence[int], length: int) -> int:
    rounds = done = 0
    while done < len(runs):
        rounds, done = rounds + 1, done + min(runs[done], length) + 1
    return rounds
