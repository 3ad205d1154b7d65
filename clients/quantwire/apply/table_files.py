"""Parquet and Arrow files."""

import json
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from quantwire.apply.job import PIECE_BYTES, Job, overlapped
from quantwire.tables import TableCall
from quantwire_protocol.codecs.arrow import columns, ipc

_FIRST_ROWS = 16  # Read to learn a row's size in memory, which a compressed file does not tell.
_MAX_PIECE_ROWS = 1 << 20


def _pieces(batches: Iterable[pa.RecordBatch], schema: pa.Schema) -> Iterator[pa.Table]:
    """Tables of about PIECE_BYTES, and at least one."""
    gathered, size, yielded = [], 0, False
    for batch in batches:
        step = max(1, PIECE_BYTES * len(batch) // max(batch.nbytes, 1))
        for start in range(0, len(batch), step):
            gathered.append(batch.slice(start, step))
            size += gathered[-1].nbytes
            if size >= PIECE_BYTES // 2:
                yield pa.Table.from_batches(gathered, schema)
                gathered, size, yielded = [], 0, True
    if gathered or not yielded:
        yield pa.Table.from_batches(gathered, schema)


def _metadata(source: pa.Schema, result: pa.Schema, changed: str) -> dict[bytes, bytes]:
    """pandas keeps its index here, so only its note on the changed column goes."""
    metadata = dict(result.metadata or {})
    if text := (source.metadata or {}).get(b"pandas"):
        notes = json.loads(text)
        notes["columns"] = [each for each in notes["columns"] if each.get("field_name") != changed]
        metadata[b"pandas"] = json.dumps(notes).encode()
    return metadata


def _stream(
    job: Job,
    schema: pa.Schema,
    batches: Iterable[pa.RecordBatch],
    open_writer: Callable[[Path, pa.Schema], Any],
    share: Callable[[pa.Table], float],
) -> None:
    call = TableCall(job.op, schema, job.column, job.arguments)
    draft, writer = job.draft(job.target), None

    def checked() -> Iterator[pa.Table]:
        for piece in _pieces(batches, schema):
            call.check(piece)
            yield piece

    def run(piece: pa.Table) -> tuple[pa.Table, float]:
        return job.client.drive(call.run(job.client.session, piece)), share(piece)

    try:
        for result, done in overlapped(run, checked()):
            if writer is None:
                changed = schema.names[columns.find(schema, job.column)]
                writer = open_writer(draft, result.schema.with_metadata(_metadata(schema, result.schema, changed)))
            writer.write_table(result)
            job.advance(len(result), done)
    finally:
        if writer is not None:
            writer.close()


def apply_parquet(job: Job) -> None:
    # A buffered read, so that a file of one huge row group streams too.
    with pq.ParquetFile(job.source, buffer_size=1 << 20, pre_buffer=False) as file:
        metadata = file.metadata
        groups = [metadata.row_group(index) for index in range(metadata.num_row_groups)]
        first = next(file.iter_batches(_FIRST_ROWS), None) if groups else None
        sizes = [group.total_byte_size // max(group.num_rows, 1) for group in groups]
        row_bytes = max([1, *sizes, first.nbytes // len(first) if first else 0])
        batch_rows = min(max(PIECE_BYTES // 4 // row_bytes, 1), _MAX_PIECE_ROWS)
        codec = groups[0].column(0).compression if groups else "SNAPPY"
        stored = {key: value for key, value in (metadata.metadata or {}).items() if key != b"ARROW:schema"}
        schema = file.schema_arrow.with_metadata(stored | (file.schema_arrow.metadata or {}))

        def open_writer(path: Path, result: pa.Schema) -> Any:
            # Trying a dictionary on a tensor's elements only costs time.
            plain = [
                field.name for field in result if not field.type.num_fields and not pa.types.is_floating(field.type)
            ]
            return pq.ParquetWriter(
                path, result, compression=codec.replace("UNCOMPRESSED", "NONE"), use_dictionary=plain
            )

        batches = file.iter_batches(batch_rows) if groups else ()
        _stream(job, schema, batches, open_writer, lambda piece: len(piece) / max(metadata.num_rows, 1))


def apply_arrow(job: Job) -> None:
    with pa.OSFile(str(job.source)) as file:
        as_file = file.read(len(ipc.MAGIC)) == ipc.MAGIC
        file.seek(0)
        reader = pa.ipc.open_file(file) if as_file else pa.ipc.open_stream(file)
        batches = map(reader.get_batch, range(reader.num_record_batches)) if as_file else reader
        options = pa.ipc.IpcWriteOptions(emit_dictionary_deltas=True)
        size = file.size()

        def open_writer(path: Path, result: pa.Schema) -> Any:
            return (pa.ipc.new_file if as_file else pa.ipc.new_stream)(str(path), result, options=options)

        _stream(job, reader.schema, batches, open_writer, lambda piece: piece.nbytes / size)
