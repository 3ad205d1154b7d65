"""A table's columns as the tensors of a call, and the call's outputs as columns."""

from collections.abc import Generator, Mapping, Sequence
from math import prod
from typing import NamedTuple

import pyarrow as pa

from quantwire_protocol.codecs.arrow import columns, notes
from quantwire_protocol.merging import Summary, summing
from quantwire_protocol.ops import output_name
from quantwire_protocol.tensor import MAIN_OUTPUT, Tensor, Tensors

_SMALL_BATCH_BYTES = 256 << 10  # Below this, joining batches costs less than running each.


class Rows(NamedTuple):
    """One record batch."""

    tensors: Tensors
    """Of the rows in which x is not null."""
    present: columns.Mask

    @property
    def count_present(self) -> int:
        return self.tensors["x"].shape[0]


def _one_row(tensor: Tensor) -> pa.Array:
    values = pa.array(tensor.to_numpy().ravel())
    if not tensor.shape:
        return values
    return pa.Array.from_buffers(pa.list_(values.type, len(values)), 1, [None], children=[values])


def _batches(table: pa.Table, batch_bytes: int | None) -> Generator[int, None, list[pa.RecordBatch]]:
    size, count = table.get_total_buffer_size(), len(table.to_batches())
    if batch_bytes and size > batch_bytes:
        size = table.nbytes  # Slower, but of a slice it counts only that.
    if count > 1 and size < count * _SMALL_BATCH_BYTES:
        yield size
        table = table.combine_chunks()
    most_rows = max(batch_bytes * len(table) // size, 1) if batch_bytes and size > batch_bytes else None
    batches = [batch for batch in table.to_batches(most_rows) if batch.num_rows]
    return batches or [
        pa.RecordBatch.from_arrays([pa.nulls(0, each.type) for each in table.schema], schema=table.schema)
    ]


class TensorColumns:
    """The columns that a call uses, in one table or in several of one schema."""

    def __init__(self, schema: pa.Schema, column: str | None, arguments: Mapping[str, Tensor | str]) -> None:
        """Each tensor argument is a tensor, which all rows share, or the name of a column."""
        self.shared = {path: tensor for path, tensor in arguments.items() if not isinstance(tensor, str)}
        named = {"x": column} | {path: name for path, name in arguments.items() if isinstance(name, str)}
        self.indices = {path: columns.find(schema, name) for path, name in named.items()}
        self.paths = frozenset(named)
        self._columns = {path: columns.Column(schema.field(index)) for path, index in self.indices.items()}
        self.x = self._columns["x"]

    def read(self, table: pa.Table, batch_bytes: int | None = None) -> Generator[int, None, list[Rows]]:
        """Yields the size of each copy before making it. Give tables in order."""
        elements: list[dict[str, pa.Array]] = []
        batches = yield from _batches(table.select(list(self.indices.values())), batch_bytes)
        masks = [columns.present_rows(batch.column(0)) for batch in batches]
        for batch, present in zip(batches, masks, strict=True):
            elements.append({})
            for (path, column), array in zip(self._columns.items(), batch.columns, strict=True):
                elements[-1][path] = yield from column.read(array, present)
        # Where no row shows the width, take the one that the arguments expect.
        width = next((tensor.shape[-1] for tensor in self.shared.values() if prod(tensor.shape) > 1), 0)
        counts = [batch.num_rows - batch.column(0).null_count for batch in batches]
        return [
            Rows({path: self._columns[path].tensor(each, count, width) for path, each in own.items()}, present)
            for own, count, present in zip(elements, counts, masks, strict=True)
        ]

    def write(self, table: pa.Table, batches: list[Rows], results: Sequence[Tensors]) -> pa.Table:
        """`y` replaces x's column, and other outputs are added. Outputs that sum up the rows are one row, alone."""
        if combines := summing(results[0]):
            summary = Summary(combines)
            for rows, outputs in zip(batches, results, strict=True):
                summary.add(rows.count_present, outputs)
            return pa.table({name: _one_row(tensor) for name, tensor in summary.result().items()})
        written = []
        for output in results[0]:
            name = output_name(self.x.field.name, output, table.column_names)
            chunks = [
                self.x.write(output, outputs[output], rows.present)
                for outputs, rows in zip(results, batches, strict=True)
            ]
            field, array = chunks[0].field.with_name(name), pa.chunked_array([chunk.array for chunk in chunks])
            written.append(field)
            if output == MAIN_OUTPUT:
                table = table.set_column(self.indices["x"], field, array)
            else:
                table = table.append_column(field, array)
        return table.replace_schema_metadata(notes.updated(table.schema.metadata, written) or None)


def without_pandas_note(table: pa.Table) -> pa.Table:
    """The note describes a whole frame, and a table that travels may be any part of one."""
    metadata = table.schema.metadata or {}
    if metadata.pop(notes.PANDAS_KEY, None) is None:
        return table
    return table.replace_schema_metadata(metadata or None)
