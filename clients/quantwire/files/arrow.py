"""Files of tables, and Arrow's own."""

import json
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa

from quantwire.files.run import PIECE_BYTES, Job, overlapped
from quantwire.tables import TableCall
from quantwire_protocol.codecs.arrow import columns, ipc
from quantwire_protocol.errors import MalformedError

_END = b"\xff" * 4 + bytes(4)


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


def stream_table(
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


def apply_arrow(job: Job) -> None:
    with pa.OSFile(str(job.source)) as file:
        as_file = file.read(len(ipc.MAGIC)) == ipc.MAGIC
        file.seek(0)
        reader = pa.ipc.open_file(file) if as_file else pa.ipc.open_stream(file)
        batches = map(reader.get_batch, range(reader.num_record_batches)) if as_file else reader
        options = pa.ipc.IpcWriteOptions(emit_dictionary_deltas=True)
        size = file.size()

        def open_writer(path: Path, result: pa.Schema) -> Any:
            if as_file:
                return pa.ipc.new_file(str(path), result, options=options, metadata=reader.metadata)
            return pa.ipc.new_stream(str(path), result, options=options)

        stream_table(job, reader.schema, batches, open_writer, lambda piece: piece.nbytes / size)
        # pyarrow takes a stream that stops between two batches, or has another after it, for a whole one.
        if not as_file and (file.tell() != size or file.read_at(len(_END), size - len(_END)) != _END):
            raise MalformedError(f"{job.source} is not one whole Arrow stream: it is cut off, or more follows it")
