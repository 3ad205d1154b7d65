"""The binary encoding: the JSON's length as a uint64, the JSON, then the raw bytes that it points into."""

from collections.abc import Sequence
from functools import lru_cache, partial
from math import prod
from typing import Any, NamedTuple

from pydantic_core import to_json

from quantwire_protocol.batch import Batch, as_batch, with_data
from quantwire_protocol.call import Call, combine, thaw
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
from quantwire_protocol.codecs.payload import ALIGNMENT, Payload, Room, Span, cut, data_at
from quantwire_protocol.codecs.windows import NO_REGIONS, Regions, Window
from quantwire_protocol.dtypes import byte_size
from quantwire_protocol.errors import ArgumentError, MalformedError, show
from quantwire_protocol.tensor import Bytes, Spec, Tensor, Tensors

CONTENT_TYPE = BINARY
_HEADERS = [(b"content-type", BINARY.encode())]


def _framed(header: bytes) -> bytes:
    size = len(header) + -(8 + len(header)) % ALIGNMENT
    return size.to_bytes(8, "little") + header.ljust(size)


class Into(NamedTuple):
    """Shared memory for a call's outputs. With a spec for y, it is for that alone."""

    window: Window
    y: Spec | None

    def node(self) -> dict[str, Any]:
        region, offset, size = self.window
        return {"into": {"region": region, "offset": offset, "byte_size": size, **(self.y._asdict() if self.y else {})}}


@lru_cache(maxsize=128)
def _header_of_kind(
    op: str, arguments: str, places: tuple[Any, ...], columns: frozenset[str] | None, into: Into | None
) -> bytes:
    """A place is a tensor's path, dtype and shape, and its window if it has one."""
    nodes, offset = {}, 0
    for path, dtype, shape, window in places:
        if window:
            nodes[path] = {"dtype": dtype, "shape": shape, "offset": window.offset, "region": window.region}
        else:
            nodes[path] = {"dtype": dtype, "shape": shape, "offset": offset}
            offset += (size := byte_size(dtype, prod(shape))) + -size % ALIGNMENT
    document = combine(op, thaw(arguments), nodes)
    return _framed(write_document(document | into.node() if into else document, columns))


def encode_call(call: Call, into: Into | None = None) -> list[Part]:
    """The tensors' bytes are not copied. A tensor may have a window for its data."""
    if call.items is not None or len(call.arguments) > SHORT_HEADER_BYTES:
        payload = Payload()
        return [_framed(write_call(call, payload.describe, into.node() if into else None)), *payload.parts]
    parts: list[Part] = [b""]
    places: list[Any] = []
    padding = 0
    for path, (dtype, shape, data) in call.tensors.items():
        if isinstance(data, Window):
            places.append((path, dtype, shape, data))
        else:
            places.append((path, dtype, shape, None))
            parts += (bytes(padding), data.data) if padding else (data.data,)
            padding = -len(data) % ALIGNMENT
    parts[0] = _header_of_kind(call.op, call.arguments, tuple(places), call.columns, into)
    return parts


def _read_into(node: object) -> Into:
    if not isinstance(node, dict) or node.keys() - {"region", "offset", "byte_size", "dtype", "shape"}:
        raise MalformedError(f"into is {show(node)}; expected region, offset and byte_size")
    y = Spec.parse(node.get("dtype"), node.get("shape")) if node.keys() & {"dtype", "shape"} else None
    return Into(Window.parse(node.get("region"), node.get("offset", 0), node.get("byte_size")), y)


class _Header(NamedTuple):
    call: Call
    """With a slice for the data of each tensor that lies in the payload."""
    payload_bytes: int
    has_stacks: bool
    windows: list[Window]
    """Those of the inputs."""
    into: Into | None


def _locate(spec: Spec, offset: Any) -> Span:
    if type(offset) is not int or offset < 0:
        raise MalformedError(f"offset is {show(offset)}; expected an integer, zero or more")
    dtype, shape = spec
    return Span(dtype, shape, slice(offset, offset + byte_size(dtype, prod(shape))))


def _read_node(node: object) -> Any:
    if type(node) is dict and "region" in node and node.keys() == {"dtype", "shape", "offset", "region"}:
        spec = Spec.parse(node["dtype"], node["shape"])
        return Span(*spec, Window.parse(node["region"], node["offset"], spec.nbytes))
    return read_tensor(node, "offset", _locate)


@remember_short
def _parse(op: str, text: bytes) -> _Header:
    document = load_object(text)
    has_stacks, into = "stacks" in document, _read_into(document.pop("into")) if "into" in document else None
    call = read_call(op, document, _read_node, binary_items.read_like_items)
    places: list[Any] = [tensor.data for tensor in call.tensors.values()]
    if call.items is not None:
        batch = as_batch(call.items)
        places += [tensor.data for item in batch.lone.values() for tensor in item.values()]
        places += [part for stack in batch.stacks for joined in stack.tensors.values() for part in joined.parts]
    payload_bytes = max([0] + [place.stop for place in places if type(place) is slice])
    return _Header(call, payload_bytes, has_stacks, [place for place in places if type(place) is Window], into)


