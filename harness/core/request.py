"""What a back end is asked for, and what it answers."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from harness.core.dataset import Sample, Scalar


@dataclass(frozen=True)
class Request:
    """A tokenised prompt, and the rules that end its output."""

    prompt: Sequence[int]
    max_new_tokens: int
    context_length: int = 0  # leading tokens that other requests may share; less than the prompt's length
    min_new_tokens: int = 0
    end_ids: frozenset[int] = frozenset()
    stop: tuple[str, ...] = ()
    seed: int = 0
    truncated: bool = False
    sample: Sample | None = None
    newline_id: int | None = None  # one of `end_ids`, which ends no output that is still only whitespace


@dataclass
class Completion:
    """One request's output. Times are seconds from the start of the call that made it. None means not measured."""

    request: Request
    output_ids: list[int]
    text: str
    finish_reason: str | None  # eos, stop or length
    first_token_s: float
    last_token_s: float
    prepare_s: float | None = None  # this request's share of the work done before the clock started
    kv_bytes: int | None = None
    peak_memory_bytes: int | None = None
    active: bool | None = None  # whether every method acted on it
    figures: dict[str, Scalar] = field(default_factory=dict)
    ratios: dict[str, tuple[float, float]] = field(default_factory=dict)
