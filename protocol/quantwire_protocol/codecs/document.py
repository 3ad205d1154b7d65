"""The document that the JSON and binary encodings share: arguments in, outputs out, one call or a batch."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

from quantwire_protocol.call import Arguments, freeze, separate
from quantwire_protocol.codecs.json_values import from_values
from quantwire_protocol.errors import ArgumentError, MalformedError, QuantwireError, TooLargeError, show
from quantwire_protocol.tensor import Spec, Tensor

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


def read_calls(op: str, document: Arguments, convert: Callable[[Any], T]) -> tuple[str, list[dict[str, T]]]:
    """The shared arguments as JSON, and each call's tensors."""
    items = document.pop("batch", None)
    shared = separate(op, document, convert)
    if len(shared) > MAX_SHARED_TENSORS:
        raise ArgumentError(f"found {len(shared)} tensor arguments, more than any op takes")
    if items is None:
        return freeze(document), [shared]
    if not isinstance(items, list):
        raise ArgumentError(f"batch is {show(items)}; expected a list of objects")
    if len(items) > MAX_BATCH_ITEMS:
        raise TooLargeError(f"batch has {len(items)} items; expected at most {MAX_BATCH_ITEMS}")
    calls = []
    for index, item in enumerate(items):
        try:
            if not isinstance(item, dict):
                raise ArgumentError(f"found {show(item)}; expected an object of tensor arguments")
            own = separate(op, item, convert)
            if item:
                raise ArgumentError(f"{show(next(iter(item)))} is not a tensor; give it beside the batch")
            if twice := own.keys() & shared.keys():
                raise ArgumentError(f"{show(min(twice))} is also given beside the batch; expected it once")
        except QuantwireError as error:
            raise error.within(f"batch item {index}") from None
        calls.append(own | shared)
    return freeze(document), calls


def write_outputs(results: Sequence[Mapping[str, Any]], is_batch: bool) -> Mapping[str, Any]:
    return {"batch": results} if is_batch else results[0]
