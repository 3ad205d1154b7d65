"""The binary encoding: the JSON's length as a uint64, the JSON, then the raw bytes that it points into."""

from collections.abc import Sequence
from functools import lru_cache
from math import prod
from typing import Any, NamedTuple

from pydantic_core import to_json

from quantwire_protocol.batch import Batch, as_batch, with_data
from quantwire_protocol.call import Call, Signature, combine, signature_of, thaw
from quantwire_protocol.codecs import binary_items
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
from quantwire_protocol.codecs.document import read_call, read_tensor, write_call, write_document
from quantwire_protocol.codecs.json_values import PARSED_BYTES_PER_JSON_BYTE, load, load_object, require_short_json
from quantwire_protocol.codecs.payload import ALIGNMENT, Payload, Span, cut
from quantwire_protocol.dtypes import byte_size
from quantwire_protocol.errors import MalformedError, show
from quantwire_protocol.tensor import Bytes, Spec, Tensor, Tensors

CONTENT_TYPE = BINARY
_HEADERS = [(b"content-type", BINARY.encode())]


def _framed(header: bytes) -> bytes:
    size = len(header) + -(8 + len(header)) % ALIGNMENT
    return size.to_bytes(8, "little") + header.ljust(size)


@lru_cache(maxsize=128)
def _header_of_kind(op: str, arguments: str, signature: Signature, columns: frozenset[str] | None) -> bytes:
    nodes, offset = {}, 0
    for path, dtype, shape in signature:
        nodes[path] = {"dtype": dtype, "shape": shape, "offset": offset}
        offset += (size := byte_size(dtype, prod(shape))) + -size % ALIGNMENT
    return _framed(write_document(combine(op, thaw(arguments), nodes), columns))


def encode_call(call: Call) -> list[Part]:
    """The tensors' bytes are not copied."""
    if call.items is not None or len(call.arguments) > SHORT_HEADER_BYTES:
        payload = Payload()
        return [_framed(write_call(call, payload.describe)), *payload.parts]
    parts: list[Part] = [_header_of_kind(call.op, call.arguments, signature_of(call.tensors), call.columns)]
    padding = 0
    for _, _, data in call.tensors.values():
        parts += (bytes(padding), data.data) if padding else (data.data,)
        padding = -len(data) % ALIGNMENT
    return parts


class _Header(NamedTuple):
    call: Call
    """With a slice for the data of each tensor that lies in the payload."""
    payload_bytes: int
    has_stacks: bool


def _locate(spec: Spec, offset: Any) -> Span:
    if type(offset) is not int or offset < 0:
        raise MalformedError(f"offset is {show(offset)}; expected an integer, zero or more")
    dtype, shape = spec
    return Span(dtype, shape, slice(offset, offset + byte_size(dtype, prod(shape))))


def _read_node(node: object) -> Any:
    return read_tensor(node, "offset", _locate)


@remember_short
def _parse(op: str, text: bytes) -> _Header:
    document = load_object(text)
    has_stacks = "stacks" in document
    call = read_call(op, document, _read_node, binary_items.read_like_items)
    places: list[Any] = [tensor.data for tensor in call.tensors.values()]
    if call.items is not None:
        batch = as_batch(call.items)
        places += [tensor.data for item in batch.lone.values() for tensor in item.values()]
        places += [part for stack in batch.stacks for joined in stack.tensors.values() for part in joined.parts]
    return _Header(call, max([0] + [place.stop for place in places if type(place) is slice]), has_stacks)


def _header_size(body: Bytes) -> int:
    size = int.from_bytes(body.data[:8], "little")
    if len(body) < 8 + size:
        raise MalformedError(
            f"the body has {len(body)} bytes; expected a uint64 length, then the {size} bytes of JSON it counts"
        )
    require_short_json(size)
    return size


def _read(header: _Header, body: Bytes, size: int) -> Call:
    (op, arguments, tensors, items, columns), payload_bytes, _ = header
    payload = body[8 + size :]
    if len(payload) != payload_bytes and len(payload) not in _padded_ends(payload_bytes, size):
        raise MalformedError(
            f"found {len(payload)} bytes after the JSON; its dtypes, shapes and offsets take {payload_bytes}"
        )
    if items is not None:
        items = with_data(items, lambda data: payload[data] if type(data) is slice else data)
    return Call(op, arguments, cut(tensors, payload), items, columns)


def _padded_ends(stop: int, header_size: int) -> tuple[int, ...]:
    """A writer may pad the last tensor too, counting from the end of the JSON or from the start."""
    return stop + -stop % ALIGNMENT, stop + -(8 + header_size + stop) % ALIGNMENT


def decode(request: Request) -> Decoding:
    size = _header_size(request.body)
    if size > SHORT_HEADER_BYTES // 8:
        yield size * PARSED_BYTES_PER_JSON_BYTE
    header = _parse(request.op, request.body.data[8 : 8 + size].tobytes())
    call = _read(header, request.body, size)
    if call.items is None:
        return Exchange(call, _encode_one)
    return Exchange(call, _encode_stacks) if header.has_stacks else Exchange(call, _encode_items, _spreading_bytes)


# A reply is laid out as a call is, with outputs for tensors.
def _encode_one(results: Sequence[Tensors]) -> Reply:
    payload = Payload()
    header = to_json({name: payload.describe(tensor) for name, tensor in results[0].items()})
    return Reply(_HEADERS, [_framed(header), *payload.parts])


def _encode_stacks(results: Sequence[Tensors]) -> Reply:
    return Reply(_HEADERS, encode_call(Call("", "{}", {}, results)))


def _encode_items(results: Sequence[Tensors]) -> Reply:
    if not isinstance(results, Batch):
        return _encode_stacks(results)
    header, parts = binary_items.write_items(results)
    return Reply(_HEADERS, [_framed(header), *parts])


def _spreading_bytes(spec: Spec) -> int:
    """Rows that are no multiple of the alignment are copied, with padding after each item."""
    return spec.nbytes if Spec(spec.dtype, spec.shape[1:]).nbytes % ALIGNMENT else 0


def read_outputs(body: Bytes) -> Sequence[Tensors]:
    """A reply's outputs, as views of its bytes."""
    size = _header_size(body)
    text, payload = body.data[8 : 8 + size].tobytes(), body[8 + size :]
    if text.startswith((b'{"batch"', b'{"stacks"')):
        return _read(_parse("", text), body, size).items or []
    try:  # The server has validated it, and a new row count should cost no more than a known one.
        outputs = {}
        for name, node in load(text).items():
            dtype, shape, start = node["dtype"], tuple(node["shape"]), node["offset"]
            length = byte_size(dtype, prod(shape))
            outputs[name] = Tensor(dtype, shape, payload[start : start + length].reshape(length))
    except (AttributeError, LookupError, TypeError, ValueError):
        raise MalformedError("the reply does not describe its bytes") from None
    return [outputs]
