"""A batch whose like items lie end to end, so that nothing has to be done for each item alone.

Like items have the same tensors, dtypes and shapes, but for their number of rows. No op's meaning comes into it.
"""

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from itertools import accumulate, pairwise, starmap
from math import prod
from typing import Any, NamedTuple

import numpy as np

from quantwire_protocol.dtypes import BITS
from quantwire_protocol.tensor import MAX_RANK, Bytes, Shape, Spec, Tensor, Tensors, end_to_end

LARGEST_STACKED_BYTES = 1 << 20
"""Moving a larger x next to its like would cost more than running it alone."""


class Joined(NamedTuple):
    """One tensor of each item of a stack."""

    dtype: str
    shape: Shape
    """If it is by rows, the first size counts all the rows. Otherwise it counts the items, and the rest is theirs."""
    parts: Sequence[Any]
    """The bytes of all, or those of each item."""
    is_by_rows: bool

    @property
    def spec(self) -> Spec:
        return Spec(self.dtype, self.shape)

    def whole(self, allocate: Callable[[int], Bytes] | None = None) -> Tensor:
        if len(self.parts) == 1:
            return Tensor(self.dtype, self.shape, self.parts[0])
        return Tensor(*self.spec, np.concatenate(self.parts, out=allocate(self.spec.nbytes) if allocate else None))

    def apart(self, rows: Sequence[int]) -> list[Tensor]:
        shapes = [(count, *self.shape[1:]) for count in rows] if self.is_by_rows else [self.shape[1:]] * len(rows)
        parts = self.parts
        if len(parts) != len(rows):
            edges = accumulate(rows, initial=0) if self.is_by_rows else range(len(rows) + 1)
            parts = [piece.data for piece in map(self.whole().rows, starmap(range, pairwise(edges)))]
        return [Tensor(self.dtype, shape, data) for shape, data in zip(shapes, parts, strict=True)]


class Stack(NamedTuple):
    indices: Sequence[int]
    """Its items' places in the batch."""
    rows: Sequence[int]
    """How many each item has. Where x has fewer than two axes, it counts as one."""
    tensors: dict[str, Joined]

    def apart(self) -> dict[int, Tensors]:
        columns = [joined.apart(self.rows) for joined in self.tensors.values()]
        return {
            index: dict(zip(self.tensors, own, strict=True)) for index, *own in zip(self.indices, *columns, strict=True)
        }


class Batch(Sequence[Tensors]):
    """As a sequence it gives each item's tensors, which is slow."""

    def __init__(self, stacks: list[Stack], lone: dict[int, Tensors]) -> None:
        self.stacks = stacks
        self.lone = lone
        """The other items, by their places."""

    def __len__(self) -> int:
        return len(self.lone) + sum(len(stack.indices) for stack in self.stacks)

    def __iter__(self) -> Iterator[Tensors]:
        items = self.lone.copy()
        for stack in self.stacks:
            items |= stack.apart()
        return map(items.__getitem__, range(len(items)))

    def __getitem__(self, index: Any) -> Any:
        return list(self)[index]


def as_batch(items: Sequence[Tensors]) -> Batch:
    """Without looking for like items."""
    return items if isinstance(items, Batch) else Batch([], dict(enumerate(items)))


def with_data(items: Sequence[Tensors], change: Callable[[Any], Any]) -> Sequence[Tensors]:
    """The same items, with each tensor's data or part replaced."""

    def changed(item: Tensors) -> Tensors:
        return {path: Tensor(dtype, shape, change(data)) for path, (dtype, shape, data) in item.items()}

    if not isinstance(items, Batch):
        return list(map(changed, items))
    stacks = [
        Stack(indices, rows, {path: each._replace(parts=list(map(change, each.parts))) for path, each in own.items()})
        for indices, rows, own in items.stacks
    ]
    return Batch(stacks, {index: changed(item) for index, item in items.lone.items()})


