"""The document that the JSON and binary encodings share: arguments in, outputs out, one call or a batch."""

import json
from collections.abc import Callable
from typing import Any, TypeVar

from pydantic_core import to_json

from quantwire_protocol.call import Arguments, Call, combine, freeze, quoted, separate
from quantwire_protocol.codecs.json_values import from_values
from quantwire_protocol.errors import ArgumentError, MalformedError, QuantwireError, TooLargeError, show
from quantwire_protocol.ops.fields import is_tensor
from quantwire_protocol.tensor import Spec, Tensor, Tensors

T = TypeVar("T")
MAX_BATCH_ITEMS = 4096
MAX_SHARED_TENSORS = 128  # Above what the longest chain takes.


def read_tensor(node: object, key: str, locate: Callable[[Spec, Any], T]) -> Tensor | T:
    """A tensor written as values, or whatever `locate` makes of one whose bytes `key` points to."""
    if isinstance(node, list):
        return from_values(node)
    if isinstance(node, dict):
        if node.keys() == {"dtype", "shape", key}:
            return locate(Spec.parse(node["dtype"], node["shape"]), node[key])
        if "values" in node and node.keys() <= {"dtype", "shape", "values"}:
            return from_values(node["values"], node.get("dtype", "float32"), node.get("shape"))
    found = f"the keys {show(list(node))}" if isinstance(node, dict) else show(node)
    raise MalformedError(f"found {found}; expected a tensor: dtype, shape and {key}, or dtype and values")


def _read_item(item: object, shared: Tensors, convert: Callable[[Any], Any]) -> Tensors:
    if not isinstance(item, dict):
        raise ArgumentError(f"found {show(item)}; expected an object of tensor arguments")
    own = {}
    for path, node in item.items():
        if not is_tensor(node):
            raise ArgumentError(f"{show(path)} is not a tensor; give it beside the batch")
        if path in shared:
            raise ArgumentError(f"{show(path)} is also given beside the batch; expected it once")
        try:
            own[path] = convert(node)
        except QuantwireError as error:
            raise error.within(quoted(path)) from None
    return own


def read_call(op: str, document: Arguments, convert: Callable[[Any], Any]) -> Call:
    """Takes the document apart. The call's tensors are whatever `convert` makes of them."""
    given, columns = document.pop("batch", None), document.pop("per_row", None)
    if columns is not None:
        if not isinstance(columns, list) or len(columns) > MAX_SHARED_TENSORS or {*map(type, columns)} != {str}:
            raise ArgumentError(f"per_row is {show(columns)}; expected a list of tensor arguments' names")
        columns = frozenset(columns)
    shared = separate(op, document, convert)
    if len(shared) > MAX_SHARED_TENSORS:
        raise ArgumentError(f"found {len(shared)} tensor arguments, more than any op takes")
    if given is None:
        return Call(op, freeze(document), shared, None, columns)
    if not isinstance(given, list):
        raise ArgumentError(f"batch is {show(given)}; expected a list of objects")
    if len(given) > MAX_BATCH_ITEMS:
        raise TooLargeError(f"batch has {len(given)} items; expected at most {MAX_BATCH_ITEMS}")
    items: list[Tensors] = []
    try:
        for item in given:
            items.append(_read_item(item, shared, convert))
    except QuantwireError as error:
        raise error.within(f"batch item {len(items)}") from None
    return Call(op, freeze(document), shared, items, columns)


def write_call(call: Call, describe: Callable[[Tensor], object]) -> bytes:
    """Undoes `read_call`."""
    document: Arguments = {}
    if call.items is not None:
        document["batch"] = [{path: describe(tensor) for path, tensor in item.items()} for item in call.items]
    if call.columns is not None:
        document["per_row"] = sorted(call.columns)
    shared = {path: describe(tensor) for path, tensor in call.tensors.items()}
    try:
        return to_json(document | combine(call.op, json.loads(call.arguments), shared))
    except ValueError as error:
        raise ArgumentError(f"cannot send these arguments: {error}") from None
