"""The Open Inference Protocol (KServe v2) with its binary-tensor and shared-memory extensions."""

from collections.abc import Sequence
from functools import partial
from math import prod
from operator import attrgetter
from typing import Any

from pydantic_core import to_json

from quantwire_protocol.call import Arguments, Call, freeze, separate
from quantwire_protocol.codecs.base import (
    JSON,
    SHORT_HEADER_BYTES,
    Decoding,
    Exchange,
    Reply,
    Request,
    remember_short,
)
from quantwire_protocol.codecs.json_payloads import Payloads, split
from quantwire_protocol.codecs.json_text import Writer, tensor_reader, values_reader
from quantwire_protocol.codecs.json_values import (
    VALUES_EFFORT,
    literal,
    load_object,
    values_bytes,
    write_values,
)
from quantwire_protocol.codecs.payload import Placed, Span, cut
from quantwire_protocol.codecs.windows import Regions, Window
from quantwire_protocol.dtypes import BITS
from quantwire_protocol.errors import ArgumentError, MalformedError, QuantwireError, show
from quantwire_protocol.tensor import MAIN_OUTPUT, Bytes, Spec, Tensor, Tensors

HEADER_LENGTH = b"inference-header-content-length"
VERSION = "1"
DATATYPES = {
    "float64": "FP64",
    "float32": "FP32",
    "float16": "FP16",
    "bfloat16": "BF16",
    **{dtype: dtype.upper() for dtype in ("int64", "int32", "uint32", "int16", "uint16", "int8", "uint8")},
}
_DTYPES = {datatype: dtype for dtype, datatype in DATATYPES.items()}
# The protocol's own parameters, and those that NVIDIA's and KServe's clients add.
_RESERVED = {"binary_data_output", "content_type", "headers", "priority", "timeout"}
_RESERVED_PREFIXES = ("sequence_", "triton_")
_REGION, _OFFSET, _SIZE = "shared_memory_region", "shared_memory_offset", "shared_memory_byte_size"
_JSON_HEADERS = [(b"content-type", JSON.encode())]


class _Header:
    """All that a request's JSON says."""

    def __init__(self, op: str, skeleton: bytes, payloads: Payloads) -> None:
        document = load_object(skeleton)
        inputs, self.binary_bytes = _inputs(document, payloads)
        parameters = _member(document, "parameters", dict, {})
        arguments = {
            name: literal(value) if isinstance(value, str) else value
            for name, value in parameters.items()
            if name not in _RESERVED and not name.startswith(_RESERVED_PREFIXES)
        }
        self.placed = _bind(op, arguments, inputs, payloads)
        self.arguments = freeze(arguments)
        self._is_binary = _member(parameters, "binary_data_output", bool, False)
        asked = {name: item.get("parameters") or {} for name, item in _named(document, "outputs").items()}
        self.input_windows = [at.data for at in self.placed.values() if isinstance(at.data, Window)]
        self.output_windows = {name: window for name, each in asked.items() if (window := _window(each))}
        self._wanted: dict[str, bool] = {
            name: name in self.output_windows or _member(each, "binary_data", bool, self._is_binary)
            for name, each in asked.items()
        }
        """The outputs asked for, if any are, and whether each is to be binary."""
        self.is_all_binary = all(self._wanted.values()) if self._wanted else self._is_binary
        self._identity = {"model_name": op, "model_version": VERSION}
        if document.get("id") is not None:
            self._identity["id"] = _member(document, "id", str).encode(errors="replace").decode()
        self._description: Reply | None = None

    def encode(self, results: Sequence[Tensors], shared: "_SharedOutputs | None" = None) -> Reply:
        (outputs,) = results
        chosen, parts = {}, []
        for name in self._wanted or outputs:
            if name not in outputs:
                raise ArgumentError(f"there is no output {show(name)}; this call gives {', '.join(outputs)}")
            tensor = chosen[name] = (
                outputs[name] if outputs[name].dtype in DATATYPES else outputs[name].as_storage(name)
            )
            if self._wanted.get(name, self._is_binary) and name not in self.output_windows:
                parts.append(tensor.data.data)
        if shared:
            shared.write(chosen)
        headers, text = description = self._description or self._describe(chosen, has_binary=bool(parts))
        if self.is_all_binary:  # The same JSON always gives the same dtypes and shapes.
            self._description = description
        return Reply(headers, [*text, *parts])

    def _describe(self, outputs: Tensors, *, has_binary: bool) -> Reply:
        """A reply up to its binary data."""
        writer, described = Writer(), []
        for name, tensor in outputs.items():
            entry: dict[str, Any] = {"name": name, "datatype": DATATYPES[tensor.dtype], "shape": tensor.shape}
            if window := self.output_windows.get(name):
                entry["parameters"] = {_REGION: window.region, _SIZE: len(tensor.data), _OFFSET: window.offset}
            elif self._wanted.get(name, self._is_binary):
                entry["parameters"] = {"binary_data_size": len(tensor.data)}
            else:
                entry["data"] = writer.hole(write_values(tensor, flat=True))
            described.append(entry)
        text = writer.finish(to_json({**self._identity, "outputs": described}))
        if not has_binary:
            return Reply(_JSON_HEADERS, text)
        return Reply(
            [(b"content-type", b"application/octet-stream"), (HEADER_LENGTH, b"%d" % sum(map(len, text)))], text
        )


