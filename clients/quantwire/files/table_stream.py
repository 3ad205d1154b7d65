"""Streams record batches through an op, and into a writer."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import pyarrow as pa

from quantwire.files.overlap import overlapped
from quantwire.files.run import PIECE_BYTES, FileRun
from quantwire.files.summaries import Summaries
from quantwire.tables import TableCall
from quantwire_protocol.codecs.arrow.table import Rows
from quantwire_protocol.tensor import Tensors


class _Piece(NamedTuple):
    table: pa.Table
    batches: list[list[Rows]]
    """For each column that the op runs on."""


def _compact(part: pa.RecordBatch) -> pa.RecordBatch:
    """A slice of string views would be written with all the text of its batch."""
    for index, field in enumerate(part.schema):
        if pa.types.is_string_view(field.type) or pa.types.is_binary_view(field.type):
            part = part.set_column(index, field, part.column(index).cast(pa.large_binary()).cast(field.type))
    return part


def _tables(batches: Iterable[pa.RecordBatch], schema: pa.Schema, calls: list[TableCall]) -> Iterator[pa.Table]:
    """Of about PIECE_BYTES, and at least one. The first goes on until it shows what shape each column's rows have."""
    gathered, size, yielded = [], 0, False
    unseen = {call.columns.indices["x"] for call in calls if not call.columns.x.knows_shape}
    for batch in batches:
        rows = max(1, PIECE_BYTES * len(batch) // max(batch.nbytes, 1))
        for start in range(0, len(batch), rows):
            gathered.append(part := batch if rows >= len(batch) else _compact(batch.slice(start, rows)))
            size += part.nbytes
            unseen = {index for index in unseen if part.column(index).null_count == len(part)}
            if size >= PIECE_BYTES // 2 and not unseen:
                yield pa.Table.from_batches(gathered, schema)
                gathered, size, yielded = [], 0, True
    if gathered or not yielded:
        yield pa.Table.from_batches(gathered, schema)


def _for_column(value: Any, column: str | None) -> Any:
    """`{name}` in the name of a column stands for the one that the op runs on."""
    if isinstance(value, dict):
        return {key: _for_column(each, column) for key, each in value.items()}
    if isinstance(value, list):
        return [_for_column(each, column) for each in value]
    return value.replace("{name}", column) if column and isinstance(value, str) else value


def _with_a_type(field: pa.Field, run: FileRun) -> pa.Field:
    """pandas writes none for a column without values, but another part of the folder may show it."""
    if not pa.types.is_null(field.type):
        return field
    namesakes = (each for schema in run.folder_schemas() for each in schema if each.name == field.name)
    return next((field.with_type(each.type) for each in namesakes if not pa.types.is_null(each.type)), field)


def _sum_up(
    run: FileRun,
    summaries: Summaries,
    calls: list[TableCall],
    pieces: Iterable[_Piece],
    share: Callable[[pa.Table], float],
) -> None:
    def compute(piece: _Piece) -> tuple[_Piece, list[list[Tensors]]]:
        columns = zip(calls, piece.batches, strict=True)
        return piece, [run.transport.drive(call.send(run.transport, rows)) for call, rows in columns]

    for piece, results in overlapped(compute, pieces):
        for call, batches, outputs in zip(calls, piece.batches, results, strict=True):
            summaries.add(
                call.columns.x.field.name, zip([rows.count_present for rows in batches], outputs, strict=True)
            )
        run.advance(len(piece.table), share(piece.table))


def stream_table(
    run: FileRun,
    schema: pa.Schema,
    batches: Iterable[pa.RecordBatch],
    open_writer: Callable[[Any, pa.Schema], Any],
    share: Callable[[pa.Table], float],
) -> None:
    names: list[Any] = list(dict.fromkeys(run.columns)) or [None]
    typed = pa.schema([_with_a_type(field, run) for field in schema], schema.metadata)
    calls = [TableCall(run.op, typed, name, _for_column(run.arguments, name)) for name in names]
    if retyped := {index for call in calls for index in call.columns.indices.values() if typed[index] != schema[index]}:
        schema = pa.schema([typed[i] if i in retyped else field for i, field in enumerate(schema)], schema.metadata)
        batches = (batch.cast(schema) for batch in batches)
    pieces = (_Piece(table, [call.read(table) for call in calls]) for table in _tables(batches, schema, calls))
    if run.summaries:
        _sum_up(run, run.summaries, calls, pieces, share)
        return
    target, writer = run.opened or run.drafts.open(run.target), None

    def compute(piece: _Piece) -> tuple[pa.Table, float]:
        table = piece.table
        for call, rows in zip(calls, piece.batches, strict=True):
            table = run.transport.drive(call.run(run.transport, table, rows))
        return table, share(piece.table)

    try:
        for result, done in overlapped(compute, pieces):
            writer = writer or open_writer(target, result.schema)
            writer.write_table(result)
            run.advance(len(result), done)
    finally:
        if writer is not None:
            writer.close()
