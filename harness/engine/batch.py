"""The state of the requests being generated together."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from random import Random
from typing import TYPE_CHECKING, Any

from harness.core.dataset import Scalar
from harness.core.request import Request
from harness.engine.kv import KVStore
from harness.engine.sampling import Sampling
from harness.engine.seams import Transport

if TYPE_CHECKING:
    from harness.engine.core import Engine


class Row:
    def __init__(self, index: int, request: Request, reusable: int, tokenizer: Any) -> None:
        self.index = index  # in the batch and in its store
        self.request = request
        self.reusable = reusable  # the most leading tokens whose KV may come from elsewhere
        self.pending: Sequence[int] = request.prompt  # what prefill has to compute
        self.pending_positions: Sequence[int] | None = None
        self.output: list[int] = []
        self.finish_reason: str | None = None
        self.random = Random(request.seed)  # for sampling alone
        self.kv_bytes = 0
        self.first_token_s = self.last_token_s = 0.0  # from the start of the batch
        self.active: bool | None = None
        self.figures: dict[str, Scalar] = {}
        self.ratios: dict[str, tuple[float, float]] = {}
        self._tokenizer = tokenizer

    def skip(self, count: int) -> None:
        """The store now holds the next `count` tokens of the prompt."""
        self.pending = self.pending[count:]

    def set_pending(self, tokens: Sequence[int], positions: Sequence[int]) -> None:
        """Prefill these tokens, at these positions. Decoding follows the last."""
        self.pending, self.pending_positions = tokens, positions

    def mark_active(self, acted: bool) -> None:
        """A row is active if every method acted on it."""
        self.active = acted and self.active is not False

    def commit(self, tokens: Sequence[int]) -> Sequence[int]:
        """Appends tokens until the row ends, and returns those that it took."""
        request, start = self.request, len(self.output)
        for token in tokens:
            self.output.append(token)
            if token in request.end_ids and (token != request.newline_id or self.text.strip()):
                self.finish_reason = "eos"
            elif request.stop and len(self.output) >= request.min_new_tokens and self._decode()[1]:
                self.finish_reason = "stop"
            elif len(self.output) >= request.max_new_tokens:
                self.finish_reason = "length"
            if self.finish_reason:
                break
        return self.output[start:]

    @property
    def text(self) -> str:
        return self._decode()[0]

    def _decode(self) -> tuple[str, bool]:
        """The output up to any stop text, and whether there was one. Leading whitespace never stops a row."""
        text = self._tokenizer.decode(self.output, skip_special_tokens=True, clean_up_tokenization_spaces=False)
        begins = len(text) - len(text.lstrip()) + 1
        stops = [found for stop in self.request.stop if (found := text.find(stop, begins)) >= 0]
        return text[: min(stops, default=None)], bool(stops)


@dataclass
class Batch:
    engine: "Engine"
    store: KVStore
    rows: list[Row]
    sampling: Sampling
    transport: Transport | None = None
    modelled_s: float = 0.0  # counted on the clock, though not really spent
    prepare_s: float = 0.0
    peak_memory_bytes: int = 0
    _started_s: float = field(init=False)

    def start_clock(self) -> None:
        self._started_s = self.engine.device.now()

    def elapsed(self) -> float:
        """The one clock: synchronised seconds since the batch began."""
        return self.engine.device.now() - self._started_s + self.modelled_s