class _SharedOutputs:
    """The outputs of one call that go to shared memory."""

    def __init__(self, header: _Header, regions: Regions) -> None:
        self._rooms = {name: regions.view(window) for name, window in header.output_windows.items()}
        y = header.output_windows.get(MAIN_OUTPUT)
        self._may_fill_y = y and regions.may_fill(y, header.input_windows)
        self._y: Bytes | None = None

    def _room(self, name: str, size: int) -> Bytes:
        if size > len(room := self._rooms[name]):
            raise ArgumentError(f"the output {name} takes {size} bytes, and its {_SIZE} is {len(room)}")
        return room[:size]

    def place_for_y(self, spec: Spec) -> Bytes | None:
        if self._may_fill_y:
            if spec.dtype not in DATATYPES:
                spec.as_storage(MAIN_OUTPUT)  # It may refuse, which it must before anything is written.
            self._y = self._room(MAIN_OUTPUT, spec.nbytes)
        return self._y

    def write(self, outputs: Tensors) -> None:
        for name, room in {name: self._room(name, len(outputs[name].data)) for name in self._rooms}.items():
            if outputs[name].data is not self._y:
                room[:] = outputs[name].data


def _window(parameters: dict[str, Any]) -> Window | None:
    if not parameters.keys() & {_REGION, _SIZE}:
        return None
    return Window.parse(_member(parameters, _REGION, str), parameters.get(_OFFSET, 0), _member(parameters, _SIZE, int))


@remember_short
def _parse(op: str, text: bytes) -> _Header:
    skeleton, payloads, _ = split(memoryview(text))
    return _Header(op, skeleton, payloads)


def _member(owner: dict[str, Any], key: str, kind: type, default: Any = None) -> Any:
    value = default if owner.get(key) is None else owner[key]
    if type(value) is not kind:
        expected = {dict: "an object", list: "a list", str: "a string", int: "an integer", bool: "a boolean"}
        raise MalformedError(f"{key} is {show(value)}; expected {expected[kind]}")
    return value


def _named(document: dict[str, Any], key: str) -> dict[str, dict[str, Any]]:
    named = {}
    for item in _member(document, key, list, []):
        name = _member(item if isinstance(item, dict) else {}, "name", str)
        if name in named:
            raise MalformedError(f"{show(name)} appears twice in {key}; expected it once")
        if "classification" in _member(item, "parameters", dict, {}):
            raise ArgumentError(f"{show(name)} asks for classification, which this server does not offer")
        named[name] = item
    return named


