"""A table as calls, one for each record batch, and their outputs as a table."""

from collections.abc import Generator
from math import prod
from typing import Any
from urllib.parse import parse_qsl

import pyarrow as pa

from quantwire_protocol.call import Arguments, Call, freeze, separate
from quantwire_protocol.codecs import ARROW_FILE, ARROW_STREAM, Decoding, Exchange, Reply, Request, json_text
from quantwire_protocol.codecs.arrow import columns, ipc
from quantwire_protocol.codecs.json_values import PARSED_BYTES_PER_JSON_BYTE, literal, load_object
from quantwire_protocol.dtypes import byte_size
from quantwire_protocol.errors import ArgumentError, MalformedError, show
from quantwire_protocol.tensor import Spec, Tensor, Tensors

ARGUMENTS_KEY = b"quantwire.arguments"
_SMALL_BATCH_BYTES = 256 << 10  # Below this, joining batches costs less than a call for each.


def fresh_metadata(schema: pa.Schema) -> dict[bytes, bytes]:
    """The schema's metadata, less what no longer holds once a column has changed."""
    return {key: value for key, value in (schema.metadata or {}).items() if key not in (ARGUMENTS_KEY, b"pandas")}


def _arguments(
    request: Request, schema: pa.Schema
) -> Generator[int, None, tuple[str | None, Arguments, dict[str, Tensor | str]]]:
    """The tensor column's name, the plain arguments, and each tensor argument or the column that it names."""
    stored = (schema.metadata or {}).get(ARGUMENTS_KEY, b"{}")
    skeleton, payloads = json_text.split(memoryview(stored))
    yield 2 * len(stored) + PARSED_BYTES_PER_JSON_BYTE * len(skeleton)
    arguments = load_object(skeleton)
    for name, value in parse_qsl(request.query.decode(errors="replace"), keep_blank_values=True):
        if name in arguments:
            raise ArgumentError(f"{show(name)} is given twice; expected it once, in the query or the metadata")
        arguments[name] = value if name == "column" else literal(value)
    column = arguments.pop("column", None)
    if "x" in arguments:
        raise ArgumentError("x is the table's tensor column; choose it with ?column=")
    read = json_text.tensor_reader(payloads)
    tensors = separate(request.op, arguments, lambda value: value if isinstance(value, str) else read(value))
    return column, arguments, tensors


def _batches(table: pa.Table) -> Generator[int, None, list[pa.RecordBatch]]:
    batches = [batch for batch in table.to_batches() if batch.num_rows]
    if len(batches) > 1 and (size := table.get_total_buffer_size()) < len(batches) * _SMALL_BATCH_BYTES:
        yield size
        return table.combine_chunks().to_batches()  # type: ignore[no-any-return]
    return batches or [
        pa.RecordBatch.from_arrays([pa.nulls(0, each.type) for each in table.schema], schema=table.schema)
    ]


def decode(request: Request) -> Decoding:
    body = request.body.data
    yield len(body) // 8
    yield ipc.footprint(body)
    table = ipc.read(body)
    name, arguments, tensors = yield from _arguments(request, table.schema)
    shared = {path: tensor for path, tensor in tensors.items() if isinstance(tensor, Tensor)}
    named = {"x": name} | {path: name for path, name in tensors.items() if isinstance(name, str)}
    indices = {path: columns.find(table.schema, name) for path, name in named.items()}
    readers = {path: columns.Column(table.field(index)) for path, index in indices.items()}

    masks: list[columns.Mask] = []
    read: list[tuple[int, list[Any]]] = []
    for batch in (yield from _batches(table.select(list(indices.values())))):
        masks.append(columns.present_rows(batch.column(0)))
        elements = []
        for reader, array in zip(readers.values(), batch.columns, strict=True):
            elements.append((yield from reader.read(array, masks[-1])))
        read.append((batch.num_rows - batch.column(0).null_count, elements))
    # Where no row shows the width, take the one that the arguments expect.
    width = next((tensor.shape[-1] for tensor in shared.values() if prod(tensor.shape) > 1), 0)
    frozen, per_row = freeze(arguments), frozenset(readers)
    calls = []
    for rows, elements in read:
        own = {path: readers[path].tensor(each, rows, width) for path, each in zip(readers, elements, strict=True)}
        calls.append(Call(request.op, frozen, own | shared, per_row))

    def encode(results: list[Tensors]) -> Reply:
        try:
            result = _with_outputs(table, indices["x"], readers["x"], results, masks)
            parts = ipc.write(result, as_file=ipc.is_file(body))
        except pa.ArrowException as error:
            raise MalformedError(f"the table cannot be written back: {str(error)[:300]!r}") from None
        return Reply([(b"content-type", (ARROW_FILE if ipc.is_file(body) else ARROW_STREAM).encode())], parts)

    null_rows: int = table.column(indices["x"]).null_count
    copies = null_rows or getattr(readers["x"].field.type, "permutation", None)

    def encoding_bytes(spec: Spec) -> int:
        rows = spec.shape[0] + -(-null_rows // len(calls))
        offsets = 16 * prod(size or 1 for size in spec.shape[1:-1]) * (len(spec.shape) > 1)
        return rows * (offsets + (2 * byte_size(spec.dtype, prod(spec.shape[1:])) if copies else 0))

    return Exchange(calls, encode, encoding_bytes)


def _with_outputs(
    table: pa.Table, index: int, column: columns.Column, results: list[Tensors], masks: list[columns.Mask]
) -> pa.Table:
    for output, first in results[0].items():
        chunks = [column.write(output, each[output], mask) for each, mask in zip(results, masks, strict=True)]
        array = pa.chunked_array(chunks)
        if output == "y":
            table = table.set_column(
                index, columns.tagged(column.field.with_type(array.type), output, first.dtype), array
            )
        else:
            field = pa.field(columns.added_name(column.field.name, output, table.column_names), array.type)
            table = table.append_column(columns.tagged(field, output, first.dtype), array)
    return table.replace_schema_metadata(fresh_metadata(table.schema) or None)
