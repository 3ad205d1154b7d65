"""gzip and deflate, of bodies and of replies."""

import zlib
from collections.abc import Callable, Generator, Sequence

from quantwire_protocol.codecs.base import Exchange, Part, Reply
from quantwire_protocol.errors import MalformedError, MediaTypeError, show
from quantwire_protocol.tensor import Bytes, Spec, Tensors

_FEED_BYTES, _INFLATE_BYTES = 64 << 10, 4 << 20
_WINDOWS = {b"gzip": 31, b"x-gzip": 31, b"deflate": 15}
_DEFLATE_EFFORT = 32


def inflate(body: Bytes, coding: bytes, require_within: Callable[[int], None]) -> Generator[int, None, list[bytes]]:
    """Yields twice the size of each piece before it is inflated: a small body can hold gigabytes."""
    if coding not in _WINDOWS:
        raise MediaTypeError(f"Content-Encoding is {show(coding.decode('latin-1'))}; expected gzip or deflate")
    inflater = zlib.decompressobj(_WINDOWS[coding])
    pieces: list[bytes] = []
    position = size = 0
    allowance = room = 0
    while not inflater.eof:
        if not room:
            allowance = room = min(max(2 * allowance, _FEED_BYTES), _INFLATE_BYTES)
            yield 2 * room
        fed = inflater.unconsumed_tail or body.data[position : position + _FEED_BYTES]
        position += 0 if inflater.unconsumed_tail else len(fed)
        try:
            pieces.append(inflater.decompress(fed, room))
        except zlib.error as error:
            raise MalformedError(f"the body is not {coding.decode()} data: {error}") from None
        if not (fed or pieces[-1] or inflater.eof):
            raise MalformedError(f"the {coding.decode()} body is cut off")
        size, room = size + len(pieces[-1]), room - len(pieces[-1])
        require_within(size)
    if inflater.unused_data or position < len(body):
        raise MalformedError(f"found more bytes after the end of the {coding.decode()} data")
    return pieces


def as_asked(exchange: Exchange, coding: bytes | None) -> Exchange:
    """Compression is slower than most networks, so only a caller whose Accept-Encoding is one coding gets it."""
    if coding not in (b"gzip", b"deflate"):
        return exchange

    def encode(results: Sequence[Tensors]) -> Reply:
        reply, deflater = exchange.encode(results), zlib.compressobj(1, wbits=_WINDOWS[coding])
        parts: list[Part] = [*map(deflater.compress, reply.parts), deflater.flush()]
        return Reply([*reply.headers, (b"content-encoding", coding)], parts)

    def encoding_bytes(spec: Spec) -> int:
        return spec.nbytes + (exchange.encoding_bytes(spec) if exchange.encoding_bytes else 0)

    return exchange._replace(encode=encode, encoding_bytes=encoding_bytes, effort=_DEFLATE_EFFORT)