def _input(item: dict[str, Any], start: int, payloads: Payloads) -> Span | Tensor:
    datatype = _member(item, "datatype", str)
    if datatype not in _DTYPES:
        raise MalformedError(f"datatype is {show(datatype)}; expected one of {', '.join(_DTYPES)}")
    spec = Spec.parse(_DTYPES[datatype], item.get("shape"))
    parameters = item.get("parameters") or {}
    if window := _window(parameters):
        if item.get("data") or "binary_data_size" in parameters:
            raise MalformedError("it has both data and a region of shared memory; expected one of them")
        spec.require_bytes(window.size)
        return Span(*spec, window)
    if "binary_data_size" not in parameters:
        return values_reader(payloads)(_member(item, "data", list), *spec)
    if item.get("data"):
        raise MalformedError("it has both data and binary_data_size; expected one of them")
    spec.require_bytes(_member(parameters, "binary_data_size", int))
    return Span(*spec, slice(start, start + spec.nbytes))


def _bind(op: str, arguments: Arguments, inputs: Placed, payloads: Payloads) -> Placed:
    """An input is the argument of its own name, unless a parameter or a step names it."""
    read_inline, named = tensor_reader(payloads), set()

    def resolve(value: Any) -> Span | Tensor:
        if not isinstance(value, str):
            return read_inline(value)
        if value not in inputs:
            raise ArgumentError(f"there is no input {show(value)}; the request has {show(list(inputs))}")
        named.add(value)
        return inputs[value]

    placed = separate(op, arguments, resolve)
    direct = {name: at for name, at in inputs.items() if name == "x" or name not in named}
    if twice := placed.keys() & direct.keys():
        raise ArgumentError(f"{show(min(twice))} is both an input and a parameter; expected it once")
    return direct | placed


def _inputs(document: dict[str, Any], payloads: Payloads) -> tuple[Placed, int]:
    """The inputs, and how many bytes after the JSON they take."""
    inputs: Placed = {}
    position = 0
    for name, item in _named(document, "inputs").items():
        try:
            at = inputs[name] = _input(item, position, payloads)
        except QuantwireError as error:
            raise error.within(f"input {show(name)}") from None
        position = at.data.stop if isinstance(at.data, slice) else position
    return inputs, position


def _as_values_bytes(spec: Spec) -> int:
    return values_bytes(Spec(spec.dtype, (prod(spec.shape) * min(BITS[spec.dtype], 8) // 8,)))


def decode(request: Request) -> Decoding:
    body = request.body
    declared = request.headers.get(HEADER_LENGTH)
    size = len(body) if declared is None else int(declared) if declared.isdigit() and len(declared) < 20 else 0
    if declared is not None and not 0 < size <= len(body):
        raise MalformedError(
            f"Inference-Header-Content-Length is {show(declared.decode('latin-1'))}; "
            f"expected the length of the JSON, from 1 to the body's {len(body)} bytes"
        )
    if size <= SHORT_HEADER_BYTES // 8:
        header = _parse(request.op, body.data[:size].tobytes())
    else:
        yield size
        skeleton, payloads, parsing_bytes = split(body.data[:size])
        yield parsing_bytes
        header = _Header(request.op, skeleton, payloads)
    if len(body) - size != header.binary_bytes:
        raise MalformedError(f"found {len(body) - size} bytes after the JSON; its inputs take {header.binary_bytes}")
    call = Call(request.op, header.arguments, cut(header.placed, body[size:], request.regions))
    if header.output_windows:
        shared = _SharedOutputs(header, request.regions)
        encoding_bytes = attrgetter("nbytes") if header.is_all_binary else _as_values_bytes
        return Exchange(call, partial(header.encode, shared=shared), encoding_bytes, 1, shared.place_for_y)
    return Exchange(call, header.encode, None if header.is_all_binary else _as_values_bytes, VALUES_EFFORT)
