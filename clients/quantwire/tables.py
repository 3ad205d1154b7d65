"""Runs an op over a table's column. Only the columns that the op reads travel, in pieces that the server takes."""

import sys
from collections.abc import Mapping
from typing import Any

import pyarrow as pa

from quantwire import arrays
from quantwire.session import Flow, Session, op_path, write_document
from quantwire_protocol.call import separate
from quantwire_protocol.codecs import ARROW_STREAM, json_text
from quantwire_protocol.codecs.arrow import columns, ipc
from quantwire_protocol.codecs.arrow.table import ARGUMENTS_KEY, fresh_metadata
from quantwire_protocol.codecs.json_values import load_object
from quantwire_protocol.errors import ArgumentError, TooLargeError

PIECE_BYTES = 32 << 20


def as_table(data: Any) -> pa.Table:
    pandas = sys.modules.get("pandas")
    try:
        if pandas and isinstance(data, pandas.DataFrame):
            # pyarrow would keep a run of consecutive ids only in the metadata, which the result does not carry.
            plain_index = data.index.name is None and data.index.equals(pandas.RangeIndex(len(data)))
            return pa.Table.from_pandas(data, preserve_index=not plain_index)
        return data if isinstance(data, pa.Table) else pa.table(data)
    except (pa.ArrowException, TypeError, ValueError) as error:
        raise ArgumentError(
            f"pyarrow cannot read this {type(data).__name__} as a table (collect a lazy frame first): {error}"
        ) from None


class TableCall:
    """One op over tables of one schema."""

    def __init__(self, op: str, schema: pa.Schema, column: str | None, arguments: Mapping[str, Any]) -> None:
        self._path = op_path(op)
        self._index = columns.find(schema, None if column is None else str(column))
        stored = load_object((schema.metadata or {}).get(ARGUMENTS_KEY, b"{}"))
        document = {**stored, **arrays.plain(op, arguments), "column": schema.names[self._index]}
        self._metadata = {ARGUMENTS_KEY: b"".join(write_document(document, json_text.Writer()))}
        named = [name for name in separate(op, document, lambda value: value).values() if isinstance(name, str)]
        self._sent = list(dict.fromkeys([self._index, *(columns.find(schema, name) for name in named)]))
        self._readers = [columns.Column(schema.field(index)) for index in self._sent]
        self._piece_bytes = PIECE_BYTES

    def check(self, table: pa.Table) -> None:
        """Refuses ragged rows and nulls here, since the server sees one piece at a time. Give tables in order."""
        for batch in table.select(self._sent).to_batches():
            present = columns.present_rows(batch.column(0))
            for reader, array in zip(self._readers, batch.columns, strict=True):
                for _ in reader.read(array, present):
                    pass

    def run(self, session: Session, table: pa.Table) -> Flow[pa.Table]:
        sent = table.select(self._sent).replace_schema_metadata(self._metadata)
        row_bytes = sent.nbytes // max(len(sent), 1) + 1
        replies: list[pa.Table] = []
        done = 0
        while done < len(sent) or not replies:
            piece = sent.slice(done, max(1, self._piece_bytes // row_bytes))
            try:
                body = yield from session.fetch(self._path, ARROW_STREAM, ipc.write(piece))
            except TooLargeError:
                if len(piece) <= 1:
                    raise
                self._piece_bytes = len(piece) * row_bytes // 2
                continue
            replies.append(ipc.read(body.data))
            done += len(piece)
        reply = pa.concat_tables(replies)
        table = table.set_column(self._index, reply.field(0), reply.column(0))
        name = reply.field(0).name
        for index in range(len(self._sent), reply.num_columns):
            columns.added_name(name, reply.field(index).name[len(name) + 1 :], table.column_names)
            table = table.append_column(reply.field(index), reply.column(index))
        return table.replace_schema_metadata(fresh_metadata(table.schema) or None)


def run_table(session: Session, op: str, data: Any, column: str | None, arguments: Mapping[str, Any]) -> Flow[pa.Table]:
    table = as_table(data)
    call = TableCall(op, table.schema, column, arguments)
    call.check(table)
    return (yield from call.run(session, table))
