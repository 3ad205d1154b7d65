"""The binary encoding: the JSON's length as a uint64, the JSON, then the raw bytes that it points into."""

from collections.abc import Mapping
from functools import lru_cache
from math import prod
from typing import Any, NamedTuple

from quantwire_protocol.call import Call, Signature, signature_of, stand_ins
from quantwire_protocol.codecs.base import (
    BINARY,
    SHORT_HEADER_BYTES,
    Decoding,
    Exchange,
    Part,
    Reply,
    Request,
    remember_short,
)
from quantwire_protocol.codecs.document import read_call, read_tensor, write_call
from quantwire_protocol.codecs.json_values import PARSED_BYTES_PER_JSON_BYTE, load_object, require_short_json
from quantwire_protocol.dtypes import byte_size
from quantwire_protocol.errors import MalformedError, show
from quantwire_protocol.tensor import Bytes, Shape, Spec, Tensor, Tensors

CONTENT_TYPE = BINARY
ALIGNMENT = 64
_HEADERS = [(b"content-type", BINARY.encode())]


class Span(NamedTuple):
    """Where a tensor lies in the bytes after a header."""

    dtype: str
    shape: Shape
    start: int
    stop: int


Placed = dict[str, Span | Tensor]


def cut(placed: Mapping[str, Span | Tensor], payload: Bytes) -> Tensors:
    return {
        name: Tensor(at.dtype, at.shape, payload[at.start : at.stop]) if isinstance(at, Span) else at
        for name, at in placed.items()
    }


def _framed_header(call: Call) -> bytes:
    size = 0

    def describe(tensor: Tensor) -> dict[str, Any]:
        nonlocal size
        offset = size + -size % ALIGNMENT
        size = offset + byte_size(tensor.dtype, prod(tensor.shape))
        return {"dtype": tensor.dtype, "shape": tensor.shape, "offset": offset}

    header = write_call(call, describe)
    header += b" " * (-(8 + len(header)) % ALIGNMENT)
    return len(header).to_bytes(8, "little") + header


@lru_cache(maxsize=256)
def _framed_header_of_kind(op: str, arguments: str, signature: Signature, columns: frozenset[str] | None) -> bytes:
    return _framed_header(Call(op, arguments, stand_ins(signature), None, columns))


def encode_call(call: Call) -> list[Part]:
    """The tensors' bytes are not copied."""
    if call.items is None and len(call.arguments) <= SHORT_HEADER_BYTES:
        parts: list[Part] = [_framed_header_of_kind(call.op, call.arguments, signature_of(call.tensors), call.columns)]
    else:
        parts = [_framed_header(call)]
    padding = 0
    for tensors in (*(call.items or ()), call.tensors):  # In the order in which `write_call` describes them.
        for _, _, data in tensors.values():
            parts += (bytes(padding), data.data) if padding else (data.data,)
            padding = -len(data) % ALIGNMENT
    return parts


class _Header(NamedTuple):
    call: Call
    """With a Span for each tensor that lies in the payload."""
    payload_bytes: int


def _locate(spec: Spec, offset: Any) -> Span:
    if type(offset) is not int or offset < 0:
        raise MalformedError(f"offset is {show(offset)}; expected an integer, zero or more")
    return Span(*spec, offset, offset + spec.nbytes)


@remember_short
def _parse(op: str, text: bytes) -> _Header:
    call = read_call(op, load_object(text), lambda node: read_tensor(node, "offset", _locate))
    placed: list[Any] = [at for each in (call.tensors, *(call.items or ())) for at in each.values()]
    return _Header(call, max((at.stop for at in placed if isinstance(at, Span)), default=0))


def _header_size(body: Bytes) -> int:
    size = int.from_bytes(body.data[:8], "little")
    if len(body) < 8 + size:
        raise MalformedError(
            f"the body has {len(body)} bytes; expected a uint64 length, then the {size} bytes of JSON it counts"
        )
    require_short_json(size)
    return size


def _read(op: str, body: Bytes, size: int) -> Call:
    call, payload_bytes = _parse(op, body.data[8 : 8 + size].tobytes())
    payload = body[8 + size :]
    if len(payload) != payload_bytes and len(payload) not in _padded_ends(payload_bytes, size):
        raise MalformedError(
            f"found {len(payload)} bytes after the JSON; its dtypes, shapes and offsets take {payload_bytes}"
        )
    items = call.items and [cut(item, payload) for item in call.items]
    return Call(op, call.arguments, cut(call.tensors, payload), items, call.columns)


def _padded_ends(stop: int, header_size: int) -> tuple[int, ...]:
    """A writer may pad the last tensor too, counting from the end of the JSON or from the start."""
    return stop + -stop % ALIGNMENT, stop + -(8 + header_size + stop) % ALIGNMENT


def decode(request: Request) -> Decoding:
    size = _header_size(request.body)
    if size > SHORT_HEADER_BYTES // 8:
        yield size * PARSED_BYTES_PER_JSON_BYTE
    call = _read(request.op, request.body, size)
    return Exchange(call, _encode_one if call.items is None else _encode_batch)


# A reply is laid out as a call is, with outputs for tensors.
def _encode_one(results: list[Tensors]) -> Reply:
    return Reply(_HEADERS, encode_call(Call("", "{}", results[0])))


def _encode_batch(results: list[Tensors]) -> Reply:
    return Reply(_HEADERS, encode_call(Call("", "{}", {}, results)))


def read_outputs(body: Bytes) -> list[Tensors]:
    """A reply's outputs, as views of its bytes."""
    reply = _read("", body, _header_size(body))
    return [reply.tensors] if reply.items is None else reply.items
