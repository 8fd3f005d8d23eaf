"""The load generator: it sends each request when it is due, and times the events that stream back."""

import asyncio
import resource
import time
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import aiohttp
import orjson

from harness.backends.servers.transcript import Chunk, Decode, StreamError, Transcript
from harness.core.collector import collector_paused
from harness.core.request import Completion, Request

Json = dict[str, Any]
_STALLS_BEFORE_GIVING_UP = 3
_KEEP_ALIVE_S = 2.0  # less than the 5 s after which common servers close an idle connection
_SETTLING_TOKENS = 3
_LONGEST_ERROR = 300
_LONGEST_EVENT_BYTES = 64 << 20


@dataclass(frozen=True)
class Endpoint:
    url: str
    read: Callable[[Json], Chunk]
    timeout_s: float  # the longest wait for a token
    key: str = field(default="", repr=False)

    @property
    def headers(self) -> dict[str, str]:
        return {"Content-Type": "application/json"} | ({"Authorization": f"Bearer {self.key}"} if self.key else {})


@dataclass(eq=False)
class _Exchange:
    """One request, from its turn to be sent to its last event."""

    transcript: Transcript
    body: bytes
    due_s: float = 0.0
    sent_s: float | None = None


class Client:
    def __init__(self, endpoint: Endpoint, decode: Decode) -> None:
        self._endpoint, self._decode = endpoint, decode
        self._began = 0.0
        self._last_output_s = 0.0  # of any request
        self._stalls_in_a_row = 0
        self._in_flight: dict[_Exchange, asyncio.Timeout] = {}

    def run(self, requests: Sequence[Request], bodies: Sequence[Json], concurrency: int | None) -> list[Completion]:
        """Encodes before the clock starts and decodes after it stops, so that neither delays another request."""
        exchanges = [_Exchange(Transcript(one), orjson.dumps(body)) for one, body in zip(requests, bodies, strict=True)]
        _allow_more_sockets()
        with collector_paused():
            errors = asyncio.run(self._dispatch(exchanges, concurrency or len(exchanges)))
        _let_server_settle([exchange.transcript for exchange in exchanges])
        return [self._completion(exchange, *ending) for exchange, ending in zip(exchanges, errors, strict=True)]

    def _now(self) -> float:
        return time.perf_counter() - self._began

    async def _dispatch(self, exchanges: list[_Exchange], concurrency: int) -> list[tuple[str | None, float]]:
        """Each exchange's error, if any, and when it ended."""
        freed: asyncio.Queue[float] = asyncio.Queue()
        for _ in range(min(concurrency, len(exchanges))):
            freed.put_nowait(0.0)

        async def send(exchange: _Exchange) -> tuple[str | None, float]:
            error = await self._attempt(session, exchange)
            freed.put_nowait(self._now())
            return error, self._now()

        async with self._session() as session:
            self._began, self._last_output_s = time.perf_counter(), 0.0
            watchdog = asyncio.create_task(self._end_stalled())
            sending = []
            for exchange in exchanges:
                arrival_s = exchange.transcript.request.arrival_s
                while (early_s := arrival_s - self._now()) > 0 and not self._gave_up:
                    await asyncio.sleep(min(early_s, 1.0))
                exchange.due_s = max(arrival_s, await freed.get())
                sending.append(asyncio.create_task(send(exchange)))
            endings = await asyncio.gather(*sending)
            watchdog.cancel()
        return endings

    def _session(self) -> aiohttp.ClientSession:
        async def note_sent(_session: Any, context: Any, _parameters: Any) -> None:
            context.trace_request_ctx["exchange"].sent_s = self._now()

        tracing = aiohttp.TraceConfig()
        tracing.on_request_chunk_sent.append(note_sent)
        # An idle connection holds one of llama-server's few threads. Only a TLS handshake is worth that risk.
        reuse: Json = {"keepalive_timeout": _KEEP_ALIVE_S}
        if not self._endpoint.url.startswith("https"):
            reuse = {"force_close": True}
        return aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, **reuse),
            headers=self._endpoint.headers | {"Accept-Encoding": "identity"},  # a compressor would hold tokens back
            timeout=aiohttp.ClientTimeout(),
            trace_configs=[tracing],
        )

    @property
    def _gave_up(self) -> bool:
        return self._stalls_in_a_row >= _STALLS_BEFORE_GIVING_UP and not self._in_flight

    async def _attempt(self, session: aiohttp.ClientSession, exchange: _Exchange) -> str | None:
        """Never retries: a retry would change the load, and hide what the server did."""
        if self._gave_up:
            return f"not sent: the server stalled on {_STALLS_BEFORE_GIVING_UP} requests in a row"
        try:
            async with asyncio.timeout(None) as self._in_flight[exchange]:
                await self._stream(session, exchange)
        except StreamError as error:
            return str(error)
        except aiohttp.ClientConnectorError as error:
            cause = "connection refused" if isinstance(error.os_error, ConnectionRefusedError) else error.os_error
            return f"cannot connect to {error.host}:{error.port}: {cause}"
        except aiohttp.ClientError as error:
            return f"the connection broke after {len(exchange.transcript.chunk_times_s)} chunks: {error}"
        except TimeoutError:
            self._stalls_in_a_row += 1
            return f"the server stalled: no token came for {self._endpoint.timeout_s:g} s (backend.timeout)"
        finally:
            del self._in_flight[exchange]
        self._stalls_in_a_row = 0
        return None

    async def _stream(self, session: aiohttp.ClientSession, exchange: _Exchange) -> None:
        transcript = exchange.transcript
        async with session.post(
            self._endpoint.url, data=exchange.body, allow_redirects=False, trace_request_ctx={"exchange": exchange}
        ) as response:
            if response.status != 200:
                answer = await response.content.read(1 << 16)
                raise StreamError(f"HTTP {response.status} {response.reason}: {_message(answer)}".rstrip(": "))
            if response.content_type == "application/json":
                raise StreamError(f"the server did not stream: {_message(await response.content.read(1 << 16))}")
            async for events in _events(response):
                now_s = self._now()
                for event in events:
                    if event == b"[DONE]":
                        return
                    transcript.add(self._chunk(event), now_s)
                    if transcript.abandoned:
                        return
                if transcript.chunk_times_s:
                    self._last_output_s = max(self._last_output_s, transcript.chunk_times_s[-1])

    def _chunk(self, event: bytes) -> Chunk:
        try:
            values = orjson.loads(event)
            if values.get("error") or values.get("object") == "error":
                raise StreamError(f"the server reported an error: {_message(event)}")
            return self._endpoint.read(values)
        except (ValueError, LookupError, TypeError, AttributeError):
            raise StreamError(f"the server sent an event that is no completion: {_message(event)}") from None

    async def _end_stalled(self) -> None:
        """A request that has no token yet may be queued, so it waits for as long as others get theirs."""
        timeout_s = self._endpoint.timeout_s
        while True:
            await asyncio.sleep(min(timeout_s / 10, 1.0))
            for exchange, deadline in self._in_flight.items():
                times = exchange.transcript.chunk_times_s
                silent_since = times[-1] if times else max(exchange.due_s, self._last_output_s)
                if self._now() - silent_since > timeout_s and deadline.when() is None:
                    deadline.reschedule(0)

    def _completion(self, exchange: _Exchange, error: str | None, ended_s: float) -> Completion:
        sent_s = exchange.due_s if exchange.sent_s is None else exchange.sent_s
        if error is None:
            try:
                completion = exchange.transcript.completion(self._decode, sent_s)
                completion.dispatch_lag_s = sent_s - exchange.due_s
                return completion
            except StreamError as unusable:
                error = str(unusable)
        if self._endpoint.key:
            error = error.replace(self._endpoint.key, "<key>")  # servers quote the key that they refuse
        return Completion.failed(exchange.transcript.request, " ".join(error.split())[:_LONGEST_ERROR], ended_s)


