"""What every data set and scorer provides."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any, ClassVar

Scalar = float | int | str | bool
SCORED_TEXT = "scored_text"  # in a record's reference: the answer, where that is only a part of the output


@dataclass(frozen=True)
class Sample:
    """One request. Its last user turn is `context + question`, joined with nothing between."""

    id: str
    question: str
    context: str = ""  # the reusable part: a document, or few-shot examples
    history: tuple[tuple[str, str], ...] = ()  # earlier (role, text) turns; also reusable
    chat: bool = True  # wrap in the model's chat template
    answers: tuple[str, ...] = ()
    category: str | None = None
    max_new_tokens: int = 128
    min_new_tokens: int = 0  # end tokens are suppressed until this many are out
    stop: tuple[str, ...] = ()  # text that ends the output, once something other than whitespace precedes it
    stop_at_newline_token: bool = False  # the newline token counts as an end token
    token_ids: tuple[int, ...] | None = None  # the exact prompt, used in place of the text
    meta: Mapping[str, Any] = field(default_factory=dict)  # for scorers and methods
    answer_prefix: str = ""  # starts the reply for the model, after the chat template; part of the question
    # For chats with tools. `turn_fields` has, for each turn of the history and then for the question, the keys to lay
    # over its message: `tool_calls`, `tool_call_id`, `name`, or a `role` of "tool" for the last.
    tools: tuple[Mapping[str, Any], ...] = ()
    turn_fields: tuple[Mapping[str, Any], ...] = ()
    continuation: tuple[int, ...] = ()  # tokens that are decoded in place of the model's own, to measure perplexity


@dataclass(frozen=True)
class Loaded:
    """What `Dataset.load` returns."""

    samples: list[Sample]
    figures: dict[str, Scalar] = field(default_factory=dict)  # per-point columns: rows skipped, templates used


@dataclass(frozen=True)
class Scored:
    """What `Dataset.score` returns."""

    score: float | None = None  # 0 to 100
    figures: dict[str, Scalar] = field(default_factory=dict)  # per-sample columns, averaged per point
    reference: dict[str, Any] | None = None  # JSON kept in the record, enough to export or score it again


class Scorer:
    """Subclass and decorate with `harness.register` to offer it as `dataset.scorer`."""

    name: ClassVar[str]

    @classmethod
    def validate(cls) -> None:
        """Raises UserError while planning: for want of a package, say."""

    def __call__(self, output: str, answers: Sequence[str]) -> float:
        """How well the model's `output` matches the sample's `answers`, from 0 to 1."""
        raise NotImplementedError


@dataclass
class Dataset:
    """Subclass as a dataclass whose fields are the `dataset.*` keys, and decorate with `harness.register`."""

    name: ClassVar[str]
    has_arrivals: ClassVar[bool] = False  # whether each sample's `meta["arrival_s"]` says when it is due
    forces_output: ClassVar[bool] = False  # whether its samples have a `continuation`, which only our engine can decode

    def validate(self) -> None:
        """Raises UserError while planning."""

    def knobs(self) -> dict[str, Any]:
        """The keys that apply. They become the columns `dataset.<key>`."""
        return asdict(self)

    def identity(self, limit: int | None, seed: int) -> dict[str, Any]:
        """All that decides the samples and scores that `load` gives with this `limit` and `seed`.

        Return the content of files, or its digest, and not their paths. Planning calls this, so import no torch.
        """
        return self.knobs()

    def load(self, limit: int | None, seed: int, tokenizer: Any) -> Loaded:
        """At most `limit` samples, or the data set's own number if that is None.

        Draw anything random from `seed`. `tokenizer` is the model's own, for data sets that are sized in tokens.
        """
        raise NotImplementedError

    def load_after(self, offset: int, limit: int, seed: int, tokenizer: Any) -> Loaded:
        """The `limit` samples that follow the first `offset`. The other arguments are those of `load`."""
        loaded = self.load(offset + limit, seed, tokenizer)
        return Loaded(loaded.samples[offset:], loaded.figures)

    def score(self, sample: Sample, output: str) -> Scored:
        """Scores `output`, the text that the model gave as its answer to `sample`. By default there is no score."""
        return Scored()
