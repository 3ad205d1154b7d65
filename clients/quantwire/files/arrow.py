"""Arrow's own files and streams."""

from collections.abc import Iterator
from typing import Any

import pyarrow as pa

from quantwire.files.run import FileRun
from quantwire.files.table_stream import stream_table
from quantwire_protocol.codecs.arrow import ipc
from quantwire_protocol.errors import ArgumentError, MalformedError


def _whole_stream(run: FileRun, file: Any, reader: Any) -> Iterator[Any]:
    """pyarrow takes a stream that stops between two batches, or has another after it, for a whole one."""
    position = file.tell()
    for batch in reader.iter_batches_with_custom_metadata():
        position = file.tell()
        yield batch
    if not position < file.tell() == file.size():
        raise MalformedError(f"{run.source} is not one whole Arrow stream: it is cut off, or more follows it")


def _without_metadata(read: Any) -> pa.RecordBatch:
    if read.custom_metadata:
        raise ArgumentError("a record batch has metadata of its own, which OUT would lose, since batches are cut anew")
    return read.batch


def apply_arrow(run: FileRun) -> None:
    with pa.OSFile(str(run.source)) as file:
        as_file, size = file.read(len(ipc.MAGIC)) == ipc.MAGIC, file.size()
        file.seek(0)
        reader = pa.ipc.open_file(file) if as_file else pa.ipc.open_stream(file)
        options = pa.ipc.IpcWriteOptions(emit_dictionary_deltas=True)

        def open_writer(target: Any, result: pa.Schema) -> Any:
            if as_file:
                return pa.ipc.new_file(target, result, options=options, metadata=reader.metadata)
            return pa.ipc.new_stream(target, result, options=options)

        if as_file:
            batches: Iterator[Any] = map(reader.get_batch_with_custom_metadata, range(reader.num_record_batches))
        else:
            batches = _whole_stream(run, file, reader)
        stream_table(
            run, reader.schema, map(_without_metadata, batches), open_writer, lambda piece: piece.nbytes / size
        )
