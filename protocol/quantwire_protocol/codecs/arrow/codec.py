"""The Arrow encoding: a table in, and a table of the same form out."""

from collections.abc import Generator, Sequence
from math import prod
from urllib.parse import parse_qsl

import pyarrow as pa

from quantwire_protocol.call import Arguments, Call, freeze, separate
from quantwire_protocol.codecs import json_text
from quantwire_protocol.codecs.arrow import ipc
from quantwire_protocol.codecs.arrow.notes import ARGUMENTS_KEY
from quantwire_protocol.codecs.arrow.table import TensorColumns, without_pandas_note
from quantwire_protocol.codecs.base import ARROW_FILE, ARROW_STREAM, Decoding, Exchange, Reply, Request
from quantwire_protocol.codecs.json_payloads import split
from quantwire_protocol.codecs.json_values import literal, load_object
from quantwire_protocol.dtypes import byte_size
from quantwire_protocol.errors import ArgumentError, MalformedError, show
from quantwire_protocol.tensor import Spec, Tensors


def _add_query(arguments: Arguments, query: bytes) -> None:
    for name, value in parse_qsl(query.decode(errors="replace"), keep_blank_values=True):
        if name in arguments:
            raise ArgumentError(f"{show(name)} is given twice; expected it once, in the query or the metadata")
        arguments[name] = value if name == "column" else literal(value)


def _read_arguments(request: Request, schema: pa.Schema) -> Generator[int, None, tuple[str, TensorColumns]]:
    stored = (schema.metadata or {}).get(ARGUMENTS_KEY, b"{}")
    skeleton, payloads, parsing_bytes = split(memoryview(stored))
    yield 2 * len(stored) + parsing_bytes
    arguments = load_object(skeleton)
    _add_query(arguments, request.query)
    column = arguments.pop("column", None)
    if "x" in arguments:
        raise ArgumentError("x is the table's tensor column; choose it with ?column=")
    read = json_text.tensor_reader(payloads)
    tensors = separate(request.op, arguments, lambda value: value if isinstance(value, str) else read(value))
    return freeze(arguments), TensorColumns(schema, column, tensors)


def decode(request: Request) -> Decoding:
    body = request.body.data
    yield len(body) // 8
    yield ipc.footprint(body)
    table = ipc.read(body)
    arguments, used = yield from _read_arguments(request, table.schema)
    batches = yield from used.read(table)

    def encode(results: Sequence[Tensors]) -> Reply:
        try:
            parts = ipc.write(without_pandas_note(used.write(table, batches, results)), as_file=ipc.is_file(body))
        except pa.ArrowException as error:
            raise MalformedError(f"the table cannot be written back: {str(error)[:300]!r}") from None
        return Reply([(b"content-type", (ARROW_FILE if ipc.is_file(body) else ARROW_STREAM).encode())], parts)

    null_rows: int = table.column(used.indices["x"]).null_count
    copies = null_rows or used.x.permutation

    def encoding_bytes(spec: Spec) -> int:
        rows = prod(spec.shape[:1]) + -(-null_rows // len(batches))
        offsets = 16 * prod(size or 1 for size in spec.shape[1:-1]) * (len(spec.shape) > 1)
        return rows * (offsets + (2 * byte_size(spec.dtype, prod(spec.shape[1:])) if copies else 0))

    call = Call(request.op, arguments, used.shared, [rows.tensors for rows in batches], used.paths)
    return Exchange(call, encode, encoding_bytes)
