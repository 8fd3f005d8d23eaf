"""One request to a server: from the bytes of its answer to the chunks of its transcript."""

from collections.abc import Callable
from dataclasses import dataclass

import orjson

from harness.backends.servers.connection import Connection, Json, Response
from harness.backends.servers.transcript import Chunk, StreamError, Transcript

ReadChunk = Callable[[Json], Chunk]
_LONGEST_EVENT_BYTES = 64 << 20  # vLLM's first event repeats the whole prompt
_LONGEST_REFUSAL_BYTES = 1 << 16


@dataclass(eq=False)
class Exchange:
    """Times are seconds from the start of the run."""

    transcript: Transcript
    message: bytes
    read_chunk: ReadChunk
    connection: Connection | None = None
    due_s: float = 0.0  # when it had arrived and a client was free
    sent_s: float | None = None
    ended_s: float = 0.0
    error: str | None = None
    saw_last_event: bool = False

    def take(self, response: Response, now_s: float) -> bool:
        """Whether the answer is over. Raises StreamError if it is unusable."""
        is_stream = response.status == 200 and b"application/json" not in response.headers.get(b"content-type", b"")
        if is_stream:
            self._take_events(response, now_s)
        elif response.is_complete or len(response.unread) > _LONGEST_REFUSAL_BYTES:
            what = (
                "the server did not stream" if response.status == 200 else f"HTTP {response.status} {response.reason}"
            )
            raise StreamError(f"{what}: {_message(response.unread)}".rstrip(": "))
        if self.transcript.abandoned or response.is_complete:
            return True
        if response.broken_by and not self.saw_last_event:
            chunks = len(self.transcript.chunk_times_s)
            raise StreamError(f"the connection broke after {chunks} chunks: {response.broken_by}")
        return bool(response.broken_by)

    def _take_events(self, response: Response, now_s: float) -> None:
        """Server-sent events. Lines other than data, such as keep-alive comments, are left out."""
        *lines, response.unread = response.unread.split(b"\n")
        if len(response.unread) > _LONGEST_EVENT_BYTES:
            raise StreamError("the server's answer is not an event stream")
        for line in lines:
            if line.startswith(b"data:") and (event := line[5:].strip()) and not self.transcript.abandoned:
                if event == b"[DONE]":
                    self.saw_last_event = True
                else:
                    self._add(event, now_s)

    def _add(self, event: bytes, now_s: float) -> None:
        try:
            values = orjson.loads(event)
            if values.get("error") or values.get("object") == "error":
                raise StreamError(f"the server reported an error: {_message(event)}")
            self.transcript.add(self.read_chunk(values), now_s)
        except (ValueError, LookupError, TypeError, AttributeError):
            raise StreamError(f"the server sent an event that is no completion: {_message(event)}") from None


def _message(answer: bytes) -> str:
    """Servers wrap the message of an error in several ways."""
    try:
        found = orjson.loads(answer)
    except ValueError:
        return answer.decode(errors="replace")
    for key in ("error", "detail", "message"):
        found = found.get(key, found) if isinstance(found, dict) else found
    return str(found)
