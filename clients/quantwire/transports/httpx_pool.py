"""HTTP through httpx, for proxies and injected transports."""

import asyncio
import os
import ssl
from collections.abc import AsyncIterator, Iterator, Mapping
from typing import Any

import httpx
import numpy as np

from quantwire.transports.messages import Incoming, Outgoing

_SLICE_BYTES = 1 << 20


def _slices(request: Outgoing) -> Iterator[bytes]:
    for part in request.parts:
        for start in range(0, len(part), _SLICE_BYTES):
            request.time_left()
            yield bytes(part[start : start + _SLICE_BYTES])


def _stream(client: Any, request: Outgoing, content: Any) -> Any:
    if request.content_type is None:
        return client.stream("GET", request.path, timeout=request.time_left())
    headers = {"Content-Type": request.content_type, "Content-Length": str(sum(map(len, request.parts)))}
    return client.stream("POST", request.path, headers=headers, content=content, timeout=request.time_left())


def _incoming(reply: httpx.Response, body: bytearray) -> Incoming:
    headers = {name.lower(): value for name, value in reply.headers.raw}
    return Incoming(reply.status_code, headers, np.frombuffer(body, np.uint8))


class HttpxPool:
    """Connections belong to one process and one event loop, so there is a client for each."""

    def __init__(
        self,
        url: httpx.URL,
        headers: Mapping[str, str],
        verify: bool | ssl.SSLContext,
        proxy: str | None,
        injected: Any,
    ) -> None:
        self._url, self._headers, self._verify, self._proxy, self._injected = url, headers, verify, proxy, injected
        self._clients: dict[tuple[int, asyncio.AbstractEventLoop | None], Any] = {}

    def exchange(self, request: Outgoing) -> Incoming:
        body = bytearray()
        with _stream(self._client(None), request, _slices(request)) as reply:
            for piece in reply.iter_bytes():
                request.time_left()
                body += piece
        return _incoming(reply, body)

    async def exchange_async(self, request: Outgoing) -> Incoming:
        async def content() -> AsyncIterator[bytes]:
            for piece in _slices(request):
                yield piece

        body = bytearray()
        async with _stream(self._client(asyncio.get_running_loop()), request, content()) as reply:
            async for piece in reply.aiter_bytes():
                body += piece
        return _incoming(reply, body)

    def close(self) -> None:
        if client := self._clients.pop((os.getpid(), None), None):
            client.close()

    async def aclose(self) -> None:
        if client := self._clients.pop((os.getpid(), asyncio.get_running_loop()), None):
            await client.aclose()

    def _client(self, loop: asyncio.AbstractEventLoop | None) -> Any:
        if (key := (os.getpid(), loop)) not in self._clients:
            for process, other in list(self._clients):
                if other and other.is_closed():
                    self._clients.pop((process, other), None)
            kind: Any = httpx.AsyncClient if loop else httpx.Client
            connections: Any = httpx.AsyncHTTPTransport if loop else httpx.HTTPTransport
            try:
                transport = self._injected or connections(verify=self._verify, proxy=self._proxy)
            except (ImportError, ValueError) as error:  # SOCKS needs an extra of httpx.
                raise httpx.UnsupportedProtocol(str(error)) from None
            self._clients.setdefault(key, kind(base_url=self._url, headers=self._headers, transport=transport))
        return self._clients[key]
