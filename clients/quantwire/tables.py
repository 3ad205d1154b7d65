"""Runs an op over a table's column. Only the columns that the op reads travel, a piece at a time."""

import sys
from collections.abc import Mapping
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import pyarrow as pa

from quantwire import arrays, calls, splitting
from quantwire.transports.base import Flow, Transport
from quantwire_protocol.call import Call, freeze, separate
from quantwire_protocol.codecs.arrow.notes import ARGUMENTS_KEY
from quantwire_protocol.codecs.arrow.table import Rows, TensorColumns, without_pandas_note
from quantwire_protocol.codecs.base import unmetered
from quantwire_protocol.codecs.json_values import load_object
from quantwire_protocol.errors import ArgumentError, show
from quantwire_protocol.tensor import Tensors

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
    """One op over one column, in tables of one schema."""

    def __init__(self, op: str, schema: pa.Schema, column: str | None, arguments: Mapping[str, Any]) -> None:
        stored = (schema.metadata or {}).get(ARGUMENTS_KEY)
        document = (load_object(stored) if stored else {}) | calls.plain(op, arguments)
        calls.refuse_reserved(document)
        stored_column = document.pop("column", None)
        column = stored_column if column is None else column
        if "x" in document:
            raise ArgumentError("x is the table's tensor column; choose it with column")
        tensors = separate(op, document, lambda value: value if isinstance(value, str) else arrays.to_tensor(value))
        self.columns = TensorColumns(schema, None if column is None else str(column), tensors)
        self._call = Call(op, freeze(document), {}, columns=self.columns.paths)

    def read(self, table: pa.Table) -> list[Rows]:
        """Give tables in order, so that a ragged row or a null is named by its place in the whole."""
        return unmetered(self.columns.read(table, PIECE_BYTES))

    def send(self, transport: Transport, batches: list[Rows]) -> Flow[list[Tensors]]:
        results = []
        for rows in batches:
            call = self._call._replace(tensors=rows.tensors | self.columns.shared)
            results.append((yield from splitting.send_whole(transport, call)))
        return results

    def run(self, transport: Transport, table: pa.Table, batches: list[Rows]) -> Flow[pa.Table]:
        return self.columns.write(table, batches, (yield from self.send(transport, batches)))


def _as_pandas(result: pa.Table, given: Any, x_index: int) -> Any:
    frame = result.to_pandas(integer_object_nulls=True)  # By default, a null turns a column of ids into floats.
    # A summary has no note, and an index comes after the columns.
    if not (isinstance(given, type(frame)) and result.schema.pandas_metadata and x_index < given.shape[1]):
        return frame
    kept = given.copy(deep=False)  # Labels and dtypes do not all survive a trip through Arrow.
    kept.isetitem(x_index, frame.iloc[:, x_index].array)
    for name, added in frame.iloc[:, given.shape[1] :].items():
        kept[name] = added.array
    return kept


def _as_polars(result: pa.Table) -> Any:
    polars = import_module("polars")
    try:
        return polars.from_arrow(result)
    except polars.exceptions.PolarsError as error:
        raise ArgumentError(f"Polars cannot hold this table; leave out returns, or the column: {error}") from None


def run_table(
    transport: Transport, op: str, data: Any, column: str | None, arguments: Mapping[str, Any], returns: str
) -> Flow[Any]:
    if returns not in ("pyarrow", "polars", "pandas") or not (returns in sys.modules or find_spec(returns)):
        raise ArgumentError(f"returns is {show(returns)}; expected pyarrow or, if it is installed, polars or pandas")
    table = as_table(data)
    call = TableCall(op, table.schema, column, arguments)
    result = yield from call.run(transport, table, call.read(table))
    if returns == "pandas":
        return _as_pandas(result, data, call.columns.indices["x"])
    result = without_pandas_note(result)
    return _as_polars(result) if returns == "polars" else result
