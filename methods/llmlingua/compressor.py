"""Text in, fewer words out."""

import string
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from transformers import AutoModelForTokenClassification, AutoTokenizer

from harness.core.pretrained.files import ModelFiles
from harness.engine import Engine

_WINDOW = 510  # the encoder's 512 positions, less its two special tokens
_BATCH = 16  # windows in one pass
_KEEP = 1  # the label


@dataclass
class _Word:
    pieces: list[str]
    probabilities: list[float]
    ends_line: bool


class Compressor:
    """`engine` gives the device, the dtype and the tokenizer in whose tokens the rate is counted."""

    def __init__(self, model: str, rate: float, force_tokens: Sequence[str], engine: Engine) -> None:
        folder = ModelFiles(model).download_weights()
        self._tokenizer, self._served_tokenizer = AutoTokenizer.from_pretrained(folder), engine.source.tokenizer
        self._encoder = AutoModelForTokenClassification.from_pretrained(folder, dtype=engine.dtype)
        self._encoder.to(engine.device.torch).eval()
        self._rate, self._forced = rate, set(force_tokens)

    def __call__(self, text: str) -> str:
        encoded = self._tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        pieces, offsets = encoded.tokens(), encoded.offset_mapping
        if not pieces:
            return text
        next_starts = [*(start for start, _ in offsets[1:]), len(text)]
        ends_line = ["\n" in text[stop:start] for (_, stop), start in zip(offsets, next_starts, strict=True)]
        starts_word = self._word_starts(pieces, encoded.word_ids())
        windows = list(_windows(pieces, starts_word))
        parts = []
        for window, probabilities in zip(windows, self._probabilities(encoded.input_ids, windows), strict=True):
            words: list[_Word] = []
            for index, probability in zip(window, probabilities, strict=False):
                if starts_word[index] or not words:
                    words.append(_Word([], [], False))
                words[-1].pieces.append(pieces[index])
                words[-1].probabilities.append(probability)
                words[-1].ends_line = ends_line[index]
            parts.append(self._written(words, self._kept(words)))
        return "".join(part if part.endswith("\n") else f"{part} " for part in parts if part).removesuffix(" ")

    def _word_starts(self, pieces: list[str], word_ids: list[int]) -> list[bool]:
        """SentencePiece takes a word's punctuation for a part of it, and LLMLingua-2 does not."""
        earlier = [-1, *word_ids]
        return [
            word != last or piece in string.punctuation
            for piece, word, last in zip(pieces, word_ids, earlier, strict=False)
        ]

    @torch.inference_mode()
    def _probabilities(self, ids: list[int], windows: list[range]) -> Iterator[list[float]]:
        """For each window, that of keeping each of its pieces. Those of special tokens and padding follow."""
        first, last = self._tokenizer.cls_token_id, self._tokenizer.sep_token_id
        for start in range(0, len(windows), _BATCH):
            rows = [[first, *ids[each.start : each.stop], last] for each in windows[start : start + _BATCH]]
            inputs = self._tokenizer.pad({"input_ids": rows}, return_tensors="pt").to(self._encoder.device)
            yield from self._encoder(**inputs).logits.float().softmax(dim=-1)[:, 1:, _KEEP].tolist()

    def _kept(self, words: list[_Word]) -> list[bool]:
        """Each window has its own threshold, at the percentile that the authors' code takes."""
        texts = [self._text([word]) for word in words]
        scores = np.array([np.mean(word.probabilities) for word in words])
        forced = np.array([text in self._forced for text in texts])
        lengths = [max(len(ids), 1) for ids in self._served_tokenizer(texts, add_special_tokens=False).input_ids]
        percentile = min(int(100 * (1 - self._rate) + 1), 100)
        threshold = np.percentile(np.repeat(np.where(forced, 1.0, scores), lengths), percentile)
        return ((scores > threshold) | forced).tolist()

    def _written(self, words: list[_Word], kept: list[bool]) -> str:
        lines: list[list[_Word]] = [[]]
        for word, stays in zip(words, kept, strict=True):
            if stays:
                lines[-1].append(word)
            if word.ends_line and "\n" in self._forced:
                lines.append([])
        return "\n".join(map(self._text, lines))

    def _text(self, words: list[_Word]) -> str:
        pieces = [piece for word in words for piece in word.pieces if piece != self._tokenizer.unk_token]
        return self._tokenizer.convert_tokens_to_string(pieces)


def _windows(pieces: list[str], starts_word: list[bool]) -> Iterator[range]:
    """Each ends with its last full stop or, if it has none, with its last whole word."""
    start = 0
    while len(pieces) - start > _WINDOW:
        stops = range(start + _WINDOW, start, -1)
        after_word = next((stop for stop in stops if starts_word[stop]), stops[0])
        stop = next((stop for stop in stops if pieces[stop - 1] == "."), after_word)
        yield range(start, stop)
        start = stop
    yield range(start, len(pieces))
