"""Calls over HTTP: where they go, what a reply means, and when to try again."""

import asyncio
import ipaddress
import json
import os
import random
import ssl
import time
import urllib.request
from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from typing import Any, TypeVar
from urllib.parse import quote

import httpx

from quantwire.transports.base import Flow, Transport
from quantwire.transports.httpx_pool import HttpxPool
from quantwire.transports.messages import Attempts, Incoming, Outgoing
from quantwire.transports.sockets import SocketPool
from quantwire_protocol.call import Call
from quantwire_protocol.codecs import binary, json_text
from quantwire_protocol.codecs.base import Part
from quantwire_protocol.codecs.json_values import load_object
from quantwire_protocol.errors import ArgumentError, QuantwireError, TransportError, error_for, show
from quantwire_protocol.tensor import Bytes, Tensor, Tensors

T = TypeVar("T")
Verify = bool | str | os.PathLike[str] | ssl.SSLContext

FIRST_BACKOFF_SECONDS, LONGEST_BACKOFF_SECONDS = 0.1, 4.0
_FOREVER_SECONDS = 1e6
_CODECS: dict[str, Any] = {"binary": binary, "base64": json_text}
_LASTING_STATUSES = (501, 505)
_FAILURES = (OSError, httpx.HTTPError)


def _parse_url(url: str) -> httpx.URL:
    try:
        parsed = httpx.URL(url if "://" in url else f"http://{url}")
    except httpx.InvalidURL as error:
        raise ArgumentError(f"the URL {show(url)} is not valid: {error}") from None
    if parsed.scheme not in ("http", "https") or not parsed.host or (parsed.port or 0) > 65535:
        raise ArgumentError(f"the URL is {show(url)}; expected one like http://127.0.0.1:8000 or unix:///run/qw.sock")
    return parsed


def _socket_path(url: str, transport: object) -> str | None:
    scheme, _, path = url.partition(":")
    if scheme.lower() != "unix" or path.partition("/")[0].isdigit():  # Or it is a host's name, before a port.
        return None
    if not (path := path.removeprefix("//")) or "\0" in path or transport:
        raise ArgumentError(f"the URL is {show(url)}; expected one like unix:///run/qw.sock, without a transport")
    return os.path.abspath(os.path.expanduser(path))


def _headers(url: httpx.URL, api_key: str | None, given: Mapping[str, str]) -> dict[str, str]:
    headers = {"Host": url.netloc.decode(), "Accept-Encoding": "identity"}
    headers |= {str(name).title(): str(value) for name, value in given.items()}
    if api_key := (api_key or "").strip():
        headers["Authorization"] = f"Bearer {api_key}"
    for name, value in headers.items():
        if not (name.replace("-", "").replace("_", "").isalnum() and (name + value).isascii() and value.isprintable()):
            what = "the API key" if api_key and name == "Authorization" else f"the header {show(name)}"
            raise ArgumentError(f"{what} holds a character that HTTP does not allow there")
        if name in ("Content-Length", "Content-Type", "Transfer-Encoding"):
            raise ArgumentError(f"the header {name} is the client's own to set")
    return headers


def _is_loopback(host: str) -> bool:
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return host.rstrip(".").rpartition(".")[2] == "localhost"
    return address.is_loopback or address.is_unspecified


def _proxy_for(url: httpx.URL) -> str | None:
    if _is_loopback(url.host) or urllib.request.proxy_bypass(url.netloc.decode()):
        return None
    proxies = urllib.request.getproxies()
    proxy = proxies.get(url.scheme) or proxies.get("all")
    return proxy and (proxy if "://" in proxy else f"http://{proxy}")


def _ssl_context(verify: Verify) -> bool | ssl.SSLContext:
    try:
        return verify if isinstance(verify, bool | ssl.SSLContext) else ssl.create_default_context(cafile=verify)
    except OSError as error:
        raise ArgumentError(f"cannot read the CA file {show(str(verify))}: {error}") from None


def _is_lasting(failure: BaseException | None) -> bool:
    """Whether a failure to connect comes of how things are set up."""
    while failure and not isinstance(failure, ssl.SSLCertVerificationError | httpx.UnsupportedProtocol):
        failure = failure.__cause__ or failure.__context__
    return failure is not None


