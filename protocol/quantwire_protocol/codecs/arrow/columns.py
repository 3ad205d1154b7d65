"""Between a table's column and a tensor whose leading axis is the table's rows."""

from collections.abc import Generator, Sequence
from math import prod
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from quantwire_protocol.dtypes import BITS, NUMPY, PLAIN
from quantwire_protocol.errors import ArgumentError, show
from quantwire_protocol.tensor import Spec, Tensor

DTYPE_KEY = b"quantwire.dtype"
Mask = NDArray[np.bool_] | None

_NATIVE = {name: pa.from_numpy_dtype(NUMPY[name]) for name in PLAIN}
_DTYPES = {kind: name for name, kind in _NATIVE.items()}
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


def added_name(column: str, output: str, taken: Sequence[str]) -> str:
    if (name := f"{column}_{output}") in taken:
        raise ArgumentError(f"the output {output} would be added as {show(name)}, which is taken; rename that column")
    return name


def present_rows(array: pa.Array) -> Mask:
    return array.is_valid().to_numpy(zero_copy_only=False) if array.null_count else None


class Column:
    """Reads one column batch by batch, holding every batch to the shape of the first row."""

    def __init__(self, field: pa.Field) -> None:
        self.field = field
        self._tensor_type = field.type if isinstance(field.type, pa.FixedShapeTensorType) else None
        self._levels: list[Any] = []
        kind = field.type.storage_type if self._tensor_type else field.type
        while isinstance(kind, _LISTS):
            self._levels.append(kind)
            kind = kind.value_type
        if kind not in _DTYPES:
            raise ArgumentError(
                f"column {show(field.name)} is {show(str(field.type))}; "
                f"expected numbers, lists or fixed-shape tensors of {', '.join(_NATIVE)}"
            )
        self._storage = _DTYPES[kind]
        self._sizes: list[int | None] = [getattr(level, "list_size", None) for level in self._levels]
        self._permutation = self._tensor_type and self._tensor_type.permutation
        self._rows_read = 0

    def read(self, array: pa.Array, present: Mask) -> Generator[int, None, pa.Array]:
        """The elements of the `present` rows. Yields the size of each copy before making it."""
        first_row, self._rows_read = self._rows_read, self._rows_read + len(array)

        def refuse(position: int, per_row: int, problem: str) -> ArgumentError:
            row = position // per_row if present is None else np.flatnonzero(present)[position // per_row]
            return ArgumentError(f"row {first_row + row} of column {show(self.field.name)} {problem}")

        array = array.storage if self._tensor_type else array
        if present is not None or self._permutation:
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
            array = array.flatten()
        return array

    def tensor(self, elements: pa.Array, rows: int, unknown_size: int) -> Tensor:
        """Call this once every batch is read: a list column without rows has no width of its own."""
        sizes = [unknown_size if size is None else size for size in self._sizes]
        spec = Spec.parse(self._storage, [rows, *(self._tensor_type.shape if self._tensor_type else sizes)])
        values = elements.to_numpy() if len(elements) else np.empty(0, NUMPY[self._storage])
        array = values.reshape(spec.shape)
        if self._permutation:
            array = array.transpose(0, *(axis + 1 for axis in self._permutation))
        tensor = Tensor.from_numpy(array)
        tag = (self.field.metadata or {}).get(DTYPE_KEY)
        spec = tensor.spec.relabel(tag and tag.decode(errors="replace"), DTYPE_KEY.decode())
        if spec.shape[0] != rows:
            raise ArgumentError(f"column {show(self.field.name)} is 4-bit, so each row must be a list")
        return Tensor(*spec, tensor.data)

    def write(self, name: str, tensor: Tensor, present: Mask) -> pa.Array:
        """An output in this column's form, with its null rows back in place."""
        if tensor.dtype not in _NATIVE:
            if BITS[tensor.dtype] == 4 and len(tensor.shape) == 1:
                raise ArgumentError("a 4-bit result travels two to a byte, so each row must be a list")
            tensor = tensor.as_storage(name)
        values = tensor.to_numpy()
        if self._permutation and name == "y":
            values = values.transpose(0, *(np.argsort(self._permutation) + 1))
        inner = values.shape[1:]
        levels = self._levels[: len(inner)]
        sizes = (prod(inner),) if self._tensor_type and inner else inner
        nulls = None if present is None else pa.py_buffer(np.packbits(present, bitorder="little"))
        if present is not None and (not levels or isinstance(levels[0], pa.FixedSizeListType)):
            spread = np.zeros((len(present), *inner), values.dtype)
            spread[present] = values
            values = spread
        buffers = [None if levels else nulls, pa.py_buffer(values.ravel())]
        array = pa.Array.from_buffers(_NATIVE[tensor.dtype], values.size, buffers)
        for depth in reversed(range(len(levels))):
            outermost = (present, nulls) if depth == 0 else (None, None)
            array = _nest(levels[depth], array, len(values) * prod(sizes[:depth]), sizes[depth], *outermost)
        if self._tensor_type and inner:
            same_axes = self._tensor_type if name == "y" else None
            kind = pa.fixed_shape_tensor(
                _NATIVE[tensor.dtype], inner, same_axes and same_axes.dim_names, same_axes and same_axes.permutation
            )
            array = pa.ExtensionArray.from_storage(kind, array.view(kind.storage_type))
        return array


def _nest(like: Any, child: pa.Array, count: int, size: int, present: Mask, nulls: Any) -> pa.Array:
    field = like.value_field.with_type(child.type)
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


def tagged(field: pa.Field, output: str, dtype: str) -> pa.Field:
    """The field, saying which dtype it holds if Arrow has no type for it."""
    metadata = {key: value for key, value in (field.metadata or {}).items() if key != DTYPE_KEY}
    if dtype not in _NATIVE and output != "zero_point":
        metadata[DTYPE_KEY] = dtype.encode()
    return field.with_metadata(metadata) if metadata else field.remove_metadata()
