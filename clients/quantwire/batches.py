"""From a list of items to a batch's call and back, with little done for each item alone."""

import re
import sys
from collections.abc import Mapping, Sequence
from functools import partial
from itertools import accumulate, pairwise
from operator import attrgetter, itemgetter
from typing import Any

import numpy as np

from quantwire import arrays, calls, splitting
from quantwire.transports.base import Flow, Transport
from quantwire_protocol.batch import Batch, Joined, as_batch, chosen, parts_of_tensors, stack_like
from quantwire_protocol.call import Arguments, Call
from quantwire_protocol.codecs.document import MAX_BATCH_ITEMS, read_items
from quantwire_protocol.dtypes import BITS, PLAIN
from quantwire_protocol.errors import ArgumentError, QuantwireError, TooLargeError
from quantwire_protocol.tensor import Bytes, Spec, Tensors

Item = Mapping[str, Any]
Results = list[dict[str, Any]]

_COPIED_BYTES = 2500
"""Items of up to this size are copied together, which is quicker than sending each from where it lies."""
_OF_NUMPY, _OF_TORCH = attrgetter("dtype", "shape"), attrgetter("dtype", "shape", "device", "layout")
_ITEM_PLACE = re.compile(r"^batch item (\d+)")


def _parts(values: list[Any], joined: Spec, card: str | None) -> list[Bytes]:
    is_torch = arrays.is_torch(values[0])
    stays_on_card = is_torch and card and not values[0].is_cpu
    is_large = joined.nbytes > _COPIED_BYTES * len(values)
    if is_large and not is_torch and BITS[joined.dtype] >= 8:
        return [value.ravel().view(np.uint8) for value in values]
    if not stays_on_card and (is_large or BITS[joined.dtype] < 8):
        return parts_of_tensors(list(map(arrays.to_tensor, values)), joined)
    library = sys.modules["torch"] if is_torch else np
    return [arrays.to_tensor((library.concatenate if values[0].ndim else library.stack)(values), card).data]


def _stack_arrays(items: Sequence[Item], shared: Tensors, card: str | None) -> Batch | None:
    """If all items give the same tensors as arrays. Others, and faulty ones, are read one at a time."""
    if {*map(type, items)} != {dict} or {*map(len, items)} != {len(items[0])} or items[0].keys() & shared.keys():
        return None
    if {*map(type, items[0])} != {str}:
        return None
    try:
        columns = {path: list(map(itemgetter(path), items)) for path in items[0]}
        keys = []
        for values in columns.values():
            if {*map(type, values)} != {type(values[0])} or not arrays.is_plain(values[0]):
                return None
            keys.append(list(map(_OF_TORCH if arrays.is_torch(values[0]) else _OF_NUMPY, values)))

        def tensors_of(index: int) -> Tensors:
            return {path: arrays.to_tensor(values[index], card) for path, values in columns.items()}

        return stack_like(
            keys[0] if len(keys) == 1 else list(zip(*keys, strict=True)),
            lambda index: {path: arrays.spec_of(values[index]) for path, values in columns.items()},
            lambda path, indices, joined: _parts(chosen(columns[path], indices), joined, card),
            tensors_of,
            lambda index: tuple(getattr(values[index], "device", None) for values in columns.values()),
        )
    except (KeyError, QuantwireError):
        return None


def _plain_items(op: str, items: Sequence[Item]) -> list[Arguments]:
    for index, item in enumerate(items):
        if not isinstance(item, Mapping):
            raise ArgumentError(
                f'batch item {index} is a {type(item).__name__}; expected a dict such as {{"x": array}}'
            )
    return [calls.plain(op, item) for item in items]


def _split(examples: list[Any], joined: Joined, rows: Sequence[int]) -> Sequence[Any]:
    """An output of each item of a stack, as the kind of array that its x is."""
    kinds = {*map(type, examples)}
    if kinds == {np.ndarray}:
        return _split_numpy(joined, rows)
    if len(kinds) == 1 and arrays.is_torch(examples[0]) and joined.dtype in PLAIN and all(x.is_cpu for x in examples):
        return list(map(sys.modules["torch"].from_numpy, _split_numpy(joined, rows)))
    return list(map(arrays.like, examples, joined.apart(rows)))


def _split_numpy(joined: Joined, rows: Sequence[int]) -> list[Any]:
    whole = joined.whole().on_host().to_numpy()
    if joined.is_by_rows and len(set(rows)) > 1:
        return [whole[start:stop] for start, stop in pairwise(accumulate(rows, initial=0))]
    each = whole.reshape(len(rows), rows[0], *whole.shape[1:]) if joined.is_by_rows else whole
    return list(each) if each.ndim > 1 else [each[index, ...] for index in range(len(rows))]


def _like(examples: list[Any], results: Sequence[Tensors]) -> Results:
    batch = as_batch(results)
    found = {
        index: {name: arrays.like(examples[index], tensor) for name, tensor in outputs.items()}
        for index, outputs in batch.lone.items()
    }
    for indices, rows, tensors in batch.stacks:
        (name, first), *others = (
            (name, _split(chosen(examples, indices), joined, rows)) for name, joined in tensors.items()
        )
        own = [{name: array} for array in first]
        for name, column in others:
            for outputs, array in zip(own, column, strict=True):
                outputs[name] = array
        if len(own) == len(examples):
            return own
        found.update(zip(indices, own, strict=True))
    return list(map(found.__getitem__, range(len(found))))


class _ItemSplitter(splitting.Splitter[Results]):
    """A batch is cut between its items, and an item that is too large alone, between its rows."""

    are_rows_alike = False

    def __init__(self, op: str, items: Sequence[Item], shared: Arguments, card: str | None) -> None:
        super().__init__(len(items), grain=1, most=MAX_BATCH_ITEMS)
        self._items, self._shared_x, self._card = items, shared.get("x"), card
        self._call = calls.make_call(op, shared, card)

    def _call_of(self, items: Sequence[Item]) -> tuple[Call, Sequence[Item]]:
        if batch := _stack_arrays(items, self._call.tensors, self._card):
            return self._call._replace(items=batch), items
        own = _plain_items(self._call.op, items)
        return self._call._replace(
            items=read_items(own, None, self._call.tensors, partial(arrays.to_tensor, card=self._card))
        ), own

    def send_once(self, transport: Transport, span: range) -> Flow[Results]:
        try:
            call, items = self._call_of(self._items[span.start : span.stop])
            results = yield from (_send_alone(transport, call) if len(span) == 1 else transport.send(call))
        except QuantwireError as error:
            error.args = (_ITEM_PLACE.sub(lambda place: f"batch item {span.start + int(place[1])}", str(error)),)
            raise
        return _like([item.get("x", self._shared_x) for item in items], results)


def _send_alone(transport: Transport, call: Call) -> Flow[Sequence[Tensors]]:
    try:
        return (yield from transport.send(call))
    except TooLargeError as refusal:
        try:
            alone = call._replace(tensors=call.each()[0], items=None)
            return [(yield from splitting.send_in_pieces(transport, alone, refusal))]
        except (ArgumentError, TooLargeError) as error:
            raise call.blame(error, 0) from None


def run(transport: Transport, op: str, items: Sequence[Item], arguments: Mapping[str, Any]) -> Flow[Results]:
    calls.refuse_reserved(arguments)
    splitter = _ItemSplitter(op, list(items), calls.plain(op, arguments), transport.card())
    first, *others = yield from splitter.send(transport, range(splitter.rows))
    for results in others:
        first += results
    return first
