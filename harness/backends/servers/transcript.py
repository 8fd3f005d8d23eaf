"""From the chunks of one streamed answer to its completion, or to the reason why it cannot count."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from harness.core.request import Completion, Request

Decode = Callable[[Sequence[int]], str]
_SPARE_CHUNKS = 4  # a server may finish a character, or flush its text, after the last token


class StreamError(Exception):
    """The answer is unusable. The message becomes the sample's error."""


@dataclass(slots=True)
class Chunk:
    """One event of a stream, in no server's own words. None means that it does not say."""

    text: str = ""
    token_ids: Sequence[int] = ()
    generated: int | None = None  # output tokens so far
    finish_reason: str | None = None  # eos or length
    prompt_tokens: int | None = None
    cached_tokens: int | None = None
    timings: dict[str, Any] | None = None  # llama-server's own


def forces_length(request: Request) -> bool:
    return not request.end_ids or request.min_new_tokens >= request.max_new_tokens


def client_may_stop(request: Request) -> bool:
    """A server's `stop` would also end an output at leading whitespace, so the client applies these rules."""
    return bool(request.stop) or request.newline_id in request.end_ids


class Transcript:
    """Tokens are counted from ids or from the server's usage, never from chunks: one chunk may hold several."""

    def __init__(self, request: Request) -> None:
        self.request = request
        self.chunk_times_s: list[float] = []  # of the chunks that held output
        self.abandoned = False  # the output has ended, but the server would go on
        self._text = ""
        self._ids: list[int] = []
        self._token_times_s: list[float] = []
        self._counted_throughout = True
        self._our_reason: str | None = None
        self._server_reason: str | None = None
        self._finished_s = 0.0
        self._prompt_tokens: int | None = None
        self._cached_tokens: int | None = None
        self._timings: dict[str, Any] = {}

    def add(self, chunk: Chunk, now_s: float) -> None:
        self._note_reports(chunk, now_s)
        count = len(self._token_times_s)
        added = len(chunk.token_ids) if chunk.generated is None else chunk.generated - count
        if added > self.request.max_new_tokens + _SPARE_CHUNKS:
            raise StreamError(f"the server went on past the limit of {self.request.max_new_tokens} tokens")
        if not self._counted_throughout and not chunk.text:
            self._token_times_s += [now_s] * added  # the usage, which tells how many but not when
        elif added > 0 and self._our_reason:
            self.abandoned = True
        elif added > 0 or chunk.text:
            self._add_output(chunk, added, now_s)

    def _note_reports(self, chunk: Chunk, now_s: float) -> None:
        if chunk.finish_reason and not self._server_reason:
            self._server_reason, self._finished_s = chunk.finish_reason, now_s
        if chunk.prompt_tokens is not None:
            self._prompt_tokens = chunk.prompt_tokens
        if chunk.cached_tokens is not None:
            self._cached_tokens = chunk.cached_tokens
        self._timings = chunk.timings or self._timings

    def _add_output(self, chunk: Chunk, added: int, now_s: float) -> None:
        request = self.request
        self._text += chunk.text
        self._ids += chunk.token_ids
        self._token_times_s += [now_s] * added
        self.chunk_times_s.append(now_s)
        if len(self.chunk_times_s) > request.max_new_tokens + _SPARE_CHUNKS:
            raise StreamError(f"the server went on past the limit of {request.max_new_tokens} tokens")
        if chunk.generated is None and not chunk.token_ids and not self._our_reason:
            self._counted_throughout = False
        if self._counted_throughout and not self._our_reason:
            last_token = chunk.token_ids[-1] if chunk.token_ids else request.newline_id if chunk.text == "\n" else None
            self._our_reason = request.finish_reason(len(self._token_times_s), last_token, lambda: self._text)
            at_newline = self._our_reason == "eos" and last_token == request.newline_id
            self.abandoned = self._our_reason == "stop" or at_newline

    def completion(self, decode: Decode, sent_s: float) -> Completion:
        request, count = self.request, len(self._token_times_s)
        self._check(count)
        ids = self._ids if len(self._ids) == count else None
        whole = self._text if ids is None else decode(ids)
        text = request.before_stop(whole)
        if not self._counted_throughout and request.newline_id in request.end_ids:
            text = text[: len(text) - len(text.lstrip())] + text.lstrip().partition("\n")[0]
        first_s, last_s, token_times_s = self._times(count)
        completion = Completion(
            request,
            ids,
            text,
            self._our_reason or ("stop" if text != whole else self._server_reason),
            first_s,
            last_s,
            arrival_s=request.arrival_s,
            token_times_s=token_times_s,
            token_count=count,
        )
        # Only a server that says how long the prefill took shows how long the request waited in its own queue.
        if "prompt_ms" in self._timings:
            completion.started_s = max(sent_s, first_s - self._timings["prompt_ms"] / 1e3)
        completion.ratios["tokens_per_chunk"] = count, max(len(self.chunk_times_s), 1)
        if self._cached_tokens is not None:
            completion.figures["reused_tokens"] = self._cached_tokens
            completion.ratios["reuse_rate"] = self._cached_tokens, len(request.prompt)
        if self._timings.get("draft_n"):
            completion.ratios["acceptance_rate"] = self._timings.get("draft_n_accepted", 0), self._timings["draft_n"]
        return completion

    def _check(self, count: int) -> None:
        request = self.request
        if not (self._server_reason or self.abandoned):
            raise StreamError(f"the stream ended unfinished, after {len(self.chunk_times_s)} chunks")
        if not count:
            raise StreamError("the server reported neither token ids nor usage, so its tokens cannot be counted")
        if self._prompt_tokens not in (None, len(request.prompt)):
            raise StreamError(f"the server read {self._prompt_tokens} prompt tokens, not {len(request.prompt)}")
        if self._server_reason == "length" and count < request.max_new_tokens and not self._our_reason:
            raise StreamError(f"the server cut the output at {count} of {request.max_new_tokens} tokens")
        if count < (fewest := request.max_new_tokens if forces_length(request) else request.min_new_tokens):
            raise StreamError(f"the server ended the output after {count} tokens, though {fewest} were forced")

    def _times(self, count: int) -> tuple[float, float, list[float] | None]:
        """The first token's, the last token's, and each token's if they are known."""
        if self._counted_throughout:
            return self._token_times_s[0], self._token_times_s[-1], self._token_times_s
        # An end token has no text, and shows only in the chunk that gives the reason.
        silent_end = self._server_reason == "eos" and count > len(self.chunk_times_s)
        times = self.chunk_times_s + [self._finished_s] * silent_end
        return times[0], times[-1], times if len(times) == count else None
