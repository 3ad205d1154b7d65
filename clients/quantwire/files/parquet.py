"""Parquet files. Some of Parquet's types have no twin in Arrow, and need care to pass through."""

import re
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from quantwire.files.arrow import stream_table
from quantwire.files.run import PIECE_BYTES, Job
from quantwire_protocol.errors import ArgumentError, show

_FIRST_ROWS = 16  # Read to learn a row's size in memory, which a compressed file does not tell.
_MAX_PIECE_ROWS = 1 << 20
_ZONED_TIME, _LOCAL_TIME = "Time(isAdjustedToUTC=true", "Time(isAdjustedToUTC=false"


def _open(path: Path, int96_unit: str) -> pq.ParquetFile:
    # A buffered read, so that a file of one huge row group streams too.
    return pq.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False, coerce_int96_timestamp_unit=int96_unit)


def _refuse_lost_types(schema: pq.ParquetSchema) -> None:
    text = str(schema)
    # The writer has one setting for all times of day.
    kinds = ["(Interval", "(Variant", "(BSON", *([f"({_ZONED_TIME}"] if _LOCAL_TIME in text else [])]
    if found := re.search(rf"field_id=\S+ (.*) ({'|'.join(map(re.escape, kinds))})", text):
        raise ArgumentError(
            f"pyarrow cannot write column {show(found[1])} back with its type, {found[2].split('(')[1]}; "
            "cast it or leave it out first"
        )


def _int96_unit(path: Path, columns: list[str]) -> str:
    """Nanoseconds, unless one of Spark's or Hive's timestamps lies outside the years that they can count."""
    with _open(path, "ns") as fine, _open(path, "us") as wide:
        pairs = zip(fine.iter_batches(columns=columns), wide.iter_batches(columns=columns), strict=True)
        return "us" if columns and any(not a.cast(b.schema, safe=False).equals(b) for a, b in pairs) else "ns"


def apply_parquet(job: Job) -> None:
    with _open(job.source, "ns") as file:
        _refuse_lost_types(file.schema)
        leaves = list(file.schema)
        legacy = [leaf.path for leaf in leaves if leaf.physical_type == "INT96"]
    with _open(job.source, _int96_unit(job.source, legacy)) as file:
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
                path,
                result,
                compression=codec.replace("UNCOMPRESSED", "NONE"),
                use_dictionary=plain,
                use_deprecated_int96_timestamps=bool(legacy),
                write_time_adjusted_to_utc=any(_ZONED_TIME in str(leaf.logical_type) for leaf in leaves),
            )

        batches = file.iter_batches(batch_rows) if groups else ()
        stream_table(job, schema, batches, open_writer, lambda piece: len(piece) / max(metadata.num_rows, 1))
