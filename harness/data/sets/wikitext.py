"""WikiText-2's raw test text (Merity et al., 2016), for perplexity through a method's own cache."""

import random
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from harness.core.dataset import Loaded, Sample
from harness.core.errors import require
from harness.core.registry import register
from harness.data.files import UTF8, format_suffix, opened
from harness.data.published import Groups, OnHub, Source

_PLAIN_TEXT = (".raw", ".tokens", ".txt")


@register
@dataclass
class WikiText(OnHub):
    """Perplexity: each window's first tokens are the prompt, and the rest are decoded one by one and scored."""

    name = "wikitext"
    repo = "Salesforce/wikitext"
    forces_output = True

    context_tokens: int = 1024  # This many tokens of each window are the prompt.
    scored_tokens: int = 256  # This many follow them, and are scored.

    def validate(self) -> None:
        for key in ("context_tokens", "scored_tokens"):
            require(getattr(self, key) >= 1, f"dataset.{key} must be at least 1, not {getattr(self, key)}")
        super().validate()

    def sources(self) -> list[Source]:
        return [Source("wikitext-2-raw-v1/test-00000-of-00001.parquet", ("wiki.test.raw", "test"))]

    def groups(self, files: list[Path], skipped: Counter[str]) -> Groups:
        """The whole text as one sample, which `load` cuts up once it has a tokenizer."""
        if format_suffix(files[0]) in _PLAIN_TEXT:
            with opened(files[0], encoding=self.encoding or UTF8) as file:
                lines = list(file)
        else:
            lines = [row.text("text", empty=True) for row in self.rows(files[0], ["text"])]
        # The hub's rows have an empty text where the authors' file has a line of one space.
        text = "".join((line.rstrip("\r\n") if line.strip() else " ") + "\n" for line in lines)
        yield [Sample("text", text)]

    def identity(self, limit: int | None, seed: int) -> dict[str, Any]:
        windows = {"context_tokens": self.context_tokens, "scored_tokens": self.scored_tokens, "shuffle": self.shuffle}
        return super().identity(1, seed) | windows

    def load(self, limit: int | None, seed: int, tokenizer: Any) -> Loaded:
        whole = super().load(1, seed, tokenizer)
        tokens = tokenizer(whole.samples[0].question, add_special_tokens=False, verbose=False).input_ids
        lead = [token for token in tokenizer("a").input_ids[:1] if token == tokenizer.bos_token_id]
        size = self.context_tokens + self.scored_tokens
        starts = list(range(0, len(tokens) - size + 1, size))
        require(starts, f"the text has {len(tokens)} tokens, and dataset.context_tokens + scored_tokens is {size}")
        if self.shuffle:
            random.Random(seed).shuffle(starts)
        windows = [self._window(start, lead, tokens[start : start + size]) for start in starts[:limit]]
        return Loaded(windows, whole.figures)

    def _window(self, start: int, lead: list[int], tokens: list[int]) -> Sample:
        prompt = (*lead, *tokens[: self.context_tokens])
        return Sample(
            id=str(start),
            question="",
            chat=False,
            max_new_tokens=self.scored_tokens,
            token_ids=prompt,
            continuation=tuple(tokens[self.context_tokens :]),
            meta={"context_length": len(prompt) - 1},
        )
