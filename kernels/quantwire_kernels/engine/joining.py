"""Runs each stack of a batch as one tensor, wherever its rows stand alone."""

from collections.abc import Callable, Generator, Sequence
from math import prod

import numpy as np

from quantwire_protocol.batch import Batch, Joined, Stack, stacked
from quantwire_protocol.call import Call, Signature, signature_of
from quantwire_protocol.tensor import Bytes, Spec, Tensor, Tensors

ITEM_BYTES = 2048
"""What the objects of one tensor of one item weigh."""
_BYTES_PER_SPREAD_VALUE = 16

MayJoin = Callable[[Call, list[Signature], Signature], bool]
"""Takes a batch's call, the signatures of items that stand for all of a stack's, and that of all as one."""


def _as_one(stack: Stack) -> dict[str, Spec] | None:
    """An x of fewer than two axes becomes a row, and a value for each item becomes one for each row."""
    x = stack.tensors.get("x")
    if x is None or len(x.shape) < 1 + x.is_by_rows or (len(x.shape) > 2 and not x.is_by_rows):
        return None
    specs = {}
    for path, joined in stack.tensors.items():
        if path != "x" and not joined.is_by_rows and prod(joined.shape[1:]) == 1:
            specs[path] = Spec(joined.dtype, (x.shape[0], *(1,) * (len(x.shape) - 1)))
        elif joined.is_by_rows == x.is_by_rows:
            specs[path] = joined.spec
        else:
            return None
    return specs


def _item(stack: Stack, rows: int) -> Signature:
    return tuple(
        (path, dtype, (rows, *shape[1:]) if is_by_rows else shape[1:])
        for path, (dtype, shape, _, is_by_rows) in stack.tensors.items()
    )


class JoinedBatch:
    """`call` has an item for each stack that runs as one, and then the batch's other items."""

    call: Call

    def __init__(self) -> None:
        self.stacks: list[Stack] = []
        self._lone: dict[int, Tensors] = {}

    def join(self, call: Call, may_join: MayJoin, allocate: Callable[[int], Bytes]) -> Generator[int, None, None]:
        """Yields the size of what it is about to allocate, as a codec does."""
        batch, items = stacked(call.items or []), []
        self._lone = batch.lone.copy()
        for stack in batch.stacks:
            specs, shared = _as_one(stack), signature_of(call.tensors)
            as_one = tuple((path, *spec) for path, spec in (specs or {}).items())
            # An argument that suits one row may not suit none, or several.
            samples = [_item(stack, rows) + shared for rows in {min(stack.rows), max(stack.rows)}]
            if specs and may_join(call, samples, as_one + shared):
                items.append((yield from _tensors(stack, specs, allocate)))
                self.stacks.append(stack)
            else:
                yield ITEM_BYTES * len(stack.indices) * len(stack.tensors)
                self._lone |= stack.apart()
        self._lone = dict(sorted(self._lone.items()))
        self.call = call._replace(items=[*items, *self._lone.values()])

    def results(self, outputs: Sequence[Tensors]) -> Batch:
        """From those of `call`."""
        stacks = []
        for stack, own in zip(self.stacks, outputs, strict=False):
            is_by_rows = stack.tensors["x"].is_by_rows
            joined = {name: Joined(dtype, shape, [data], is_by_rows) for name, (dtype, shape, data) in own.items()}
            stacks.append(Stack(stack.indices, stack.rows, joined))
        return Batch(stacks, dict(zip(self._lone, outputs[len(stacks) :], strict=True)))


def _tensors(stack: Stack, specs: dict[str, Spec], allocate: Callable[[int], Bytes]) -> Generator[int, None, Tensors]:
    tensors = {}
    for path, joined in stack.tensors.items():
        if len(joined.parts) > 1:
            yield joined.spec.nbytes
        tensor = joined.whole(allocate)
        if stack.tensors["x"].is_by_rows and not joined.is_by_rows:
            yield _BYTES_PER_SPREAD_VALUE * specs[path].shape[0]
            tensor = Tensor.from_numpy(np.repeat(tensor.on_host().to_numpy(), stack.rows))
        tensors[path] = Tensor(*specs[path], tensor.data)
    return tensors
