"""The document that the JSON and binary encodings share: arguments in, outputs out, one call or a batch."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeVar

from pydantic_core import to_json

from quantwire_protocol.batch import Batch
from quantwire_protocol.call import Arguments, Call, combine, freeze, quoted, separate, thaw
from quantwire_protocol.codecs import stacks
from quantwire_protocol.codecs.json_values import from_values
from quantwire_protocol.errors import ArgumentError, MalformedError, QuantwireError, TooLargeError, show
from quantwire_protocol.ops.fields import is_tensor
from quantwire_protocol.tensor import Spec, Tensor, Tensors

T = TypeVar("T")
MAX_BATCH_ITEMS = 4096
MAX_SHARED_TENSORS = 128  # Above what the longest chain takes.


def read_tensor(
    node: object, key: str, locate: Callable[[Spec, Any], T], read_values: Callable[..., Tensor] = from_values
) -> Tensor | T:
    """A tensor written as values, or whatever `locate` makes of one whose bytes `key` points to."""
    if isinstance(node, list):
        return read_values(node)
    if isinstance(node, dict):
        if len(node) == 3 and key in node and "dtype" in node and "shape" in node:
            return locate(Spec.parse(node["dtype"], node["shape"]), node[key])
        if "values" in node and node.keys() <= {"dtype", "shape", "values"}:
            return read_values(node["values"], node.get("dtype", "float32"), node.get("shape"))
    found = f"the keys {show(list(node))}" if isinstance(node, dict) else show(node)
    raise MalformedError(f"found {found}; expected a tensor: dtype, shape and {key}, or dtype and values")


def _read_item(shared: Tensors, convert: Callable[[Any], Any], item: object) -> Tensors:
    if not isinstance(item, dict):
        raise ArgumentError(f"found {show(item)}; expected an object of tensor arguments")
    if len(item) > MAX_SHARED_TENSORS:
        raise ArgumentError(f"found {len(item)} tensor arguments, more than any op takes")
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


ReadAtOnce = Callable[[list[Any], Callable[[object], Tensors]], Batch | None]


def read_items(
    given: object, stacked: Any, shared: Tensors, convert: Callable[[Any], Any], at_once: ReadAtOnce | None = None
) -> Sequence[Tensors]:
    """From a document's `batch` and `stacks`."""
    if not isinstance(given, list):
        raise ArgumentError(f"batch is {show(given)}; expected a list of objects")
    if (count := len(given) + (0 if stacked is None else stacks.count_items(stacked))) > MAX_BATCH_ITEMS:
        raise TooLargeError(f"batch has {count} items; expected at most {MAX_BATCH_ITEMS}")
    read_item = partial(_read_item, shared, convert)
    if stacked is not None:
        return stacks.read_stacks(stacked, given, read_item)
    items: list[Tensors] = []
    try:
        if at_once and (batch := at_once(given, read_item)):
            return batch
        for item in given:
            items.append(read_item(item))
    except QuantwireError as error:
        raise error.within(f"batch item {len(items)}") from None
    return items


def read_call(op: str, document: Arguments, convert: Callable[[Any], Any], at_once: ReadAtOnce | None = None) -> Call:
    """Takes the document apart. The call's tensors are whatever `convert` makes of them."""
    given, stacked, columns = document.pop("batch", None), document.pop("stacks", None), document.pop("per_row", None)
    if columns is not None:
        if not isinstance(columns, list) or len(columns) > MAX_SHARED_TENSORS or {*map(type, columns)} != {str}:
            raise ArgumentError(f"per_row is {show(columns)}; expected a list of tensor arguments' names")
        columns = frozenset(columns)
    shared = separate(op, document, convert)
    if len(shared) > MAX_SHARED_TENSORS:
        raise ArgumentError(f"found {len(shared)} tensor arguments, more than any op takes")
    if given is None and (stacked is None or (stacked == [] and "x" in shared)):
        return Call(op, freeze(document), shared, None, columns)
    items = read_items([] if given is None else given, stacked, shared, convert, at_once)
    return Call(op, freeze(document), shared, items, columns)


def write_document(document: Arguments, columns: frozenset[str] | None) -> bytes:
    try:
        return to_json(document if columns is None else {"per_row": sorted(columns), **document})
    except ValueError as error:
        raise ArgumentError(f"cannot send these arguments: {error}") from None


def write_call(call: Call, describe: Callable[[Any], object], more: Arguments | None = None) -> bytes:
    """Undoes `read_call`. `describe` takes a Tensor or, for a stack, a Joined."""
    document: Arguments = {}
    items = call.items
    if isinstance(items, Batch):
        if items.stacks:
            document["stacks"] = [stacks.write_stack(stack, describe) for stack in items.stacks]
        items = [item for _, item in sorted(items.lone.items())]
    if items is not None:
        document["batch"] = [{path: describe(tensor) for path, tensor in item.items()} for item in items]
    shared = {path: describe(tensor) for path, tensor in call.tensors.items()}
    return write_document(document | combine(call.op, thaw(call.arguments), shared) | (more or {}), call.columns)
