"""Between a table's column and a tensor whose leading axis is the table's rows."""

from collections.abc import Generator
from math import prod
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from quantwire_protocol.codecs.arrow import extensions
from quantwire_protocol.dtypes import BITS, NUMPY, PLAIN
from quantwire_protocol.errors import ArgumentError, show
from quantwire_protocol.tensor import MAIN_OUTPUT, Spec, Tensor

DTYPE_KEY = b"quantwire.dtype"
Mask = NDArray[np.bool_] | None

_NATIVE = {name: pa.from_numpy_dtype(NUMPY[name]) for name in PLAIN}
_DTYPES = {kind: name for name, kind in _NATIVE.items()} | {pa.binary(2): "uint16"}  # Lance stores bfloat16 so.
_VIEWS = (pa.ListViewType, pa.LargeListViewType)
_LISTS = (pa.FixedSizeListType, pa.ListType, pa.LargeListType, *_VIEWS)


def find(schema: pa.Schema, name: str | None) -> int:
    """The named column; by default `x`, or the only one."""
    if name is None and len(schema) == 1:
        return 0
    found: list[int] = [index for index, each in enumerate(schema.names) if each == (name or "x")]
    if len(found) != 1:
        problem = "several columns are named" if found else "there is no column"
        raise ArgumentError(f"{problem} {show(name or 'x')}; name one of {show(schema.names)} as the column")
    return found[0]


def present_rows(array: pa.Array) -> Mask:
    return array.is_valid().to_numpy(zero_copy_only=False) if array.null_count else None


class Written(NamedTuple):
    field: pa.Field
    array: pa.Array


