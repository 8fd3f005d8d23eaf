"""BanditSpec (Hou et al., ICML 2025, arXiv 2505.15141): a bandit picks each round's drafter and draft length."""

from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Any, ClassVar

from harness.core.errors import require, require_choice
from harness.core.method import Method, Seam
from harness.core.models import ModelFacts
from harness.core.registry import register
from harness.core.workload import Workload
from methods.banditspec.arms import LONGEST_DRAFT, Arm, parse_arms
from methods.banditspec.drafters import sources

if TYPE_CHECKING:
    from harness.engine import Runtime
    from harness.runner.job import Job

_POLICIES = ("informed", "ucb", "exp3", "fixed")
_REWARDS = ("accepted", "throughput")
_FROM_QUOTA = -1
_RELEASED_GAMMA = 4
_RELEASED_QUOTA = 156
_NETWORKS = ("model", "eagle")
_FREE_LENGTHS = (1, 2, 3, 5, 7, 11, 15)
# The first knob of each says where the drafter is.
_KNOBS_OF_DRAFTER = {
    "corpus": ("corpus", "corpus_column"),
    "model": ("draft_model", "draft_revision"),
    "eagle": ("eagle_head", "eagle_revision"),
}


@register
@dataclass
class BanditSpec(Method):
    """Lossless speculative decoding that picks its own drafter and draft length."""

    name = "banditspec"
    seams = frozenset({Seam.PROPOSE})
    commands: ClassVar = {"train-drafter": "methods.banditspec.training.command:train_drafter"}
    self_check: ClassVar = {"policy": "ucb", "arms": ["suffix", "lookup", "none"]}

    policy: str = "informed"
    arms: list[str] | None = None  # by default they follow from the policy and the drafters given
    gamma: int = _RELEASED_GAMMA  # the length of an arm that names none; -1 takes it from the quota
    reward: str | None = None  # throughput for informed; accepted for ucb and exp3
    delta: float = 0.05  # ucb's confidence parameter
    remember: bool = True  # informed keeps what it has learnt from one request to the next
    all_quota: int | None = None  # the most tokens verified in a round, over the whole batch
    exploration_weight: float = 6.0  # in choosing the rows that get the quota's spare tokens
    max_ngram: int = 3  # the longest match that lookup tries
    corpus: str | None = None
    corpus_column: str = "text"
    draft_model: str | None = None
    draft_revision: str | None = None
    eagle_head: str | None = None
    eagle_revision: str | None = None

    @property
    def arm_set(self) -> list[Arm]:
        return parse_arms(self._spellings, _RELEASED_GAMMA if self.gamma_from_quota else self.gamma)

    @property
    def drafters(self) -> list[str]:
        return list(dict.fromkeys(arm.drafter for arm in self.arm_set if arm.length))

    @property
    def gamma_from_quota(self) -> bool:
        return self.gamma == _FROM_QUOTA

    @property
    def quota(self) -> int | None:
        return _RELEASED_QUOTA if self.all_quota is None and self.gamma_from_quota else self.all_quota

    @property
    def reward_in_force(self) -> str:
        return self.reward or ("throughput" if self.policy == "informed" else "accepted")

    @property
    def lossless(self) -> bool:
        return True

    @property
    def carries_state(self) -> bool:
        return self.policy == "informed" and self.remember

    @property
    def _spellings(self) -> list[str]:
        if self.arms is not None:
            return self.arms
        given = [drafter for drafter, knobs in _KNOBS_OF_DRAFTER.items() if getattr(self, knobs[0])]
        if self.policy == "fixed":
            return given or ["suffix"]
        if self.policy != "informed":
            return ["none", "lookup", "suffix", *given]
        free = [f"{name}:{length}" for name in ("suffix", *given) if name not in _NETWORKS for length in _FREE_LENGTHS]
        return ["none", *free, *(f"{name}:1-{_RELEASED_GAMMA}" for name in given if name in _NETWORKS)]

    def validate(self, workload: Workload, model: ModelFacts | None, others: tuple[Method, ...]) -> None:
        require_choice("banditspec.policy", self.policy, _POLICIES)
        require_choice("banditspec.reward", self.reward_in_force, _REWARDS)
        for knob, valid, wanted in (
            ("gamma", _FROM_QUOTA <= self.gamma <= LONGEST_DRAFT, f"from -1 to {LONGEST_DRAFT}"),
            ("delta", 0 < self.delta < 1, "above 0 and below 1"),
            ("exploration_weight", self.exploration_weight >= 0, "0 or more"),
            ("max_ngram", 1 <= self.max_ngram <= 16, "from 1 to 16"),
            ("all_quota", self.all_quota is None or self.all_quota >= 1, "1 or more"),
        ):
            require(valid, f"banditspec.{knob} must be {wanted}, not {getattr(self, knob)}")
        arms = self.arm_set
        require(arms, "banditspec.arms is empty")
        require(
            self.policy != "fixed" or len(arms) == 1,
            f"banditspec.policy=fixed plays one arm, not {len(arms)}: name it, as in banditspec.arms=[{arms[-1]}]",
        )
        require(
            self.gamma == _RELEASED_GAMMA or self.gamma_from_quota or "gamma" in self.knobs(),
            f"banditspec.gamma={self.gamma} has no effect, since every arm has its own length: "
            f"give one without, as in banditspec.arms=[none,suffix]",
        )
        for drafter in set(self.drafters) & set(_KNOBS_OF_DRAFTER):
            knob = _KNOBS_OF_DRAFTER[drafter][0]
            require(getattr(self, knob), f"the {drafter} drafter needs banditspec.{knob}")
        if model is not None:
            sources.check(self, model)

    def knobs(self) -> dict[str, Any]:
        unlengthed = parse_arms(self._spellings, 0) != parse_arms(self._spellings, 1)
        applies = {
            "gamma": unlengthed or self.gamma_from_quota,
            "reward": self.policy != "fixed",
            "delta": self.policy == "ucb",
            "remember": self.policy == "informed",
            "exploration_weight": self.quota is not None,
            "max_ngram": "lookup" in self.drafters,
        }
        applies |= {knob: name in self.drafters for name, knobs in _KNOBS_OF_DRAFTER.items() for knob in knobs}
        in_force = {"arms": list(map(str, self.arm_set)), "reward": self.reward_in_force, "all_quota": self.quota}
        values = asdict(self) | in_force
        return {knob: value for knob, value in values.items() if value is not None and applies.get(knob, True)}

    def identity(self) -> dict[str, Any]:
        named = {knob for knobs in _KNOBS_OF_DRAFTER.values() for knob in knobs} | {"gamma"}
        knobs = {knob: value for knob, value in self.knobs().items() if knob not in named}
        return knobs | {"gamma_from_quota": self.gamma_from_quota, "sources": sources.identities(self)}

    def start(self, job: "Job") -> "Runtime":
        from methods.banditspec.runtime.assembly import assemble

        return assemble(self, job.engine)
