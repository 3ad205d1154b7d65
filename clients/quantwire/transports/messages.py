"""What the HTTP transport hands to a connection, and gets back."""

import time
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from quantwire_protocol.codecs.base import Part
from quantwire_protocol.tensor import Bytes


class Attempts:
    """Of one call."""

    unanswered = 0
    """How many may have reached the server, and got no answer from it."""


class Outgoing(NamedTuple):
    path: str
    content_type: str | None
    """None for a GET."""
    parts: Sequence[Part]
    deadline: float
    attempts: Attempts | None = None

    def count_unanswered(self, change: int = 1) -> None:
        if self.attempts:
            self.attempts.unanswered += change

    def time_left(self) -> float:
        if (left := self.deadline - time.monotonic()) <= 0:
            raise TimeoutError
        return left


class Incoming(NamedTuple):
    status: int
    headers: Mapping[bytes, bytes]
    """By names in lower case."""
    body: Bytes
