"""Replays a production trace: its times, its lengths and its shared prefixes, with made-up tokens."""

import random
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from functools import cache
from itertools import takewhile
from typing import Any

from harness.core.dataset import Dataset, Loaded, Sample
from harness.core.digest import derived_seed, digest
from harness.core.errors import require
from harness.core.registry import register
from harness.data.sets.trace_files import Entry, read_trace

_DEFAULT_LIMIT = 1000
_MOST_TOKENS = 200_000_000  # of all prompts together, which are held in memory
_WORD = re.compile("[Ġ▁][a-z]{2,}")  # a whole word, as byte-level and SentencePiece vocabularies spell it
_FEWEST_WORDS = 200


@register
@dataclass
class Trace(Dataset):
    """A Mooncake, BurstGPT or Azure trace, replayed at its own times. The first 1,000 requests; not scored."""

    name = "trace"
    has_arrivals = True

    path: str | None = None  # This is the trace's file, whose columns tell its kind.
    time_scale: float = 1.0  # Times are multiplied by this, so 0.5 doubles the request rate.
    prompt_scale: float = 1.0  # The lengths of prompts and of their shared blocks are multiplied by this.
    output_scale: float = 1.0  # The lengths of outputs are multiplied by this.
    block_tokens: int = 512  # Each of Mooncake's `hash_ids` stands for this many tokens.
    # A request is skipped if its prompt and output, once scaled, have more tokens than this. By default, one that
    # overruns the model's context is an error.
    max_tokens: int | None = None

    def validate(self) -> None:
        require(self.path, "dataset=trace needs dataset.path=FILE")
        for key in ("time_scale", "prompt_scale", "output_scale"):
            scale = getattr(self, key)
            require(0 < scale <= 1e6, f"dataset.{key} must be above 0 and at most 1e6, not {scale}")
        require(self.block_tokens >= 1, f"dataset.block_tokens must be at least 1, not {self.block_tokens}")
        most = self.max_tokens
        require(most is None or most >= 3, f"dataset.max_tokens must be at least 3, not {most}")

    def knobs(self) -> dict[str, Any]:
        return {
            key: value for key, value in asdict(self).items() if key.endswith("_scale") or value != getattr(Trace, key)
        }

    def identity(self, limit: int | None, seed: int) -> dict[str, Any]:
        entries, _ = self._entries(limit)
        return asdict(self) | {"path": None, "entries": digest(entries)}

    def load(self, limit: int | None, seed: int, tokenizer: Any) -> Loaded:
        entries, skipped = self._entries(limit)
        words, leading = _words(tokenizer), tuple(tokenizer("").input_ids[:1])
        block_tokens = max(round(self.block_tokens * self.prompt_scale), 1)
        sharers = Counter(name for entry in entries for name in entry.blocks)

        @cache
        def block(name: int) -> list[int]:
            return random.Random(derived_seed(seed, "block", name)).choices(words, k=block_tokens)

        samples = []
        for index, entry in enumerate(entries):
            length, new_tokens = self._lengths(entry)
            prompt = [token for name in entry.blocks for token in block(name)][:length]
            prompt += random.Random(derived_seed(seed, "request", index)).choices(words, k=length - len(prompt))
            prompt[: len(leading)] = leading
            shared = sum(takewhile(bool, (sharers[name] > 1 for name in entry.blocks)))
            samples.append(
                Sample(
                    str(index),
                    "",
                    chat=False,
                    category=entry.category,
                    max_new_tokens=new_tokens,
                    min_new_tokens=new_tokens,
                    token_ids=tuple(prompt),
                    meta={"arrival_s": entry.time_s * self.time_scale, "context_length": shared * block_tokens},
                )
            )
        return Loaded(samples, {"skipped_rows": skipped})

    def _lengths(self, entry: Entry) -> tuple[int, int]:
        """Of the prompt, which has a token besides any that starts every prompt, and of the output."""
        prompt, output = entry.prompt_tokens * self.prompt_scale, entry.output_tokens * self.output_scale
        return max(round(prompt), 2), max(round(output), 1)

    def _fits(self, entry: Entry) -> bool:
        return self.max_tokens is None or sum(self._lengths(entry)) <= self.max_tokens

    def _entries(self, limit: int | None) -> tuple[list[Entry], int]:
        entries, skipped = read_trace(self.path or "", limit or _DEFAULT_LIMIT, self.block_tokens, self._fits)
        tokens = sum(entry.prompt_tokens for entry in entries) * self.prompt_scale
        require(
            tokens <= _MOST_TOKENS,
            f"the trace's prompts have {tokens:,.0f} tokens, and the most is {_MOST_TOKENS:,}: "
            "lower limit or dataset.prompt_scale",
        )
        return entries, skipped


def _words(tokenizer: Any) -> Sequence[int]:
    """Whole words, since a server that takes only text reads those back as the same tokens."""
    vocabulary, special = tokenizer.get_vocab(), set(tokenizer.added_tokens_decoder)
    words = sorted(token for spelling, token in vocabulary.items() if _WORD.fullmatch(spelling))
    return words if len(words) >= _FEWEST_WORDS else sorted(set(vocabulary.values()) - special)
