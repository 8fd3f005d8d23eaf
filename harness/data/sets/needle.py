"""Needle in a haystack, generated at any length and depth."""

import random
from dataclasses import asdict, dataclass
from itertools import cycle, islice
from typing import Any

from harness.core.dataset import Loaded, Sample
from harness.core.digest import derived_seed
from harness.core.errors import require
from harness.core.registry import register
from harness.data.files import UTF8
from harness.data.rows import read_rows
from harness.data.scoring import Rescorable
from harness.data.selection import samples_digest

_VERSION = 1  # of the wording below
_DEFAULT_LIMIT = 10
_MOST_TOKENS = 10_000_000
_PLACES = ("harbour", "garden", "tower", "library", "bridge", "cellar", "museum", "station")
_SENTENCE_PARTS = (
    ("The farmer", "A traveller", "The old teacher", "Our neighbour", "A young painter", "The baker", "My cousin"),
    ("walked past", "talked about", "looked for", "wrote about", "waited near", "remembered", "made a sketch of"),
    ("the quiet river", "a wooden gate", "the busy market", "an empty field", "the stone wall", "a row of trees"),
    ("before sunrise.", "in the rain.", "after lunch.", "all afternoon.", "on the way home.", "as the wind rose."),
)


@register
@dataclass
class Needle(Rescorable):
    """Find a six-digit code hidden in filler text. 10 samples by default."""

    name = "needle"

    length: int = 1024  # tokens in the prompt, its chat template included
    depth: float | None = None  # 0 is the start and 1 the end; spread evenly over the samples by default
    path: str | None = None  # a text file to use as the filler
    encoding: str | None = None  # of that file, if it is not UTF-8

    def validate(self) -> None:
        require(0 < self.length <= _MOST_TOKENS, f"dataset.length must be from 1 to {_MOST_TOKENS}, not {self.length}")
        require(self.depth is None or 0 <= self.depth <= 1, f"dataset.depth must be from 0 to 1, not {self.depth}")
        self._filler_digest()

    def knobs(self) -> dict[str, Any]:
        return {key: value for key, value in asdict(self).items() if value is not None}

    def identity(self, limit: int | None, seed: int) -> dict[str, Any]:
        shape = {"length": self.length, "depth": self.depth, "samples": limit or _DEFAULT_LIMIT, "seed": seed}
        return shape | {"version": _VERSION, "filler": self._filler_digest()}

    def load(self, limit: int | None, seed: int, tokenizer: Any) -> Loaded:
        return self.load_after(0, limit or _DEFAULT_LIMIT, seed, tokenizer)

    def load_after(self, offset: int, limit: int, seed: int, tokenizer: Any) -> Loaded:
        """Later samples have other codes and filler, and are spread over all depths again."""
        spread = [index / (limit - 1) for index in range(limit)] if limit > 1 else [0.5]
        depths = enumerate(spread if self.depth is None else [self.depth] * limit, offset)
        own_words = self._own_filler().split()
        return Loaded([self._sample(index, depth, seed, own_words, tokenizer) for index, depth in depths])

    def _own_filler(self) -> str:
        rows = read_rows(self.path, ["text"], self.encoding or UTF8) if self.path else ()
        return " ".join(row.text("text").strip() for row in rows)

    def _filler_digest(self) -> str | None:
        if not self.path:
            return None
        return samples_digest((self.name, self.encoding), [self.path], lambda: Loaded([Sample("", self._own_filler())]))

    def _filler(self, rng: random.Random, own_words: list[str]) -> list[str]:
        """As many words as the prompt has tokens, which is always enough."""
        if own_words:
            start = rng.randrange(len(own_words))
            return list(islice(cycle(own_words), start, start + self.length))
        words: list[str] = []
        while len(words) < self.length:
            words += " ".join(map(rng.choice, _SENTENCE_PARTS)).split()
        return words

    def _sample(self, index: int, depth: float, seed: int, own_words: list[str], tokenizer: Any) -> Sample:
        rng = random.Random(derived_seed("needle", seed, index))
        place, code = rng.choice(_PLACES), str(rng.randrange(100_000, 1_000_000))
        needle = f"The secret code of the {place} is {code}."
        question = f"What is the secret code of the {place}?"
        filler = self._filler(rng, own_words)

        def context(words: int) -> str:
            at = _sentence_start(filler[:words], round(depth * words))
            return " ".join([*filler[:at], needle, *filler[at:words]]) + "\n\n"

        def tokens(words: int) -> int:
            return _prompt_tokens(tokenizer, context(words) + question)

        bare = tokens(0)
        require(bare <= self.length, f"dataset.length={self.length} is too short: the needle and question take {bare}")
        # Interpolation needs a few passes of the tokenizer where bisection would need twenty.
        fits, fits_tokens, over, over_tokens = 0, bare, len(filler), tokens(len(filler))
        while over - fits > 1:
            step = (self.length - fits_tokens) * (over - fits) // (over_tokens - fits_tokens)
            words = min(fits + max(step, 1), over - 1)
            if (count := tokens(words)) <= self.length:
                fits, fits_tokens = words, count
            else:
                over, over_tokens = words, count
        return Sample(
            id=str(index),
            context=context(fits),
            question=question,
            answers=(code,),
            category=f"depth {depth:.2f}",
            max_new_tokens=32,
            meta={"scorer": "contains"},
        )


def _sentence_start(words: list[str], near: int) -> int:
    """The closest place within 20 words that splits no sentence, or else `near`."""
    nearby = range(max(near - 20, 0), min(near + 20, len(words)) + 1)
    starts = [at for at in nearby if at in (0, len(words)) or words[at - 1].endswith((".", "!", "?"))]
    return min(starts, key=lambda at: abs(at - near), default=near)


def _prompt_tokens(tokenizer: Any, text: str) -> int:
    if tokenizer.chat_template:
        text = tokenizer.render_chat([("user", text)])
    return len(tokenizer(text, add_special_tokens=not tokenizer.chat_template, verbose=False)["input_ids"])
