"""The default policy. It predicts every arm's tokens and time for this very round, and plays the best ratio."""

from collections.abc import Mapping, Sequence
from itertools import accumulate
from operator import mul

import numpy as np

from harness.engine import Row
from methods.banditspec.arms import Arm
from methods.banditspec.drafters.base import Drafter, FreeDrafter
from methods.banditspec.drafters.indexes import Guess
from methods.banditspec.policies.acceptance import DepthRates, GuessRates
from methods.banditspec.policies.base import Policy, Round, room
from methods.banditspec.policies.costs import DraftCost, VerifyCost

# What verifying one more token may be worth, in accepted tokens. Each price gives a plan with an arm for each row.
_PRICES = np.array([0.01, 0.03, 0.06, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5, 0.6, 0.75, 0.9])
_HORIZON = 64  # the most rounds over which catching up is expected to pay off


class Informed(Policy):
    def __init__(
        self, arms: Sequence[Arm], drafters: Mapping[str, Drafter], timed: bool, remember: bool, quota: int | None
    ) -> None:
        self._arms = sorted(arms, key=lambda arm: arm.length)  # of equals, the shortest is played
        self._timed, self._remember, self._quota = timed, remember, quota
        self._free = {name: drafter for name, drafter in drafters.items() if isinstance(drafter, FreeDrafter)}
        self._paid = {name: drafter for name, drafter in drafters.items() if name not in self._free}
        self._longest = {arm.drafter: arm.length for arm in self._arms}
        self._forget()

    def _forget(self) -> None:
        self._guess_rates = {name: GuessRates() for name in self._free}
        self._depth_rates = {name: DepthRates() for name in self._paid}
        self._draft_costs = {name: DraftCost() for name in self._paid}
        self._verify_cost = VerifyCost()
        self._rounds = 0

    def begin(self, rows: Sequence[Row]) -> None:
        if not self._remember:
            self._forget()
        self._verify_cost.begin()
        for cost in self._draft_costs.values():
            cost.begin()
        for rates in self._guess_rates.values():
            rates.begin()

    def choose(self, rows: Sequence[Row]) -> list[Arm]:
        self._guesses: dict[tuple[str, int], list[Guess]] = {
            (name, row.index): drafter.guesses(row, min(self._longest[name], room(row)))
            for name, drafter in self._free.items()
            for row in rows
        }
        self._backlogs = {name: drafter.backlog(rows) for name, drafter in self._paid.items()}
        drafted, gains = np.array([self._prospects(row) for row in rows]).transpose(2, 0, 1)
        plans = self._plans(drafted, gains)
        each_row = np.arange(len(rows))
        verified = len(rows) + drafted[each_row, plans].sum(axis=1)
        worth = len(rows) + gains[each_row, plans].sum(axis=1)
        if self._timed:
            worth /= self._verify_cost.relative(verified) + self._drafting(rows)[plans[:, 0]]
        if self._quota is not None:
            worth[verified > max(self._quota, verified.min())] = 0
        return [self._arms[arm] for arm in plans[worth.argmax()]]

    def learn(self, played: Round) -> None:
        self._rounds += 1
        verdicts = played.verdicts
        self._verify_cost.learn(sum(verdict.drafted + 1 for verdict in verdicts), played.verify_s)
        for verdict in verdicts:
            for name, rates in self._guess_rates.items():
                rates.learn(verdict.row.index, self._guesses[name, verdict.row.index], verdict.committed)
        name, steps = played.arms[0].drafter, max(verdict.drafted for verdict in verdicts)
        if name in self._paid and steps:
            passes = played.draft_s / self._verify_cost.last_s()
            self._draft_costs[name].learn(steps, self._backlogs[name], len(verdicts), passes)
            for verdict in verdicts:
                self._depth_rates[name].learn(verdict.drafted, verdict.accepted)

    def _prospects(self, row: Row) -> list[tuple[int, float]]:
        """For each arm: the tokens that it would draft, and how many of them should be accepted."""
        chances = {n: rates.chances(row.index, self._guesses[n, row.index]) for n, rates in self._guess_rates.items()}
        for name, rates in self._depth_rates.items():
            chances[name] = rates.chances(min(self._longest[name], room(row)), self._rounds)
        expected = {name: [0.0, *accumulate(accumulate(each, mul))] for name, each in chances.items()}
        prospects = []
        for arm in self._arms:
            gains = expected.get(arm.drafter, [0.0])
            drafted = min(arm.length, len(gains) - 1)
            prospects.append((drafted, gains[drafted]))
        return prospects

    def _plans(self, drafted: np.ndarray, gains: np.ndarray) -> np.ndarray:
        """[plans, rows] of arms: each arm for all rows, then mixes of the free arms. A network serves all or none."""
        plans = np.arange(len(self._arms))[:, None].repeat(len(gains), axis=1)
        mixable = np.flatnonzero([arm.drafter not in self._paid for arm in self._arms])
        if len(gains) == 1 or not len(mixable):
            return plans
        profits = gains[:, mixable] - _PRICES[:, None, None] * drafted[:, mixable]
        return np.concatenate([plans, mixable[profits.argmax(axis=2)]])

    def _drafting(self, rows: Sequence[Row]) -> np.ndarray:
        """Each arm's draft time, in passes of the model."""
        times = np.zeros(len(self._arms))
        most_room = max(map(room, rows))
        for index, arm in enumerate(self._arms):
            if cost := self._draft_costs.get(arm.drafter):
                rounds_left = min(max(most_room / (arm.length + 1), 1), _HORIZON)
                catching_up = cost.catching_up(self._backlogs[arm.drafter], len(rows))
                times[index] = cost.step() * min(arm.length, most_room) + catching_up / rounds_left
        return times
