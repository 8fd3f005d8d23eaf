"""The live side: each round, the policy picks arms, the quota trims them, and the drafters draft."""

from collections.abc import Callable, Mapping, Sequence

from harness.engine import Batch, Draft, Pass, Proposer, Row, Verdict
from methods.banditspec.arms import Arm
from methods.banditspec.drafters.base import Drafter
from methods.banditspec.policies.base import Policy, Round, room
from methods.banditspec.policies.quota import Quota
from methods.banditspec.runtime.ledger import Ledger


class Speculator(Proposer):
    def __init__(
        self,
        arms: Sequence[Arm],
        drafters: Mapping[str, Drafter],
        new_policy: Callable[[], Policy],
        new_quota: Callable[[], Quota] | None,
    ) -> None:
        self._arms, self._drafters = arms, drafters
        self._new_policy, self._new_quota = new_policy, new_quota
        self._batch: Batch | None = None
        self.reset()

    def reset(self) -> None:
        self._policy = self._new_policy()

    def prepare(self, batch: Batch) -> None:
        self._batch = batch
        self._ledgers = [Ledger() for _ in batch.rows]
        self._quota = self._new_quota() if self._new_quota else None
        self._policy.begin(batch.rows)
        for drafter in self._drafters.values():
            drafter.begin(batch)

    def after_pass(self, current: Pass) -> None:
        if self._batch is not None and current.store is self._batch.store:
            for drafter in self._drafters.values():
                drafter.after_pass(current)

    def propose(self, batch: Batch, rows: Sequence[Row]) -> Sequence[Draft]:
        self._played = self._policy.choose(rows)
        chosen = list(zip(rows, self._played, strict=True))
        lengths = {
            row.index: self._drafters[arm.drafter].offer(row, min(arm.length, room(row))) if arm.length else 0
            for row, arm in chosen
        }
        if self._quota is not None:
            lengths = self._quota.share(lengths)
        drafts: dict[Row, Draft] = {}
        for name, drafter in self._drafters.items():
            if served := [row for row, arm in chosen if arm.drafter == name and lengths[row.index]]:
                drafts.update(zip(served, drafter.draft(served, [lengths[row.index] for row in served]), strict=True))
        return [drafts.get(row, Draft()) for row in rows]

    def observe(self, batch: Batch, verdicts: Sequence[Verdict], draft_s: float, verify_s: float) -> None:
        self._policy.learn(Round(self._played, verdicts, draft_s, verify_s))
        if self._quota is not None:
            self._quota.learn({verdict.row.index: len(verdict.committed) for verdict in verdicts})
        for arm, verdict in zip(self._played, verdicts, strict=True):
            self._ledgers[verdict.row.index].add(arm, verdict, draft_s, verify_s)

    def retire(self, batch: Batch, row: Row) -> None:
        if batch.load is not None:
            for drafter in self._drafters.values():
                drafter.retire(row)

    def finish(self, batch: Batch) -> None:
        for row, ledger in zip(batch.rows, self._ledgers, strict=True):
            ledger.report(row, self._arms, self._drafters)
        self._batch = None
        for drafter in self._drafters.values():
            drafter.end()
