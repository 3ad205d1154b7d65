"""The JSON encoding: tensors as base64 `data` or as `values`.

Their elements are cut out before the JSON is parsed, and spliced in after it is written.
"""

import json
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
import pybase64
from pydantic_core import to_json

from quantwire_protocol.batch import Joined
from quantwire_protocol.call import Call
from quantwire_protocol.codecs.base import JSON, Decoding, Exchange, Part, Reply, Request
from quantwire_protocol.codecs.document import read_call, read_tensor, write_call
from quantwire_protocol.codecs.json_payloads import Payloads, split
from quantwire_protocol.codecs.json_values import VALUES_EFFORT, from_values, load_object, values_bytes, write_values
from quantwire_protocol.codecs.number_lists import from_text
from quantwire_protocol.errors import MalformedError, show
from quantwire_protocol.tensor import Bytes, Spec, Tensor, Tensors

CONTENT_TYPE = JSON
_HOLE = re.compile(rb'(?:(?<=\],"data":)|(?<=\],"values":))(\d+)(?=\})')
_PIECE_UNITS = 24 << 10
_HEADERS = [(b"content-type", JSON.encode())]


class Writer:
    """Describes tensors with a hole where their elements go."""

    def __init__(self) -> None:
        self._fillings: list[list[Part]] = []

    def hole(self, filling: list[Part]) -> int:
        """For the `data` or `values` that follow a tensor's `shape`."""
        self._fillings.append(filling)
        return len(self._fillings) - 1

    def as_base64(self, tensor: Tensor | Joined) -> dict[str, Any]:
        tensor = tensor.whole() if isinstance(tensor, Joined) else tensor
        return {"dtype": tensor.dtype, "shape": tensor.shape, "data": self.hole([b'"', _to_base64(tensor.data), b'"'])}

    def as_values(self, tensor: Tensor | Joined) -> dict[str, Any]:
        tensor = tensor.whole() if isinstance(tensor, Joined) else tensor
        return {"dtype": tensor.dtype, "shape": tensor.shape, "values": self.hole(write_values(tensor))}

    def finish(self, text: bytes) -> list[Part]:
        if not self._fillings:
            return [text]
        first, *rest = _HOLE.split(text)
        parts: list[Part] = [first]
        for index, after in zip(rest[::2], rest[1::2], strict=True):
            parts += (*self._fillings[int(index)], after)
        return parts


def _in_pieces(convert: Callable[[memoryview], bytes], source: memoryview, unit: int, size: int) -> Bytes:
    """pybase64 allocates its result, and faulting in that memory takes ten times as long as the conversion.

    So it gets a piece at a time, and the results go to an array, which has huge pages.
    """
    result, filled = np.empty(size, np.uint8), 0
    for start in range(0, len(source), unit * _PIECE_UNITS):
        if filled != start // unit * (7 - unit):
            raise ValueError("padding before the end")
        piece = convert(source[start : start + unit * _PIECE_UNITS])
        result.data[filled : filled + len(piece)] = piece
        filled += len(piece)
    return result[:filled]


def _to_base64(data: Bytes) -> memoryview:
    return _in_pieces(pybase64.b64encode, data.data, 3, (len(data) + 2) // 3 * 4).data


def _strictly_decoded(text: memoryview) -> Bytes:
    return _in_pieces(partial(pybase64.b64decode, validate=True), text, 4, (len(text) + 3) // 4 * 3)


def _from_base64(text: memoryview | str) -> Bytes:
    if isinstance(text, memoryview):
        with suppress(ValueError):
            return _strictly_decoded(text)
    try:
        # JSON writers escape "/", "+" or "=", and base64 tools wrap their lines.
        unescaped = text if isinstance(text, str) else json.loads(b'"%b"' % bytes(text))
        return _strictly_decoded(memoryview(unescaped.encode().translate(None, b" \t\r\n")))
    except ValueError as error:
        raise MalformedError(f"data is not standard base64: {error}") from None


def values_reader(payloads: Payloads) -> Callable[..., Tensor]:
    """`from_values`, for a document that `split` left these payloads out of."""

    def read(values: object, dtype: object = "float32", shape: object = None) -> Tensor:
        match values:
            case [str(stand_in)] if stand_in in payloads:
                return from_text(payloads.pop(stand_in), dtype, shape)
        return from_values(values, dtype, shape)

    return read


def tensor_reader(payloads: Payloads) -> Callable[[Any], Tensor]:
    """Reads tensors from a document that `split` left these payloads out of."""

    def locate(spec: Spec, data: Any) -> Tensor:
        text = payloads.pop(data, None) if type(data) is int else data
        if not isinstance(text, memoryview | str):
            raise MalformedError(f"data is {show(data)}; expected a base64 string (numbers go in values)")
        decoded = _from_base64(text)
        spec.require_bytes(len(decoded))
        return Tensor(*spec, decoded)

    return partial(read_tensor, key="data", locate=locate, read_values=values_reader(payloads))


def _wants_values(document: dict[str, Any]) -> list[bool]:
    """For each call, whether its x came as values."""
    items = document.get("batch")
    nodes = [
        item.get("x", document.get("x")) if isinstance(item, dict) else None
        for item in (items if isinstance(items, list) else [document])
    ]
    return [not (isinstance(node, dict) and "data" in node) for node in nodes]


def decode(request: Request) -> Decoding:
    yield len(request.body)
    skeleton, payloads, parsing_bytes = split(request.body.data)
    yield parsing_bytes
    document = load_object(skeleton)
    has_stacks = "stacks" in document
    wants_values = [int not in map(type, payloads)] if has_stacks else _wants_values(document)
    call = read_call(request.op, document, tensor_reader(payloads))

    def encode(results: Sequence[Tensors]) -> Reply:
        writer = Writer()
        forms = [writer.as_values if as_values else writer.as_base64 for as_values in wants_values]
        if has_stacks and call.is_batch:
            return Reply(_HEADERS, writer.finish(write_call(Call("", "{}", {}, results), forms[0])))
        described = [
            {name: describe(tensor) for name, tensor in outputs.items()}
            for outputs, describe in zip(results, forms, strict=True)
        ]
        return Reply(_HEADERS, writer.finish(to_json(described[0] if call.items is None else {"batch": described})))

    return (
        Exchange(call, encode, values_bytes, VALUES_EFFORT)
        if any(wants_values)
        else Exchange(call, encode, _base64_bytes)
    )


def _base64_bytes(spec: Spec) -> int:
    return spec.nbytes * 4 // 3


def encode_call(call: Call) -> list[Part]:
    writer = Writer()
    return writer.finish(write_call(call, writer.as_base64))


def read_outputs(body: Bytes) -> Sequence[Tensors]:
    skeleton, payloads, _ = split(body.data)
    reply = read_call("", load_object(skeleton), tensor_reader(payloads))
    return [reply.tensors] if reply.items is None else reply.items
