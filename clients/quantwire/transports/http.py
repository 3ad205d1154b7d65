"""Sends one request and waits for its reply: on bare sockets where it can, and through httpx otherwise.

httpx takes TLS, proxies and injected transports.
"""

import asyncio
import os
import select
import socket
import time
import urllib.request
from collections.abc import AsyncIterator, Iterator
from contextlib import closing
from typing import Any

import httpx
import numpy as np

from quantwire.session import Request, Response
from quantwire.transports.sockets import READ, SocketPool
from quantwire_protocol.errors import ArgumentError, TransportError, show

_SLICE_BYTES = 1 << 20


def _time_left(request: Request) -> float:
    if (left := request.deadline - time.monotonic()) <= 0:
        raise TimeoutError
    return left


def _slices(request: Request) -> Iterator[bytes]:
    for part in request.parts:
        for start in range(0, len(part), _SLICE_BYTES):
            _time_left(request)
            yield bytes(part[start : start + _SLICE_BYTES])


def _response(reply: httpx.Response, body: bytearray) -> Response:
    return Response(reply.status_code, np.frombuffer(body, np.uint8), reply.headers.get("retry-after"))


class _Transport:
    def __init__(self, url: str, api_key: str | None, transport: Any) -> None:
        try:
            self._url = httpx.URL(url if "://" in url else f"http://{url}")
        except httpx.InvalidURL as error:
            raise ArgumentError(f"the URL {show(url)} is not valid: {error}") from None
        if self._url.scheme not in ("http", "https") or not self._url.host or (self._url.port or 0) > 65535:
            raise ArgumentError(f"the URL is {show(url)}; expected one like http://127.0.0.1:8000")
        self._headers = {"Host": self._url.netloc.decode(), "Accept-Encoding": "identity"}
        if api_key := (api_key or "").strip():
            if not (api_key.isascii() and api_key.isprintable()):
                raise ArgumentError("the API key holds a character that is not printable ASCII")
            self._headers["Authorization"] = f"Bearer {api_key}"
        proxied = {"http", "all"} & urllib.request.getproxies().keys() and not urllib.request.proxy_bypass(
            self._url.host
        )
        plain = self._url.scheme == "http" and not (transport or proxied or self._url.userinfo) and os.name == "posix"
        prefix = self._url.raw_path.decode().rstrip("/")
        self._pool = (
            SocketPool(self._url.raw_host.decode(), self._url.port or 80, prefix, self._headers) if plain else None
        )
        self._injected = transport
        self._clients: dict[int, Any] = {}

    def _httpx(self, kind: Any) -> Any:
        """One for each process, since a forked child must not use its parent's connections."""
        if os.getpid() not in self._clients:
            self._clients.setdefault(
                os.getpid(), kind(base_url=self._url, headers=self._headers, transport=self._injected)
            )
        return self._clients[os.getpid()]

    def _stream(self, client: Any, request: Request, content: Any) -> Any:
        if request.content_type is None:
            return client.stream("GET", request.path, timeout=_time_left(request))
        headers = {"Content-Type": request.content_type, "Content-Length": str(sum(map(len, request.parts)))}
        return client.stream("POST", request.path, headers=headers, content=content, timeout=_time_left(request))

    def _failure(self, error: Exception) -> TransportError:
        cause = "timed out" if isinstance(error, TimeoutError | httpx.TimeoutException) else error
        return TransportError(f"no answer from {self._url.copy_with(userinfo=b'')}: {cause}")


class SyncTransport(_Transport):
    def send(self, request: Request) -> Response | TransportError:
        try:
            if self._pool is None:
                return self._through_httpx(request)
            if connection := self._pool.take():
                try:
                    return self._on_socket(self._pool, connection, request)
                except ConnectionError:
                    pass  # The server may have closed it while it was idle.
            return self._on_socket(self._pool, self._pool.connect(_time_left(request)), request)
        except (OSError, httpx.HTTPError) as error:
            return self._failure(error)

    def close(self) -> None:
        if self._pool:
            self._pool.close()
        if client := self._clients.pop(os.getpid(), None):
            client.close()

    def _on_socket(self, pool: SocketPool, connection: socket.socket, request: Request) -> Response:
        poller = select.poll()
        waits = pool.exchange(connection, request)
        try:
            while True:
                poller.register(connection, next(waits))
                while not poller.poll(1000 * _time_left(request)):
                    pass
        except StopIteration as finished:
            return finished.value  # type: ignore[no-any-return]
        finally:
            waits.close()

    def _through_httpx(self, request: Request) -> Response:
        body = bytearray()
        with self._stream(self._httpx(httpx.Client), request, _slices(request)) as reply:
            for piece in reply.iter_bytes():
                _time_left(request)
                body += piece
        return _response(reply, body)


class AsyncTransport(_Transport):
    async def send(self, request: Request) -> Response | TransportError:
        try:
            async with asyncio.timeout(_time_left(request)):
                if self._pool is None:
                    return await self._through_httpx(request)
                if connection := self._pool.take():
                    try:
                        return await self._on_socket(self._pool, connection, request)
                    except ConnectionError:
                        pass  # The server may have closed it while it was idle.
                connection = await asyncio.to_thread(self._pool.connect, _time_left(request))
                return await self._on_socket(self._pool, connection, request)
        except (OSError, httpx.HTTPError) as error:
            return self._failure(error)

    async def close(self) -> None:
        if self._pool:
            self._pool.close()
        if client := self._clients.pop(os.getpid(), None):
            await client.aclose()

    async def _on_socket(self, pool: SocketPool, connection: socket.socket, request: Request) -> Response:
        loop, descriptor = asyncio.get_running_loop(), connection.fileno()
        with closing(pool.exchange(connection, request)) as waits:
            try:
                while True:
                    reading, ready = next(waits) == READ, asyncio.Event()
                    (loop.add_reader if reading else loop.add_writer)(descriptor, ready.set)
                    try:
                        await ready.wait()
                    finally:
                        (loop.remove_reader if reading else loop.remove_writer)(descriptor)
            except StopIteration as finished:
                return finished.value  # type: ignore[no-any-return]

    async def _through_httpx(self, request: Request) -> Response:
        async def content() -> AsyncIterator[bytes]:
            for piece in _slices(request):
                yield piece

        body = bytearray()
        async with self._stream(self._httpx(httpx.AsyncClient), request, content()) as reply:
            async for piece in reply.aiter_bytes():
                body += piece
        return _response(reply, body)