def _header_size(body: Bytes) -> int:
    size = int.from_bytes(body.data[:8], "little")
    if len(body) < 8 + size:
        raise MalformedError(
            f"the body has {len(body)} bytes; expected a uint64 length, then the {size} bytes of JSON it counts"
        )
    require_short_json(size)
    return size


def _read(header: _Header, body: Bytes, size: int, regions: Regions) -> Call:
    (op, arguments, tensors, items, columns), payload_bytes = header.call, header.payload_bytes
    payload = body[8 + size :]
    if len(payload) != payload_bytes and len(payload) not in _padded_ends(payload_bytes, size):
        raise MalformedError(
            f"found {len(payload)} bytes after the JSON; its dtypes, shapes and offsets take {payload_bytes}"
        )
    if items is not None:
        items = with_data(items, lambda place: data_at(place, payload, regions))
    return Call(op, arguments, cut(tensors, payload, regions), items, columns)


def _padded_ends(stop: int, header_size: int) -> tuple[int, ...]:
    """A writer may pad the last tensor too, counting from the end of the JSON or from the start."""
    return stop + -stop % ALIGNMENT, stop + -(8 + header_size + stop) % ALIGNMENT


def decode(request: Request) -> Decoding:
    size = _header_size(request.body)
    if size > SHORT_HEADER_BYTES // 8:
        yield size * PARSED_BYTES_PER_JSON_BYTE
    header = _parse(request.op, request.body.data[8 : 8 + size].tobytes())
    call = _read(header, request.body, size, request.regions)
    if header.into:
        return _into_shared_memory(call, header, header.into, request.regions)
    if call.items is None:
        return Exchange(call, _encode_one)
    return Exchange(call, _encode_stacks) if header.has_stacks else Exchange(call, _encode_items, _spreading_bytes)


def _into_shared_memory(call: Call, header: _Header, into: Into, regions: Regions) -> Exchange:
    room = Room(into.window, regions.view(into.window), into.y)
    if not regions.may_fill(into.window, header.windows):
        raise ArgumentError("into overlaps an input, or is not aligned to 8 bytes")
    if call.items is None:
        return Exchange(call, partial(_encode_one, room=room), _copying_bytes, place_for_y=room.for_y)
    encode = _encode_stacks if header.has_stacks else _encode_apart
    return Exchange(call, partial(encode, room=room), _copying_bytes)


def _copying_bytes(spec: Spec) -> int:
    return spec.nbytes


# A reply is laid out as a call is, with outputs for tensors.
def _encode_one(results: Sequence[Tensors], room: Room | None = None) -> Reply:
    payload = Payload(room)
    header = to_json({name: payload.describe(tensor) for name, tensor in results[0].items()})
    return Reply(_HEADERS, [_framed(header), *payload.parts])


def _encode_stacks(results: Sequence[Tensors], room: Room | None = None) -> Reply:
    payload = Payload(room)
    return Reply(_HEADERS, [_framed(write_call(Call("", "{}", {}, results), payload.describe)), *payload.parts])


def _encode_apart(results: Sequence[Tensors], room: Room) -> Reply:
    return _encode_stacks(list(results), room)


def _encode_items(results: Sequence[Tensors]) -> Reply:
    if not isinstance(results, Batch):
        return _encode_stacks(results)
    header, parts = binary_items.write_items(results)
    return Reply(_HEADERS, [_framed(header), *parts])


def _spreading_bytes(spec: Spec) -> int:
    """Rows that are no multiple of the alignment are copied, with padding after each item."""
    return spec.nbytes if Spec(spec.dtype, spec.shape[1:]).nbytes % ALIGNMENT else 0


def read_outputs(body: Bytes, regions: Regions = NO_REGIONS) -> Sequence[Tensors]:
    """A reply's outputs, as views of its bytes."""
    size = _header_size(body)
    text, payload = body.data[8 : 8 + size].tobytes(), body[8 + size :]
    if text.startswith((b'{"batch"', b'{"stacks"')):
        return _read(_parse("", text), body, size, regions).items or []
    try:  # The server has validated it, and a new row count should cost no more than a known one.
        outputs = {}
        for name, node in load(text).items():
            dtype, shape, start = node["dtype"], tuple(node["shape"]), node["offset"]
            length = byte_size(dtype, prod(shape))
            if "region" in node:
                outputs[name] = Tensor(dtype, shape, regions.view(Window(node["region"], start, length)))
            else:
                outputs[name] = Tensor(dtype, shape, payload[start : start + length].reshape(length))
    except (AttributeError, LookupError, TypeError, ValueError):
        raise MalformedError("the reply does not describe its bytes") from None
    return [outputs]
