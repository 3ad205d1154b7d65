"""A binary `batch`, item by item on the wire, read and written a whole list at a time."""

from collections.abc import Callable, Sequence
from itertools import accumulate, chain, pairwise
from operator import add, itemgetter
from typing import Any

import numpy as np
from pydantic_core import to_json

from quantwire_protocol.batch import Batch, Joined, Stack, chosen, splits_bytes, stack_like
from quantwire_protocol.codecs.base import Part
from quantwire_protocol.codecs.payload import ALIGNMENT, Payload
from quantwire_protocol.errors import MalformedError
from quantwire_protocol.tensor import Spec, Tensors


class _Column:
    """One tensor of every item."""

    def __init__(self, nodes: list[Any]) -> None:
        dtypes, shapes, self.offsets = (list(map(itemgetter(key), nodes)) for key in ("dtype", "shape", "offset"))
        are_integers = {*map(type, shapes)} == {list} and {*map(type, chain(self.offsets, *shapes))} == {int}
        if not are_integers or {*map(len, nodes)} != {3} or min(self.offsets) < 0:
            raise ValueError
        self.keys = list(zip(dtypes, map(tuple, shapes), strict=True))
        self.specs = {key: Spec.parse(*key) for key in set(self.keys)}
        sizes = {key: spec.nbytes for key, spec in self.specs.items()}
        self.stops = list(map(add, self.offsets, map(sizes.__getitem__, self.keys)))

    def parts(self, indices: Sequence[int], joined: Spec) -> list[slice]:
        starts, stops = chosen(self.offsets, indices), chosen(self.stops, indices)
        if splits_bytes(joined.dtype, joined.shape[1:]):
            raise ValueError
        return [slice(starts[0], stops[-1])] if starts[1:] == stops[:-1] else list(map(slice, starts, stops))


def read_like_items(items: list[Any], read_item: Callable[[object], Tensors]) -> Batch | None:
    """If all items give the same tensors by offset. Others, and faulty ones, are for `read_item` to read or refuse."""
    try:
        columns = {path: _Column(list(map(itemgetter(path), items))) for path in read_item(items[0])}
        if {*map(len, items)} != {len(columns)} or not columns:
            return None
        keys = [column.keys for column in columns.values()]
        return stack_like(
            keys[0] if len(keys) == 1 else list(zip(*keys, strict=True)),
            lambda index: {path: column.specs[column.keys[index]] for path, column in columns.items()},
            lambda path, indices, joined: columns[path].parts(indices, joined),
            lambda index: read_item(items[index]),
        )
    except (LookupError, TypeError, ValueError, MalformedError):
        return None


def _lay_out(joined: Joined, rows: Sequence[int], payload: Payload) -> Sequence[int]:
    """Returns each item's offset."""
    data, counts = joined.whole().data, rows if joined.is_by_rows else [1] * len(rows)
    unit = Spec(joined.dtype, joined.shape[1:]).nbytes
    if splits_bytes(joined.dtype, joined.shape[1:]):
        return [payload.add([each.data.data], len(each.data)) for each in joined.apart(rows)]
    if not unit % ALIGNMENT or not len(data):
        return list(accumulate(map(unit.__mul__, counts[:-1]), initial=payload.add([data.data], len(data))))
    if len(set(counts)) > 1:
        edges, view = accumulate(map(unit.__mul__, counts), initial=0), data.data
        return [payload.add([view[start:stop]], stop - start) for start, stop in pairwise(edges)]
    size = unit * counts[0]
    spread = np.zeros((len(counts), size + -size % ALIGNMENT), np.uint8)
    spread[:, :size] = data.reshape(-1, size)
    length = spread.size - -size % ALIGNMENT
    first = payload.add([spread.ravel().data[:length]], length)
    return range(first, first + spread.size, spread.shape[1])


def _entries(stack: Stack, payload: Payload) -> list[bytes]:
    """The JSON of each item."""
    members, numbers = [], []
    for name, joined in stack.tensors.items():
        sizes = [b"%d"] * joined.is_by_rows + [b"%d" % size for size in joined.shape[1:]]
        members.append(
            b'"%b":{"dtype":"%b","shape":[%b],"offset":%%d}' % (name.encode(), joined.dtype.encode(), b",".join(sizes))
        )
        numbers += [stack.rows] * joined.is_by_rows + [_lay_out(joined, stack.rows, payload)]
    return list(map((b"{%b}" % b",".join(members)).__mod__, zip(*numbers, strict=True)))


def write_items(results: Batch) -> tuple[bytes, list[Part]]:
    """A reply's JSON, and the payload that it points into."""
    payload = Payload()
    entries = {
        index: to_json({name: payload.describe(tensor) for name, tensor in outputs.items()})
        for index, outputs in results.lone.items()
    }
    for stack in results.stacks:
        entries.update(zip(stack.indices, _entries(stack, payload), strict=True))
    return b'{"batch":[%b]}' % b",".join(map(entries.__getitem__, range(len(entries)))), payload.parts
