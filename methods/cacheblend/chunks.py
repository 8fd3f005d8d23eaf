"""Finds the documents in a tokenised context."""

import re
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from functools import cache
from itertools import accumulate
from typing import Any


class Chunker:
    def __init__(self, tokenizer: Any, separator: str, chunk_size: int) -> None:
        self._tokenizer, self._chunk_size = tokenizer, chunk_size
        self._separator = re.compile(re.escape(separator))
        self._lead = tokenizer.encode("a", add_special_tokens=False)
        self._text_of = cache(self._decode)

    def __call__(self, tokens: Sequence[int], opening: int) -> list[range]:
        """Where the chunks are. The first `opening` tokens are a document apart, and separators are in no chunk."""
        texts = [self._text_of(token) for token in tokens[opening:]]
        starts = list(accumulate(map(len, texts), initial=0))
        documents, start = [range(opening)], opening
        for found in self._separator.finditer("".join(texts)):
            documents.append(range(start, opening + bisect_right(starts, found.start()) - 1))
            start = opening + bisect_left(starts, found.end())
        documents.append(range(start, len(tokens)))
        size = self._chunk_size
        return [each[first : first + size] for each in documents for first in range(0, len(each), size)]

    def _decode(self, token: int) -> str:
        """After another token, since some tokenizers drop a leading space."""
        lead, both = (self._tokenizer.decode(ids) for ids in (self._lead, [*self._lead, token]))
        return both.removeprefix(lead)
