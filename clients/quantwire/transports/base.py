"""The seam between the SDK's methods and whatever computes."""

from abc import ABC, abstractmethod
from collections.abc import Generator, Sequence
from typing import Any, TypeVar

import numpy as np

from quantwire_protocol.call import Call
from quantwire_protocol.tensor import Bytes, Tensor, Tensors

T = TypeVar("T")

Flow = Generator[Any, Any, T]
"""A method's logic, written once for both clients. What it yields is for its transport alone to act on."""


class Transport(ABC):
    @abstractmethod
    def send(self, call: Call, into: Tensor | None = None) -> Flow[Sequence[Tensors]]:
        """The outputs of each item. `y` may be written straight into `into`, and then has that very data."""

    @abstractmethod
    def offered(self) -> Flow[dict[str, Any]]:
        """The ops, pipelines and limits."""

    @abstractmethod
    def drive(self, flow: Flow[T]) -> T: ...

    @abstractmethod
    async def drive_async(self, flow: Flow[T]) -> T: ...

    def allocate(self, size: int) -> Bytes:
        """Memory that it passes with the fewest copies."""
        return np.empty(size, np.uint8)

    def card(self) -> str | None:
        """The device whose tensors it takes where they are."""
        return None

    def close(self) -> None:  # noqa: B027 (only connections need closing)
        """The transport stays usable."""

    async def aclose(self) -> None:
        self.close()