class HttpTransport(Transport):
    """Its flows yield a request to send, or seconds to sleep."""

    def __init__(
        self,
        url: str,
        api_key: str | None,
        timeout: float | None,
        retries: int,
        encoding: str,
        headers: Mapping[str, str] | None,
        verify: Verify,
        transport: httpx.BaseTransport | httpx.AsyncBaseTransport | None,
    ) -> None:
        if encoding not in _CODECS:
            raise ArgumentError(f"encoding is {show(encoding)}; expected binary or base64")
        self._codec, self._retries = _CODECS[encoding], retries
        self._timeout = _FOREVER_SECONDS if timeout is None else min(timeout, _FOREVER_SECONDS)
        path = _socket_path(url, transport)
        address = _parse_url("localhost" if path else url)
        sent, proxy = _headers(address, api_key, headers or {}), None if transport else _proxy_for(address)
        # As messages name it, without passwords.
        self._peer = url if path else str(address.copy_with(userinfo=b""))
        if proxy:
            self._peer += f" (through the proxy {proxy.partition('://')[2].rpartition('@')[2]})"
        self._pool: SocketPool | HttpxPool
        if not (transport or proxy or address.userinfo) and os.name == "posix":
            tls = cache(partial(httpx.create_ssl_context, _ssl_context(verify))) if address.scheme == "https" else None
            self._pool = SocketPool(address, sent, path, tls)
        else:
            self._pool = HttpxPool(address, sent, _ssl_context(verify), proxy, transport)

    def send(self, call: Call, into: Tensor | None = None) -> Flow[Sequence[Tensors]]:
        codec = self._codec
        return self._fetch(self._path_of(call.op), codec.read_outputs, codec.CONTENT_TYPE, codec.encode_call(call))

    @staticmethod
    def _path_of(op: str) -> str:
        return f"/v1/ops/{op if op.isascii() and op.isidentifier() else quote(op, safe='', errors='replace')}"

    def offered(self) -> Flow[dict[str, Any]]:
        def read(body: Bytes) -> dict[str, Any]:
            if not (document := load_object(body.tobytes())).keys() >= {"ops", "pipelines"}:
                raise ArgumentError
            return document

        return self._fetch("/v1/ops", read)

    def drive(self, flow: Flow[T]) -> T:
        try:
            action = next(flow)
            while True:
                try:
                    outcome = (self._pool.exchange if isinstance(action, Outgoing) else time.sleep)(action)
                except _FAILURES as failure:
                    action = flow.throw(failure)
                else:
                    action = flow.send(outcome)
        except StopIteration as finished:
            return finished.value  # type: ignore[no-any-return]

    async def drive_async(self, flow: Flow[T]) -> T:
        try:
            action = next(flow)
            while True:
                try:
                    outcome = await (self._exchange(action) if isinstance(action, Outgoing) else asyncio.sleep(action))
                except _FAILURES as failure:
                    action = flow.throw(failure)
                else:
                    action = flow.send(outcome)
        except StopIteration as finished:
            return finished.value  # type: ignore[no-any-return]

    def close(self) -> None:
        self._pool.close()

    async def aclose(self) -> None:
        await self._pool.aclose()

    async def _exchange(self, request: Outgoing) -> Incoming:
        async with asyncio.timeout(request.time_left()):
            return await self._pool.exchange_async(request)

    def _fetch(
        self,
        path: str,
        read: Callable[[Bytes], T],
        content_type: str | None = None,
        parts: Sequence[Part] = (),
        attempts: Attempts | None = None,
    ) -> Flow[T]:
        """Ops change nothing on the server, so any of them may be sent again."""
        request = Outgoing(path, content_type, parts, time.monotonic() + self._timeout, attempts)
        error: QuantwireError
        attempt = 0
        while True:
            try:
                request.count_unanswered()
                reply: Incoming = yield request
            except _FAILURES as failure:
                error, may_retry, asked = self._unanswered(failure), not _is_lasting(failure), b""
            else:
                if reply.status == 200 or b"x-request-id" in reply.headers:  # Not a gateway that gave up.
                    request.count_unanswered(-1)
                if reply.status == 200:
                    try:
                        return read(reply.body)
                    except QuantwireError:
                        raise QuantwireError(self._strangers_words(reply)) from None
                error, may_retry = self._refusal(reply)
                asked = reply.headers.get(b"retry-after", b"")
            pause = min(FIRST_BACKOFF_SECONDS * 2 ** min(attempt, 16), LONGEST_BACKOFF_SECONDS) * random.uniform(0.5, 1)
            pause += int(asked[:9]) if asked.isdigit() else 0
            if not may_retry or attempt >= self._retries or time.monotonic() + pause >= request.deadline:
                raise error
            attempt += 1
            yield pause

    def _unanswered(self, failure: Exception) -> TransportError:
        cause = "timed out" if isinstance(failure, TimeoutError | httpx.TimeoutException) else failure
        return TransportError(f"no answer from {self._peer}: {cause}")

    def _refusal(self, reply: Incoming) -> tuple[QuantwireError, bool]:
        """The error, and whether another try may go better."""
        try:
            document = json.loads(reply.body.tobytes())
            error = error_for(reply.status, document["error"], reply.headers.get(b"x-request-id", b"").decode() or None)
            if document["code"] == error.code:
                return error, reply.status == 503
        except (ValueError, KeyError, TypeError):
            pass
        may_pass = reply.status >= 500 and reply.status not in _LASTING_STATUSES
        return error_for(reply.status, self._strangers_words(reply)), may_pass

    def _strangers_words(self, reply: Incoming) -> str:
        said = show(reply.body[:200].tobytes().decode(errors="replace"))
        if location := reply.headers.get(b"location"):
            said = f"it redirects to {show(location.decode(errors='replace'))}; give the client that address"
        return f"{self._peer} answered with HTTP {reply.status}, and not as a Quantwire server does: {said}"
