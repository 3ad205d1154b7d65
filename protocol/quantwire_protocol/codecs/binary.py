"""The binary encoding: the JSON's length as a uint64, the JSON, then the raw bytes that it points into."""

from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple, TypeVar

from pydantic_core import to_json

from quantwire_protocol.call import Call
from quantwire_protocol.codecs import (
    BINARY,
    SHORT_HEADER_BYTES,
    Decoding,
    Exchange,
    Part,
    Reply,
    Request,
    remember_short,
)
from quantwire_protocol.codecs.document import read_calls, read_tensor, write_outputs
from quantwire_protocol.codecs.json_values import PARSED_BYTES_PER_JSON_BYTE, load_object, require_short_json
from quantwire_protocol.errors import MalformedError, show
from quantwire_protocol.tensor import Bytes, Spec, Tensor, Tensors

Key = TypeVar("Key")
ALIGNMENT = 64
_HEADERS = [(b"content-type", BINARY.encode())]


class Span(NamedTuple):
    """Where a tensor lies in the bytes after a header."""

    dtype: str
    shape: tuple[int, ...]
    start: int
    stop: int


Placed = dict[str, Span | Tensor]


def cut(placed: Mapping[Key, Span | Tensor], payload: Bytes) -> dict[Key, Tensor]:
    return {
        name: Tensor(at[0], at[1], payload[at.start : at.stop]) if isinstance(at, Span) else at
        for name, at in placed.items()
    }


class Writer:
    """Collects tensors' bytes without copying them, and describes each by its offset."""

    def __init__(self) -> None:
        self._parts: list[Part] = []
        self._size = 0

    def describe(self, tensor: Tensor) -> dict[str, Any]:
        if padding := -self._size % ALIGNMENT:
            self._parts.append(bytes(padding))
        offset = self._size + padding
        self._parts.append(tensor.data.data)
        self._size = offset + len(tensor.data)
        return {"dtype": tensor.dtype, "shape": tensor.shape, "offset": offset}

    def finish(self, header: bytes) -> list[Part]:
        header += b" " * (-(8 + len(header)) % ALIGNMENT)
        return [len(header).to_bytes(8, "little") + header, *self._parts]


class _Header(NamedTuple):
    arguments: str
    calls: list[Placed]
    is_batch: bool
    stop: int


def _locate(spec: Spec, offset: Any) -> Span:
    if type(offset) is not int or offset < 0:
        raise MalformedError(f"offset is {show(offset)}; expected an integer, zero or more")
    return Span(*spec, offset, offset + spec.nbytes)


@remember_short
def _parse(op: str, text: bytes) -> _Header:
    document = load_object(text)
    is_batch = document.get("batch") is not None
    arguments, calls = read_calls(op, document, lambda node: read_tensor(node, "offset", _locate))
    stop = max((at.stop for call in calls for at in call.values() if isinstance(at, Span)), default=0)
    return _Header(arguments, calls, is_batch, stop)


def _header_size(body: Bytes) -> int:
    size = int.from_bytes(body.data[:8], "little")
    if len(body) < 8 + size:
        raise MalformedError(
            f"the body has {len(body)} bytes; expected a uint64 length, then the {size} bytes of JSON it counts"
        )
    require_short_json(size)
    return size


def _read(op: str, body: Bytes, size: int) -> tuple[_Header, list[Tensors]]:
    header = _parse(op, body[8 : 8 + size].tobytes())
    payload = body[8 + size :]
    if len(payload) != header.stop and len(payload) not in _padded_ends(header.stop, size):
        raise MalformedError(
            f"found {len(payload)} bytes after the JSON; its dtypes, shapes and offsets take {header.stop}"
        )
    if not header.is_batch:
        return header, [cut(header.calls[0], payload)]
    # What items share stays one object, so that a device uploads it once.
    distinct = cut({id(at): at for placed in header.calls for at in placed.values()}, payload)
    return header, [{name: distinct[id(at)] for name, at in placed.items()} for placed in header.calls]


def _padded_ends(stop: int, header_size: int) -> tuple[int, ...]:
    """A writer may pad the last tensor too, counting from the end of the JSON or from the start."""
    return stop + -stop % ALIGNMENT, stop + -(8 + header_size + stop) % ALIGNMENT


def decode(request: Request) -> Decoding:
    size = _header_size(request.body)
    if size > SHORT_HEADER_BYTES // 8:
        yield size * PARSED_BYTES_PER_JSON_BYTE
    header, tensors = _read(request.op, request.body, size)
    calls = [Call(request.op, header.arguments, own) for own in tensors]
    return Exchange(calls, _encode_batch if header.is_batch else _encode_one, None, header.is_batch)


def _encode(results: list[Tensors], is_batch: bool) -> Reply:
    writer = Writer()
    described = [{name: writer.describe(tensor) for name, tensor in outputs.items()} for outputs in results]
    return Reply(_HEADERS, writer.finish(to_json(write_outputs(described, is_batch))))


_encode_one = partial(_encode, is_batch=False)
_encode_batch = partial(_encode, is_batch=True)


def read_outputs(body: Bytes) -> list[Tensors]:
    """A reply's outputs, as views of its bytes."""
    return _read("", body, _header_size(body))[1]
