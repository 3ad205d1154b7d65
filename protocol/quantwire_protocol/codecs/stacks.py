"""`stacks` in a document: a batch's like items, with one tensor for all of them in place of one for each."""

from collections.abc import Callable
from typing import Any

from quantwire_protocol.batch import Batch, Joined, Stack
from quantwire_protocol.errors import ArgumentError, QuantwireError, show
from quantwire_protocol.tensor import Tensors

_GROUPS = {"by_row": True, "by_item": False}


def _counts(node: dict[str, Any], key: str) -> list[int]:
    counts = node.get(key)
    if not isinstance(counts, list) or {*map(type, counts)} != {int} or min(counts) < 0:
        raise ArgumentError(f"{key} is {show(counts)}; expected a list of integers, none negative")
    return counts


def _read_stack(node: object, read_item: Callable[[object], Tensors]) -> Stack:
    if not isinstance(node, dict) or node.keys() - {"items", "rows", *_GROUPS}:
        raise ArgumentError(f"found {show(node)}; expected an object of items, rows, by_row and by_item")
    stack = Stack(_counts(node, "items"), _counts(node, "rows"), {})
    if len(stack.rows) != len(stack.indices):
        raise ArgumentError(f"rows has {len(stack.rows)} entries; expected one for each of {len(stack.indices)} items")
    for key, is_by_rows in _GROUPS.items():
        length = sum(stack.rows) if is_by_rows else len(stack.rows)
        for path, (dtype, shape, data) in read_item(node.get(key, {})).items():
            if shape[:1] != (length,) or path in stack.tensors:
                raise ArgumentError(f"{show(path)} has shape {list(shape)}; expected it once, with {length} first")
            stack.tensors[path] = Joined(dtype, shape, [data], is_by_rows)
    return stack


def count_items(nodes: object) -> int:
    if not isinstance(nodes, list):
        raise ArgumentError(f"stacks is {show(nodes)}; expected a list of objects")
    return sum(len(each["items"]) for each in nodes if isinstance(each, dict) and isinstance(each.get("items"), list))


def read_stacks(nodes: list[Any], others: list[Any], read_item: Callable[[object], Tensors]) -> Batch:
    """`others` are the entries of `batch`, which take the places that no stack does."""
    batch = Batch([], {})
    try:
        for node in nodes:
            batch.stacks.append(_read_stack(node, read_item))
    except QuantwireError as error:
        raise error.within(f"stack {len(batch.stacks)}") from None
    free = set(range(len(batch) + len(others))).difference(*(stack.indices for stack in batch.stacks))
    if len(free) != len(others):
        raise ArgumentError("the items of stacks repeat a place, or lie beyond the batch's end")
    for index, node in zip(sorted(free), others, strict=True):
        try:
            batch.lone[index] = read_item(node)
        except QuantwireError as error:
            raise error.within(f"batch item {index}") from None
    return batch


def write_stack(stack: Stack, describe: Callable[[Any], object]) -> dict[str, Any]:
    node: dict[str, Any] = {"items": list(stack.indices), "rows": stack.rows}
    for key, is_by_rows in _GROUPS.items():
        node[key] = {path: describe(each) for path, each in stack.tensors.items() if each.is_by_rows == is_by_rows}
    return node