def splits_bytes(dtype: str, unit: Shape) -> bool:
    """Whether a row or an item of this shape ends in the middle of a byte."""
    return bool(prod(unit) * BITS[dtype] % 8)


class _Form(NamedTuple):
    """One tensor of like items."""

    path: str
    dtype: str
    unit: Shape
    """The shape of a row of it, or of all of it."""
    is_by_rows: bool


def _forms(item: Mapping[str, Spec]) -> tuple[tuple[_Form, ...], int]:
    """What like items share, and this one's rows. An item that is to stay alone has no forms."""
    if "x" not in item or item["x"].nbytes > LARGEST_STACKED_BYTES:
        return (), 0
    has_rows, forms = len(item["x"].shape) > 1, []
    rows = item["x"].shape[0] if has_rows else 1
    for path, (dtype, shape) in sorted(item.items()):
        is_by_rows = has_rows and shape[:1] == (rows,) and shape != (1,)
        forms.append(_Form(path, dtype, shape[1:] if is_by_rows else shape, is_by_rows))
    return tuple(forms) if all(len(form.unit) < MAX_RANK for form in forms) else (), rows


def stack_like(
    keys: Sequence[Hashable],
    specs_of: Callable[[int], Mapping[str, Spec]],
    parts_of: Callable[[str, Sequence[int], Spec], Sequence[Any]],
    tensors_of: Callable[[int], Tensors],
    same: Callable[[int], Hashable] = lambda index: None,
) -> Batch:
    """Items whose keys are equal have the same specs, so only one of them is looked at.

    `parts_of` takes a path, the indices of a stack's items and their joined spec. `same` gives whatever else of
    an item must be equal within a stack.
    """
    kinds: dict[tuple[tuple[_Form, ...], Hashable], int] = {}
    kind_of, rows_of = {}, {}
    for key, index in dict(zip(keys, range(len(keys)), strict=True)).items():
        forms, rows_of[key] = _forms(specs_of(index))
        kind_of[key] = kinds.setdefault((forms, same(index)), len(kinds))
    members: list[Any] = [range(len(keys))] if len(kinds) == 1 else [[] for _ in kinds]
    for index, key in enumerate(keys if len(kinds) > 1 else ()):
        members[kind_of[key]].append(index)
    all_rows = [*rows_of.values()] * len(keys) if len(rows_of) == 1 else list(map(rows_of.__getitem__, keys))
    batch = Batch([], {})
    for (forms, _), indices in zip(kinds, members, strict=True):
        if not forms or len(indices) == 1:
            batch.lone |= {index: tensors_of(index) for index in indices}
            continue
        rows, tensors = chosen(all_rows, indices), {}
        for path, dtype, unit, is_by_rows in forms:
            spec = Spec(dtype, (sum(rows) if is_by_rows else len(rows), *unit))
            tensors[path] = Joined(*spec, parts_of(path, indices, spec), is_by_rows)
        batch.stacks.append(Stack(indices, rows, tensors))
    return batch


def chosen(column: list[Any], indices: Sequence[int]) -> list[Any]:
    """Of a list with an entry for each item, those of a stack."""
    return column if len(indices) == len(column) else list(map(column.__getitem__, indices))


def parts_of_tensors(tensors: Sequence[Tensor], joined: Spec) -> list[Bytes]:
    if splits_bytes(joined.dtype, joined.shape[1:]):
        return [end_to_end(tensors, joined.shape).data]
    return [tensor.data for tensor in tensors]


def stacked(items: Sequence[Tensors]) -> Batch:
    if isinstance(items, Batch):
        return items
    if not all(isinstance(tensor.data, np.ndarray) for item in items for tensor in item.values()):
        return as_batch(items)
    return stack_like(
        [tuple([(path, dtype, shape) for path, (dtype, shape, _) in item.items()]) for item in items],
        lambda index: {path: tensor.spec for path, tensor in items[index].items()},
        lambda path, indices, spec: parts_of_tensors([items[index][path] for index in indices], spec),
        items.__getitem__,
    )
