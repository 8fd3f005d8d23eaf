"""What a policy is asked, and what it is told."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from methods.banditspec.arms import Arm

if TYPE_CHECKING:
    from harness.engine import Row, Verdict


@dataclass(frozen=True)
class Round:
    arms: Sequence[Arm]  # as played, one for each verdict
    verdicts: Sequence["Verdict"]
    draft_s: float
    verify_s: float


class Policy:
    def begin(self, rows: Sequence["Row"]) -> None:
        """A new batch starts."""

    def choose(self, rows: Sequence["Row"]) -> list[Arm]:
        """An arm for each unfinished row."""
        raise NotImplementedError

    def learn(self, played: Round) -> None:
        """What became of the last choice."""


def room(row: "Row") -> int:
    """The most drafts that fit before the row's length limit, beside the model's own token."""
    return row.request.max_new_tokens - len(row.output) - 1
