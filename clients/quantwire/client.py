"""The two clients. They differ only in whether they block or are awaited."""

import os
from collections.abc import Callable, Coroutine, Mapping, Sequence
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Self, TypeVar

import httpx
from numpy.typing import NDArray

from quantwire import arrays
from quantwire.op_methods import AsyncOpMethods, OpMethods
from quantwire.transports.base import Flow, Transport
from quantwire.transports.http import HttpTransport, Verify
from quantwire_protocol.errors import StartError

if TYPE_CHECKING:
    from quantwire.transports.local import LocalTransport

T = TypeVar("T")
DEFAULT_URL = "http://127.0.0.1:8000"


def _local_transport(device: str, pipelines: Path | None) -> "LocalTransport":
    if missing := [name for name in ("numba", "ruamel", "torch") if find_spec(name) is None]:
        raise StartError(
            f"computing in this process needs the extra quantwire[local] ({', '.join(missing)} not found); "
            "in a clone, install it with: pip install '.[local]'"
        )
    from quantwire.transports.local import LocalTransport

    return LocalTransport(device, pipelines)


class _Opened:
    """How a client comes to be. It pickles as its settings."""

    transport: Transport
    _open_again: Callable[[], Any]
    _may_block: bool

    def __init__(
        self,
        url: str = DEFAULT_URL,
        *,
        api_key: str | None = None,
        timeout: float | None = 120,
        retries: int = 5,
        encoding: Literal["binary", "base64"] = "binary",
        headers: Mapping[str, str] | None = None,
        verify: Verify = True,
        transport: httpx.BaseTransport | httpx.AsyncBaseTransport | None = None,
        shared_memory: bool = False,
    ) -> None:
        """Connects at the first call.

        Args:
            url: The server's, or `unix://PATH`.
            api_key: Its key, if it has one.
            timeout: Seconds for a whole call, its retries included.
            retries: Further tries after a 503, a gateway's 5xx or a broken connection.
            encoding: `base64` is for a gateway that passes only JSON.
            headers: Further HTTP headers.
            verify: For TLS: a bool, a CA file or an `SSLContext`.
            transport: An httpx transport to use.
            shared_memory: Passes tensors through `/dev/shm`, to a server on this host with `--shared-memory`.
        """
        settings: dict[str, Any] = {"api_key": api_key, "timeout": timeout, "retries": retries, "encoding": encoding}
        settings |= {"headers": headers, "verify": verify, "transport": transport}
        if shared_memory:
            from quantwire.transports.shared_memory import SharedMemoryTransport  # Not every system can import it.

            self.transport = SharedMemoryTransport(url, **settings)
        else:
            self.transport = HttpTransport(url, **settings)
        self._open_again = partial(type(self), url, **settings, shared_memory=shared_memory)

    @classmethod
    def local(cls, device: str = "auto", pipelines: str | os.PathLike[str] | None = None) -> Self:
        """The same engine in this process, with no server. `device` and `pipelines` are as the server's flags."""
        client, path = cls.__new__(cls), None if pipelines is None else Path(pipelines).expanduser().absolute()
        client.transport = transport = _local_transport(str(device), path)
        client._open_again = partial(cls.local, str(device), path)
        if cls._may_block:  # Otherwise the first call starts it, on a thread.
            transport.start()
        return client

    def empty(self, shape: int | Sequence[int], dtype: Any = "float32") -> NDArray[Any]:
        """An uninitialised array that this client passes with no copy, as an input or as `out=`. It is not awaited."""
        return arrays.empty(shape, dtype, self.transport.allocate)

    def __reduce__(self) -> tuple[Callable[[], Any], tuple[()]]:
        return self._open_again, ()


class Client(_Opened, OpMethods):
    """Safe to share between threads, and to use after a fork."""

    _may_block = True

    def _drive(self, flow: Flow[T]) -> T:
        return self.transport.drive(flow)

    def close(self) -> None:
        self.transport.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class AsyncClient(_Opened, AsyncOpMethods):
    """`Client` for asyncio: the same arguments and methods, awaited."""

    _may_block = False

    def _drive(self, flow: Flow[T]) -> Coroutine[Any, Any, T]:
        return self.transport.drive_async(flow)

    async def aclose(self) -> None:
        await self.transport.aclose()

    close = aclose

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()
