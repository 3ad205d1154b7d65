"""The Open Inference Protocol (KServe v2) and its binary-tensor extension."""

from functools import partial
from math import prod
from typing import Any, NamedTuple

from pydantic_core import to_json

from quantwire_protocol.call import Arguments, Call, freeze, separate
from quantwire_protocol.codecs.base import (
    JSON,
    SHORT_HEADER_BYTES,
    Decoding,
    Exchange,
    Part,
    Reply,
    Request,
    remember_short,
)
from quantwire_protocol.codecs.binary import Placed, Span, cut
from quantwire_protocol.codecs.json_text import Writer, tensor_reader
from quantwire_protocol.codecs.json_values import (
    PARSED_BYTES_PER_JSON_BYTE,
    from_values,
    literal,
    load_object,
    require_short_json,
    values_bytes,
    write_values,
)
from quantwire_protocol.dtypes import BITS
from quantwire_protocol.errors import ArgumentError, MalformedError, QuantwireError, show
from quantwire_protocol.tensor import Spec, Tensor, Tensors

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
_JSON_HEADERS = [(b"content-type", JSON.encode())]


class _Header(NamedTuple):
    arguments: str
    placed: Placed
    binary_bytes: int
    reply: dict[str, str]
    wanted: dict[str, bool]
    """The outputs asked for, if any are, and whether each is to be binary."""
    binary_by_default: bool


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
        if unsupported := {"classification", "shared_memory_region"} & _member(item, "parameters", dict, {}).keys():
            raise ArgumentError(f"{show(name)} asks for {unsupported.pop()}, which this server does not offer")
        named[name] = item
    return named


def _input(item: dict[str, Any], start: int) -> Span | Tensor:
    datatype = _member(item, "datatype", str)
    if datatype not in _DTYPES:
        raise MalformedError(f"datatype is {show(datatype)}; expected one of {', '.join(_DTYPES)}")
    spec = Spec.parse(_DTYPES[datatype], item.get("shape"))
    parameters = item.get("parameters") or {}
    if "binary_data_size" not in parameters:
        return from_values(_member(item, "data", list), *spec)
    if item.get("data"):
        raise MalformedError("it has both data and binary_data_size; expected one of them")
    spec.require_bytes(_member(parameters, "binary_data_size", int))
    return Span(*spec, start, start + spec.nbytes)


def _bind(op: str, arguments: Arguments, inputs: Placed) -> Placed:
    """An input is the argument of its own name, unless a parameter or a step names it."""
    read_inline, named = tensor_reader({}), set()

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


@remember_short
def _parse(op: str, text: bytes) -> _Header:
    document = load_object(text)
    inputs: Placed = {}
    position = 0
    for name, item in _named(document, "inputs").items():
        try:
            at = inputs[name] = _input(item, position)
        except QuantwireError as error:
            raise error.within(f"input {show(name)}") from None
        position = at.stop if isinstance(at, Span) else position
    parameters = _member(document, "parameters", dict, {})
    arguments = {
        name: literal(value) if isinstance(value, str) else value
        for name, value in parameters.items()
        if name not in _RESERVED and not name.startswith(_RESERVED_PREFIXES)
    }
    placed = _bind(op, arguments, inputs)
    binary = _member(parameters, "binary_data_output", bool, False)
    wanted = {
        name: _member(item.get("parameters") or {}, "binary_data", bool, binary)
        for name, item in _named(document, "outputs").items()
    }
    reply = {"model_name": op, "model_version": VERSION}
    if document.get("id") is not None:
        reply["id"] = _member(document, "id", str).encode(errors="replace").decode()
    return _Header(freeze(arguments), placed, position, reply, wanted, binary)


def _encode(header: _Header, results: list[Tensors]) -> Reply:
    (outputs,) = results
    described: list[dict[str, Any]] = []
    parts: list[Part] = []
    writer = Writer()
    for name, binary in (header.wanted or dict.fromkeys(outputs, header.binary_by_default)).items():
        if name not in outputs:
            raise ArgumentError(f"there is no output {show(name)}; this call gives {', '.join(outputs)}")
        tensor = outputs[name] if outputs[name].dtype in DATATYPES else outputs[name].as_storage(name)
        entry: dict[str, Any] = {"name": name, "datatype": DATATYPES[tensor.dtype], "shape": tensor.shape}
        if binary:
            entry["parameters"] = {"binary_data_size": len(tensor.data)}
            parts.append(tensor.data.data)
        else:
            entry["data"] = writer.hole(write_values(tensor, flat=True))
        described.append(entry)
    text = writer.finish(to_json({**header.reply, "outputs": described}))
    if not parts:
        return Reply(_JSON_HEADERS, text)
    headers = [(b"content-type", b"application/octet-stream"), (HEADER_LENGTH, b"%d" % sum(map(len, text)))]
    return Reply(headers, text + parts)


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
    require_short_json(size)
    if size > SHORT_HEADER_BYTES // 8:
        yield size * PARSED_BYTES_PER_JSON_BYTE
    header = _parse(request.op, body[:size].tobytes())
    if len(body) - size != header.binary_bytes:
        raise MalformedError(f"found {len(body) - size} bytes after the JSON; its inputs take {header.binary_bytes}")
    all_binary = all(header.wanted.values()) if header.wanted else header.binary_by_default
    call = Call(request.op, header.arguments, cut(header.placed, body[size:]))
    return Exchange(call, partial(_encode, header), None if all_binary else _as_values_bytes)