class Column:
    """Reads one column batch by batch, holding every batch to the shape of the first row."""

    def __init__(self, field: pa.Field) -> None:
        self.field = field
        self._levels: list[Any] = []
        leaf = field
        while isinstance(kind := extensions.storage_type(leaf.type), _LISTS):
            self._levels.append(kind)
            leaf = kind.value_field
        if kind not in _DTYPES:
            raise ArgumentError(
                f"column {show(field.name)} is {show(str(field.type))}; "
                f"expected numbers, lists or fixed-shape tensors of {', '.join(_NATIVE)}"
            )
        self._storage = _DTYPES[kind]
        self._lance_leaf = leaf if extensions.name_of(leaf) == extensions.LANCE_BFLOAT16 else None
        self._sizes: list[int | None] = [getattr(level, "list_size", None) for level in self._levels]
        self._tensors = extensions.FlatTensors.of(field, is_flat_list=len(self._levels) == 1)
        self.permutation = self._tensors.permutation if self._tensors else None
        if self._tensors:
            if self._sizes[0] not in (None, prod(self._tensors.shape)):
                raise ArgumentError(f"the lists of column {show(field.name)} do not have its shape's length")
            self._sizes[0] = prod(self._tensors.shape)
        self._rows_read = 0

    @property
    def knows_shape(self) -> bool:
        return None not in self._sizes

    def read(self, array: pa.Array, present: Mask) -> Generator[int, None, pa.Array]:
        """The elements of the `present` rows. Yields the size of each copy before making it."""
        first_row, self._rows_read = self._rows_read, self._rows_read + len(array)

        def refuse(position: int, per_row: int, problem: str) -> ArgumentError:
            row = position // per_row if present is None else np.flatnonzero(present)[position // per_row]
            return ArgumentError(f"row {first_row + row} of column {show(self.field.name)} {problem}")

        array = extensions.storage(array)
        if present is not None or self.permutation:
            yield 3 * array.get_total_buffer_size() + 16 * len(array)
        array = array if present is None else array.filter(present)
        per_row = 1
        for depth in range(len(self._levels) + 1):
            if array.null_count:
                position = pc.index(array.is_null(), True).as_py()
                raise refuse(position, per_row, "holds a null; expected numbers, or a null tensor row as a whole")
            if depth == len(self._levels) or not len(array):
                continue
            if not isinstance(array.type, pa.FixedSizeListType):
                lengths = pc.list_value_length(array).to_numpy()
                size = self._sizes[depth] = int(lengths[0]) if self._sizes[depth] is None else self._sizes[depth]
                if (ragged := lengths != size).any():
                    problem = f"has {lengths[ragged][0]} values; expected {size}, as in the rows before it"
                    raise refuse(int(ragged.argmax()), per_row, problem)
            per_row *= self._sizes[depth] or 0
            if isinstance(array.type, _VIEWS):  # Views may overlap, and so hold far more than their bytes.
                element = -(-array.values.get_total_buffer_size() // max(len(array.values), 1))
                yield 2 * len(array) * (self._sizes[depth] or 0) * max(element, 8)
            array = extensions.storage(array.flatten())
        return array

    def tensor(self, elements: pa.Array, rows: int, unknown_size: int) -> Tensor:
        """Call this once every batch is read: a list column without rows has no width of its own."""
        sizes = [unknown_size if size is None else size for size in self._sizes]
        spec = Spec.parse(self._storage, [rows, *(self._tensors.shape if self._tensors else sizes)])
        values = np.empty(0, NUMPY[self._storage])
        if len(elements):
            values = elements.view(_NATIVE[self._storage]).to_numpy()
        array = values.reshape(spec.shape)
        if self.permutation:
            array = array.transpose(0, *(axis + 1 for axis in self.permutation))
        tensor = Tensor.from_numpy(array)
        tag = b"bfloat16" if self._lance_leaf else (self.field.metadata or {}).get(DTYPE_KEY)
        spec = tensor.spec.relabel(tag.decode(errors="replace") if tag else None, DTYPE_KEY.decode())
        if spec.shape[0] != rows:
            raise ArgumentError(f"column {show(self.field.name)} is 4-bit, so each row must be a list")
        return Tensor(*spec, tensor.data)

    def write(self, output: str, tensor: Tensor, present: Mask) -> Written:
        """An output in this column's form, with its null rows back in place."""
        is_main, tag = output == MAIN_OUTPUT, tensor.spec.tag(output)
        if tag and BITS[tag] == 4 and len(tensor.shape) == 1:
            raise ArgumentError("a 4-bit result travels two to a byte, so each row must be a list")
        values = tensor.as_storage(output).to_numpy()
        if self.permutation and is_main:
            values = values.transpose(0, *(np.argsort(self.permutation) + 1))
        inner = values.shape[1:]
        levels = self._levels[: len(inner)]
        sizes = (prod(inner),) if self._tensors and inner else inner
        nulls = None if present is None else pa.py_buffer(np.packbits(present, bitorder="little"))
        if present is not None and (not levels or isinstance(levels[0], pa.FixedSizeListType)):
            spread = np.zeros((len(present), *inner), values.dtype)
            spread[present] = values
            values = spread
        # Only the main output inherits the fields' metadata, which holds ids that must stay unique.
        fields = [
            each if is_main else each.remove_metadata() for each in (self.field, *(k.value_field for k in levels))
        ]
        buffers = [None if levels else nulls, pa.py_buffer(values.ravel())]
        array = pa.Array.from_buffers(_NATIVE[values.dtype.name], values.size, buffers)
        if self._lance_leaf and is_main and tag == "bfloat16":
            field, array, tag = self._lance_leaf, array.view(self._lance_leaf.type), None
        else:
            field = extensions.retyped(fields[-1], array.type)
        for depth in reversed(range(len(levels))):
            outermost = (present, nulls) if depth == 0 else (None, None)
            count = len(values) * prod(sizes[:depth])
            array = _nest(levels[depth], Written(field, array), count, sizes[depth], *outermost)
            field = extensions.retyped(fields[depth], array.type)
        if self._tensors and inner:
            field, array = self._tensors.like(field, array, inner, same_axes=is_main)
        return Written(extensions.with_metadata(field, {DTYPE_KEY: tag.encode() if tag else None}), array)


def _nest(like: Any, elements: Written, count: int, size: int, present: Mask, nulls: Any) -> pa.Array:
    field, child = elements
    if isinstance(like, pa.FixedSizeListType):
        return pa.Array.from_buffers(pa.list_(field, size), count, [nulls], children=[child])
    make, index = {
        pa.ListType: (pa.list_, np.int32),
        pa.LargeListType: (pa.large_list, np.int64),
        pa.ListViewType: (pa.list_view, np.int32),
        pa.LargeListViewType: (pa.large_list_view, np.int64),
    }[type(like)]
    lengths = np.full(count, size, index) if present is None else present.astype(index) * size
    offsets = np.zeros(len(lengths) + 1, index)
    np.cumsum(lengths, out=offsets[1:])
    buffers = [offsets, lengths] if isinstance(like, _VIEWS) else [offsets]
    return pa.Array.from_buffers(make(field), len(lengths), [nulls, *map(pa.py_buffer, buffers)], children=[child])
