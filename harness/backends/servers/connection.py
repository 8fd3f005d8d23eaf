"""HTTP to a server. It follows no redirect and uses no proxy, so a key goes only to the address that was given.

Streams are read in the event loop's own callbacks. A coroutine for each costs three times as much, and with hundreds
of streams that delays the requests that are due.
"""

import asyncio
import http.client
import ssl
from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any
from urllib.parse import quote, urlsplit

import httptools
import orjson

Json = dict[str, Any]
_LONGEST_QUESTION_S = 10


@dataclass(frozen=True)
class Endpoint:
    url: str
    timeout_s: float  # the longest wait for a token
    key: str = field(default="", repr=False)

    @property
    def address(self) -> str:
        return urlsplit(self.url).netloc

    @property
    def headers(self) -> dict[str, str]:
        plain = {"Content-Type": "application/json", "Accept-Encoding": "identity"}  # a compressor holds tokens back
        return plain | ({"Authorization": f"Bearer {self.key}"} if self.key else {})

    @cached_property
    def _tls(self) -> ssl.SSLContext | None:
        return ssl.create_default_context() if urlsplit(self.url).scheme == "https" else None

    def message(self, body: Json) -> bytes:
        """The whole of a POST request, ready to be written."""
        content = orjson.dumps(body)
        headers = {"Host": self.address, "User-Agent": "harness", **self.headers, "Content-Length": len(content)}
        lines = [f"POST {quote(urlsplit(self.url).path, safe='/%:')} HTTP/1.1"]
        lines += [f"{name}: {value}" for name, value in headers.items()]
        return "\r\n".join([*lines, "", ""]).encode() + content

    async def connect(self) -> "Connection":
        parts = urlsplit(self.url)
        host, port = parts.hostname or "", parts.port or (443 if self._tls else 80)
        async with asyncio.timeout(self.timeout_s):
            return (await asyncio.get_running_loop().create_connection(Connection, host, port, ssl=self._tls))[1]

    def ask(self, url: str, body: Json | None = None) -> tuple[int, Json]:
        """An untimed question to the same server: the status and the JSON object. It is 0 if nothing answers."""
        parts = urlsplit(url)
        kind = http.client.HTTPSConnection if self._tls else http.client.HTTPConnection
        method, content = ("GET", None) if body is None else ("POST", orjson.dumps(body))
        try:
            with closing(kind(self.address, timeout=min(self.timeout_s, _LONGEST_QUESTION_S))) as connection:
                connection.request(method, quote(parts.path, safe="/%:"), content, self.headers)
                response = connection.getresponse()
                status, answer = response.status, response.read(1 << 20)
        except (OSError, http.client.HTTPException):
            return 0, {}
        with suppress(ValueError, TypeError):
            return status, dict(orjson.loads(answer))
        return status, {}


@dataclass(slots=True)
class Response:
    """As much of it as has come."""

    status: int = 0  # until all the headers have come
    reason: str = ""
    headers: dict[bytes, bytes] = field(default_factory=dict)
    unread: bytes = b""  # of the body
    is_complete: bool = False
    broken_by: str | None = None


class Connection(asyncio.Protocol):
    """Carries one request at a time. The methods named on_* are httptools' callbacks."""

    def __init__(self) -> None:
        self.requests_sent = 0
        self.is_reusable = False
        self._parser = httptools.HttpResponseParser(self)
        self._response = Response()
        self._heard: Callable[[Response], None] | None = None

    def send(self, message: bytes, heard: Callable[[Response], None]) -> None:
        """`heard` is called after each read, and when the connection breaks."""
        self._response, self._heard, self.is_reusable = Response(), heard, False
        self.requests_sent += 1
        if self._transport.is_closing():
            asyncio.get_running_loop().call_soon(self.connection_lost, None)
        else:
            self._transport.write(message)

    def close(self) -> None:
        self._heard = None
        self._transport.abort()

    def connection_made(self, transport: Any) -> None:
        self._transport: asyncio.Transport = transport

    def data_received(self, data: bytes) -> None:
        try:
            self._parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade):
            self._response.broken_by = "the answer is not HTTP"
        heard = self._heard
        if self._response.is_complete:
            self._heard = None
        if heard:
            heard(self._response)

    def connection_lost(self, error: Exception | None) -> None:
        response = self._response
        if self._heard is None:
            return
        ends_by_closing = response.status and not {b"content-length", b"transfer-encoding"} & response.headers.keys()
        if ends_by_closing and error is None:
            response.is_complete = True
        else:
            response.broken_by = str(error or "the server closed it")
        self._heard(response)

    def on_status(self, reason: bytes) -> None:
        self._response.reason += reason.decode(errors="replace")

    def on_header(self, name: bytes, value: bytes) -> None:
        self._response.headers[name.lower()] = value.lower()

    def on_headers_complete(self) -> None:
        self._response.status = self._parser.get_status_code()

    def on_body(self, body: bytes) -> None:
        self._response.unread += body

    def on_message_complete(self) -> None:
        self._response.is_complete, self.is_reusable = True, self._parser.should_keep_alive()
