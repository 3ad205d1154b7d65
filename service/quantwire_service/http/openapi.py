"""The data routes in the OpenAPI document, derived from the table of ops and from the pipelines.

It keeps to what client generators get right. No schema refers to itself. Defaults are only described, since
TypeScript would require them. For Java, no `anyOf` holds a list, which would not compile, and a list that may be left
out is nullable, or it would be sent empty.
"""

import re
from collections import Counter
from collections.abc import Iterable
from functools import cache
from math import prod
from typing import Any

from quantwire_protocol.codecs import base as codecs
from quantwire_protocol.codecs.document import MAX_BATCH_ITEMS
from quantwire_protocol.dtypes import DTYPES
from quantwire_protocol.errors import QuantwireError
from quantwire_protocol.ops import MAX_STEPS, OPS, Chain, Op
from quantwire_protocol.ops.fields import TAKES_TENSOR
from quantwire_protocol.ops.help import argument_help
from quantwire_protocol.tensor import MAX_RANK

Schema = dict[str, Any]
NEEDS_KEY: Schema = {"security": [{"key": []}, {}]}
_MOST_EXAMPLE_VALUES = 4096
_STEPS = [op for op in OPS.values() if op is not Chain]


def _ref(name: str) -> Schema:
    return {"$ref": f"#/components/schemas/{name}"}


def _object(properties: Schema, required: Iterable[str] = ()) -> Schema:
    schema = {"type": "object", "properties": properties, "additionalProperties": False}
    return schema | ({"required": names} if (names := list(required)) else {})


def _optional_list(items: Schema, description: str, **more: int) -> Schema:
    return {"type": ["array", "null"], "items": items, "description": description, **more}


def _shared_schemas() -> dict[str, Schema]:
    size, numbers = {"type": "integer", "minimum": 0}, 'Nested lists of numbers, "NaN", "Infinity" and "-Infinity"'
    tensor = {
        "dtype": _ref("DType"),
        "shape": _optional_list(size, "Required with data", maxItems=MAX_RANK),
        "data": {"type": "string", "description": "Base64 of the row-major, little-endian bytes"},
        "values": {"description": f"In place of data. {numbers}"},
    }
    or_list = {"type": ["object", "array"], "items": {}, "description": f"A tensor, or as float32: {numbers}"}
    named, counts = {"type": "object", "additionalProperties": _ref("Tensor")}, {"type": "array", "items": size}
    outputs = {name: _ref("Tensor") for op in OPS.values() for name in op.outputs}
    in_batch = {
        "batch": _optional_list(_ref("ItemOutputs"), "The outputs of a batch's items"),
        "stacks": _optional_list(_ref("Stack"), "Those of the items that came as stacks"),
    }
    steps = {op.op: _ref(f"{op.__name__}Step") for op in _STEPS}
    mapping = {name: step["$ref"] for name, step in steps.items()}
    return {
        "DType": {"type": "string", "enum": list(DTYPES)},
        "Tensor": _object(tensor),
        "Input": _object(tensor) | or_list,
        "InputOrNumber": {"anyOf": [{"type": "number"}, _ref("Input")]},
        "Item": {"type": "object", "additionalProperties": _ref("Input"), "description": "Tensors by name"},
        "Stack": _object({"items": counts, "rows": counts, "by_row": named, "by_item": named}, ["items", "rows"]),
        "Step": {"oneOf": list(steps.values()), "discriminator": {"propertyName": "op", "mapping": mapping}},
        "ItemOutputs": _object(outputs),
        "Outputs": _object(outputs | in_batch),
        "Error": _object({"error": {"type": "string"}, "code": {"type": "string"}}, ["error", "code"]),
    }


def _argument(schema: Schema) -> Schema:
    """From pydantic's form of it, without null, which is the same as leaving it out."""
    choices = [each for each in schema.get("anyOf", [schema]) if each.get("type") != "null"]
    if any(TAKES_TENSOR.keys() <= each.keys() for each in choices):
        return _ref("InputOrNumber" if len(choices) > 1 else "Input")
    kept = [{key: value for key, value in each.items() if key not in ("default", "title")} for each in choices]
    return _ref("DType") if kept[0].get("enum") == list(DTYPES) else kept[0] if len(kept) == 1 else {}


