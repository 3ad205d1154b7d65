"""The engine in this process. It is the one part of the SDK that needs the extra `local`."""

import asyncio
import os
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from quantwire.transports.base import Flow, Transport
from quantwire_kernels.backends.choose import choose_device
from quantwire_kernels.engine import catalog
from quantwire_kernels.engine.engine import Engine
from quantwire_kernels.engine.pipeline_file import load_pipelines
from quantwire_kernels.engine.warmup import log, start_in_process
from quantwire_protocol.batch import with_data
from quantwire_protocol.call import Call
from quantwire_protocol.errors import StartError
from quantwire_protocol.tensor import Tensor, Tensors

T = TypeVar("T")


def _unpinned(results: Sequence[Tensors]) -> Sequence[Tensors]:
    """Page-locked memory is scarce, and a caller may keep its results for long."""
    return with_data(results, lambda data: data.copy() if isinstance(data, np.ndarray) else data)


@contextmanager
def _within(stream: Any) -> Iterator[None]:
    cuda = sys.modules["torch"].cuda
    with cuda.device(stream.device), cuda.stream(stream):
        yield


class LocalTransport(Transport):
    def __init__(self, device: str, pipelines: Path | None) -> None:
        self._wanted = device
        self._pipelines = load_pipelines(pipelines)
        self._engine: Engine | None = None
        self._starting: dict[int, threading.Lock] = {}  # For each process, since a fork may catch one held.
        self._card_process: int | None = None

    def start(self) -> Engine:
        if self._engine is None:
            with self._starting.setdefault(os.getpid(), threading.Lock()):
                self._engine = self._engine or self._new_engine()
        if self._card_process and self._card_process != os.getpid():
            raise StartError('CUDA cannot be used after a fork; start workers with "spawn", or use device="cpu"')
        return self._engine

    def _new_engine(self) -> Engine:
        device, passed_over = choose_device(self._wanted)
        if passed_over:
            log.warning("computing on the CPU, though this machine has a GPU: %s", passed_over)
        self._card_process = None if device == "cpu" else os.getpid()
        return start_in_process(device, self._pipelines)

    def card(self) -> str | None:
        device = self.start().backend.device
        return None if device == "cpu" else device

    def send(self, call: Call, into: Tensor | None = None) -> Flow[Sequence[Tensors]]:
        results = self.start().run(call, into)
        return _unpinned(results) if self._card_process else results
        yield  # It never has to wait for anything.

    def offered(self) -> Flow[dict[str, Any]]:
        return catalog.offered(self._pipelines)
        yield

    def drive(self, flow: Flow[T]) -> T:
        try:
            next(flow)
        except StopIteration as finished:
            return finished.value  # type: ignore[no-any-return]
        raise AssertionError("a local flow has nothing to yield")

    async def drive_async(self, flow: Flow[T]) -> T:
        stream = self._callers_stream()

        def on_thread() -> T:
            with stream:
                return self.drive(flow)

        running = asyncio.ensure_future(asyncio.to_thread(on_thread))
        try:
            return await asyncio.shield(running)
        except asyncio.CancelledError:
            await asyncio.wait([running])  # Once the caller has control again, nothing may still write to `out`.
            running.exception()
            raise

    def _callers_stream(self) -> AbstractContextManager[object]:
        """The current stream is each thread's own."""
        torch = sys.modules.get("torch")
        if self._wanted == "cpu" or not (torch and torch.cuda.is_initialized()):
            return nullcontext()
        index = int(self._wanted.partition(":")[2] or 0)
        return _within(torch.cuda.current_stream(index))
