"""The data routes in the OpenAPI document, derived from the table of ops."""

from typing import Any

from quantwire_protocol.codecs import base as codecs
from quantwire_protocol.codecs.document import MAX_BATCH_ITEMS
from quantwire_protocol.dtypes import DTYPES
from quantwire_protocol.errors import QuantwireError
from quantwire_protocol.ops import MAX_STEPS, OPS, Chain, Op
from quantwire_protocol.ops.fields import TAKES_TENSOR
from quantwire_protocol.tensor import MAX_RANK

Schema = dict[str, Any]


def _ref(name: str) -> Schema:
    return {"$ref": f"#/components/schemas/{name}"}


def _object(properties: Schema, required: list[str]) -> Schema:
    return {"type": "object", "properties": properties, "required": required, "additionalProperties": False}


def _shared_schemas() -> dict[str, Schema]:
    dtype = {"type": "string", "enum": list(DTYPES)}
    shape = {"type": "array", "items": {"type": "integer", "minimum": 0}, "maxItems": MAX_RANK}
    number = {"anyOf": [{"type": "number"}, {"type": "string", "enum": ["NaN", "Infinity", "-Infinity"]}]}
    data = {"type": "string", "contentEncoding": "base64", "description": "Row-major, little-endian"}
    values = {"anyOf": [number, _ref("Values")]}
    named = {"type": "object", "additionalProperties": _ref("Tensor")}
    counts = {"type": "array", "items": {"type": "integer", "minimum": 0}, "minItems": 1}
    return {
        "Values": {"type": "array", "items": values},
        "Tensor": {
            "description": "Base64 data, values with a dtype, or a bare list of float32 values",
            "anyOf": [
                _object({"dtype": dtype, "shape": shape, "data": data}, ["dtype", "shape", "data"]),
                _object({"dtype": dtype, "shape": shape, "values": values}, ["values"]),
                _ref("Values"),
            ],
        },
        "Outputs": named,
        "Stack": _object({"items": counts, "rows": counts, "by_row": named, "by_item": named}, ["items", "rows"]),
        "BatchOutputs": _object(
            {"batch": {"type": "array", "items": _ref("Outputs")}, "stacks": {"type": "array", "items": _ref("Stack")}},
            ["batch"],
        ),
        "Error": _object({"error": {"type": "string"}, "code": {"type": "string"}}, ["error", "code"]),
    }


def _with_tensors(schema: Any) -> Any:
    if isinstance(schema, list):
        return [_with_tensors(each) for each in schema]
    if not isinstance(schema, dict):
        return schema
    return (
        _ref("Tensor")
        if TAKES_TENSOR.keys() <= schema.keys()
        else {key: _with_tensors(each) for key, each in schema.items()}
    )


def _arguments(op: type[Op]) -> tuple[Schema, list[str]]:
    schema = _with_tensors(op.model_json_schema())
    if op is Chain:
        steps = [_step(each) for each in OPS.values() if each is not Chain]
        schema["properties"]["steps"] = {
            "type": "array",
            "items": {"anyOf": steps},
            "minItems": 1,
            "maxItems": MAX_STEPS,
        }
    return schema["properties"], schema.get("required", [])


def _step(op: type[Op]) -> Schema:
    properties, required = _arguments(op)
    return _object({"op": {"const": op.op}, **properties}, ["op", *required])


def _request(op: type[Op]) -> Schema:
    properties, required = _arguments(op)
    item = _object(dict.fromkeys(("x", *op.tensor_arguments), _ref("Tensor")), [])
    batch = {"type": "array", "items": item, "maxItems": MAX_BATCH_ITEMS, "description": "In place of x"}
    stacks = {"type": "array", "items": _ref("Stack"), "description": "Like items of a batch, end to end"}
    schema = _object({"x": _ref("Tensor"), **properties, "batch": batch, "stacks": stacks}, [])
    return schema | {"anyOf": [{"required": ["x", *required]}, {"required": ["batch"]}, {"required": ["stacks"]}]}


def _operation(op: type[Op]) -> Schema:
    raw = {"schema": {"type": "string", "format": "binary"}}
    others = dict.fromkeys((codecs.BINARY, codecs.ARROW_STREAM, codecs.ARROW_FILE), raw)
    outputs = {"schema": {"anyOf": [_ref("Outputs"), _ref("BatchOutputs")]}}
    refusals = {
        str(kind.status): {"description": kind.__doc__, "content": {codecs.JSON: {"schema": _ref("Error")}}}
        for kind in QuantwireError.__subclasses__()
        if kind.status and kind.__module__ == QuantwireError.__module__
    }
    body = {codecs.JSON: {"schema": _ref(op.__name__), "example": op.example}, **others}
    return {
        "tags": ["ops"],
        "operationId": op.op,
        "summary": op.op,
        "description": op.__doc__,
        "security": [{}, {"key": []}],
        "requestBody": {"required": True, "content": body},
        "responses": {"200": {"description": "The outputs", "content": {codecs.JSON: outputs, **others}}, **refusals},
    }


def with_ops(document: Schema) -> Schema:
    """Pipelines are left out: this document is served without a key."""
    paths = {f"/v1/ops/{name}": {"post": _operation(op)} for name, op in OPS.items()}
    schemas = _shared_schemas() | {op.__name__: _request(op) for op in OPS.values()}
    components = {"schemas": schemas, "securitySchemes": {"key": {"type": "http", "scheme": "bearer"}}}
    return document | {"paths": paths | document["paths"], "components": components}