def _arguments(op: type[Op]) -> Schema:
    """With x."""
    schemas = {"x": _ref("Input")} | {
        name: _argument(each) for name, each in op.model_json_schema()["properties"].items()
    }
    if op is Chain:
        schemas["steps"] = {"type": "array", "items": _ref("Step"), "minItems": 1, "maxItems": MAX_STEPS}
    return {name: schemas[name] | {"description": text} for name, text in argument_help(op).items()}


def _request(arguments: Schema, required: Iterable[str] = ()) -> Schema:
    in_batch = {
        "batch": _optional_list(_ref("Item"), "Many items in place of x", maxItems=MAX_BATCH_ITEMS),
        "stacks": _optional_list(_ref("Stack"), "Like items of a batch, end to end"),
    }
    return _object(arguments | in_batch, required)


@cache
def _schemas() -> dict[str, Schema]:
    schemas = _shared_schemas() | {"PipelineCall": _request({"x": _ref("Input"), "x_dtype": _ref("DType")})}
    for op in OPS.values():
        arguments, required = _arguments(op), [name for name, field in op.model_fields.items() if field.is_required()]
        # A batch's items may bring the tensors.
        schemas[op.__name__] = _request(arguments, [name for name in required if name not in op.tensor_arguments])
        if op in _STEPS:
            named = {"op": {"type": "string", "enum": [op.op]}} | arguments
            schemas[f"{op.__name__}Step"] = _object({k: v for k, v in named.items() if k != "x"}, ["op", *required])
    return schemas


def _operation(request: str, example: object, **about: object) -> Schema:
    raw = {"schema": {"type": "string", "format": "binary"}}
    others = dict.fromkeys((codecs.BINARY, codecs.ARROW_STREAM, codecs.ARROW_FILE), raw)
    refusals = {
        str(kind.status): {"description": kind.__doc__, "content": {codecs.JSON: {"schema": _ref("Error")}}}
        for kind in QuantwireError.__subclasses__()
        if kind.status and kind.__module__ == QuantwireError.__module__
    }
    body = {codecs.JSON: {"schema": _ref(request), "example": example}, **others}
    answer = {"description": "The outputs", "content": {codecs.JSON: {"schema": _ref("Outputs")}, **others}}
    return {
        "post": about
        | NEEDS_KEY
        | {"requestBody": {"required": True, "content": body}, "responses": {"200": answer, **refusals}}
    }


def _of_pipeline(pipeline: dict[str, Any], operation_id: str) -> Schema:
    dtype, shape = pipeline["input"]["dtype"], pipeline["input"]["shape"]
    sizes = [1 if size < 0 else size for size in shape]
    values = [1] * prod(sizes) if prod(sizes) <= _MOST_EXAMPLE_VALUES else []
    steps = ", ".join(pipeline["steps"])
    returns = ", ".join(f"{name}: {each['dtype']} {each['shape']}" for name, each in pipeline["outputs"].items())
    return _operation(
        "PipelineCall",
        {"x": {"dtype": dtype, "shape": sizes, "values": values}},
        tags=["pipelines"],
        operationId=operation_id,
        summary=pipeline["name"],
        description=f"{steps}. It takes x: {dtype} {shape}, and returns {returns}; -1 is any size.",
    )


def with_ops(document: Schema, pipelines: list[dict[str, Any]]) -> Schema:
    """The pipelines are as the catalog describes them."""
    paths = {
        f"/v1/ops/{name}": _operation(
            op.__name__, op.example, tags=["ops"], operationId=name, summary=name, description=op.__doc__
        )
        for name, op in OPS.items()
    }
    taken: Counter[str] = Counter()
    for pipeline in pipelines:
        # Generators make one identifier of a-b, a.b and aB.
        name = re.sub(r"\W", "_", pipeline["name"])
        taken[folded := name.lower().replace("_", "")] += 1
        operation_id = f"pipeline_{name}" + (f"_{taken[folded]}" if taken[folded] > 1 else "")
        paths[f"/v1/ops/{pipeline['name']}"] = _of_pipeline(pipeline, operation_id)
    components = {"schemas": _schemas(), "securitySchemes": {"key": {"type": "http", "scheme": "bearer"}}}
    return document | {"paths": paths | document["paths"], "components": components}