def ask(url: str, endpoint: Endpoint, body: Json | None = None) -> tuple[int, Json]:
    """An untimed question beside the endpoint: the status and the JSON object. The status is 0 if nothing answers."""

    async def asking() -> tuple[int, bytes]:
        timeout = aiohttp.ClientTimeout(total=min(endpoint.timeout_s, 10))
        async with (
            aiohttp.ClientSession(headers=endpoint.headers, timeout=timeout) as session,
            session.request("GET" if body is None else "POST", url, json=body, allow_redirects=False) as response,
        ):
            return response.status, await response.read()

    try:
        status, answer = asyncio.run(asking())
    except (aiohttp.ClientError, TimeoutError):
        return 0, {}
    with suppress(ValueError, TypeError):
        return status, dict(orjson.loads(answer))
    return status, {}


async def _events(response: aiohttp.ClientResponse) -> AsyncIterator[list[bytes]]:
    """The data of the server-sent events in each read. Comments, which are keep-alive pings, are left out.

    aiohttp's own line reader refuses long lines, and vLLM's first event repeats the whole prompt.
    """
    unfinished = b""
    async for received in response.content.iter_any():
        *lines, unfinished = (unfinished + received).split(b"\n")
        if len(unfinished) > _LONGEST_EVENT_BYTES:
            raise StreamError("the server's answer is not an event stream")
        yield [data for line in lines if line.startswith(b"data:") and (data := line[5:].strip())]


def _message(answer: bytes) -> str:
    """Servers wrap the message of an error in several ways."""
    try:
        found = orjson.loads(answer)
    except ValueError:
        return answer.decode(errors="replace")
    for key in ("error", "detail", "message"):
        found = found.get(key, found) if isinstance(found, dict) else found
    return str(found)


def _allow_more_sockets() -> None:
    """The usual limit of 1,024 open files would refuse requests that the server could take."""
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)


def _let_server_settle(transcripts: list[Transcript]) -> None:
    """A server notices a closed stream a token or two later, and that work must not delay the next batch."""
    times = [each.chunk_times_s for each in transcripts if each.abandoned and len(each.chunk_times_s) > 1]
    time.sleep(_SETTLING_TOKENS * max((each[-1] - each[-2] for each in times), default=0))
