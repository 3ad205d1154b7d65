"""The two clients. They only send, wait and close; everything else is in `session` and `methods`."""

import asyncio
import time
from collections.abc import Coroutine
from typing import Any, Literal, Self, TypeVar

import httpx

from quantwire.methods import Methods
from quantwire.session import Flow, Request, Session
from quantwire.transports.http import AsyncTransport, SyncTransport

T = TypeVar("T")
DEFAULT_URL = "http://127.0.0.1:8000"
Later = Coroutine[Any, Any, T]


class Client(Methods[Any, dict[str, Any], list[dict[str, Any]]]):
    """Safe to share between threads, and to use after a fork.

    `timeout` is in seconds, for a whole call with its retries. A 503 or a broken connection is tried again up
    to `retries` times.
    """

    def __init__(
        self,
        url: str = DEFAULT_URL,
        *,
        api_key: str | None = None,
        timeout: float | None = 120,
        retries: int = 5,
        encoding: Literal["binary", "base64"] = "binary",
        transport: httpx.BaseTransport | None = None,
    ) -> None:
        self.session = Session(timeout, retries, encoding)
        self._transport = SyncTransport(url, api_key, transport)

    def drive(self, flow: Flow[T]) -> T:
        try:
            step = next(flow)
            while True:
                if isinstance(step, Request):
                    step = flow.send(self._transport.send(step))
                else:
                    time.sleep(step)
                    step = next(flow)
        except StopIteration as finished:
            return finished.value  # type: ignore[no-any-return]

    def close(self) -> None:
        self._transport.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class AsyncClient(Methods[Later[Any], Later[dict[str, Any]], Later[list[dict[str, Any]]]]):
    """`Client` for asyncio: the same arguments and methods, awaited."""

    def __init__(
        self,
        url: str = DEFAULT_URL,
        *,
        api_key: str | None = None,
        timeout: float | None = 120,
        retries: int = 5,
        encoding: Literal["binary", "base64"] = "binary",
        transport: httpx.AsyncBaseTransport | None = None,
    ) -> None:
        self.session = Session(timeout, retries, encoding)
        self._transport = AsyncTransport(url, api_key, transport)

    async def drive(self, flow: Flow[T]) -> T:
        try:
            step = next(flow)
            while True:
                if isinstance(step, Request):
                    step = flow.send(await self._transport.send(step))
                else:
                    await asyncio.sleep(step)
                    step = next(flow)
        except StopIteration as finished:
            return finished.value  # type: ignore[no-any-return]

    async def aclose(self) -> None:
        await self._transport.close()

    close = aclose

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()
