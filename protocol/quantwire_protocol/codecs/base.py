"""What the codecs share.

A codec's `decode` is a generator. Before each allocation that grows with the request it yields the size, so
that the server can wait for room or refuse; it returns an `Exchange`.
"""

from collections.abc import Callable, Generator, Mapping, Sequence
from functools import lru_cache
from typing import NamedTuple, TypeVar

from quantwire_protocol.call import Call
from quantwire_protocol.codecs.windows import NO_REGIONS, Regions
from quantwire_protocol.tensor import Bytes, Spec, Tensors

T = TypeVar("T")
Part = bytes | memoryview
Headers = list[tuple[bytes, bytes]]

JSON = "application/json"
BINARY = "application/x-quantwire"
ARROW_STREAM = "application/vnd.apache.arrow.stream"
ARROW_FILE = "application/vnd.apache.arrow.file"

SHORT_HEADER_BYTES = 32 << 10


class Request(NamedTuple):
    op: str
    body: Bytes
    headers: Mapping[bytes, bytes]
    query: bytes = b""
    regions: Regions = NO_REGIONS


class Reply(NamedTuple):
    headers: Headers
    parts: list[Part]


class Exchange(NamedTuple):
    call: Call
    encode: Callable[[Sequence[Tensors]], Reply]
    encoding_bytes: Callable[[Spec], int] | None = None
    """The memory that encoding one output takes, if it is not sent from where it lies."""
    effort: int = 1
    """How long encoding takes for each of those bytes, beside base64."""
    place_for_y: Callable[[Spec], Bytes | None] | None = None
    """The caller's own memory, if y may be computed straight into it. It then needs no encoding."""


Decoding = Generator[int, None, Exchange]


def unmetered(sizes: Generator[int, None, T]) -> T:
    """Runs a decoder without asking for room."""
    try:
        while True:
            next(sizes)
    except StopIteration as finished:
        return finished.value  # type: ignore[no-any-return]


def remember_short(parse: Callable[[str, bytes], T]) -> Callable[[str, bytes], T]:
    """Callers repeat their headers, so each short one is parsed once."""
    remembered = lru_cache(maxsize=128)(parse)

    def lookup(op: str, header: bytes) -> T:
        return (remembered if len(header) <= SHORT_HEADER_BYTES else parse)(op, header)

    return lookup
