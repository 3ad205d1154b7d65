"""Parquet files. Some of Parquet's types have no twin in Arrow, and a file is refused if it would lose one."""

import json
import re
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from quantwire.files.run import PIECE_BYTES, FileRun
from quantwire.files.table_stream import stream_table
from quantwire_protocol.codecs.arrow.notes import SPARK_KEY
from quantwire_protocol.errors import ArgumentError, show

_FIRST_ROWS = 16  # Read to learn a row's size in memory, which a compressed file does not tell.
_MAX_PIECE_ROWS = 1 << 20
_NANOSECONDS = {"milliseconds": 10**6, "microseconds": 10**3, "nanoseconds": 1}
_CODECS = {"UNCOMPRESSED": "NONE", "UNKNOWN": "LZ4"}  # pyarrow reads Hadoop's LZ4, but has no name for it.


def _open(path: Path, int96_unit: str) -> pq.ParquetFile:
    # A buffered read, so that a file of one huge row group streams too.
    return pq.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False, coerce_int96_timestamp_unit=int96_unit)


def _meaning(leaf: Any) -> dict[str, Any]:
    """A leaf's type, without what only says how its writer spelled it."""
    described = json.loads(leaf.logical_type.to_json())
    is_plain_integer = described.get("isSigned") and f"INT{described['bitWidth']}" == leaf.physical_type
    if described["Type"] == "None" or is_plain_integer:
        return {"Type": leaf.physical_type}
    return {key: value for key, value in described.items() if "converted_type" not in key}


def _leaves_of(schema: pa.Schema, options: dict[str, Any]) -> list[Any]:
    """Those that a file written with these options will have."""
    pq.ParquetWriter(probe := pa.BufferOutputStream(), schema, **options).close()
    return list(pq.read_metadata(pa.BufferReader(probe.getvalue())).schema)


def _fits_nanoseconds(file: pq.ParquetFile, leaf: int) -> bool:
    """pyarrow and pandas read INT96 as nanoseconds, and wrap what lies beyond the years that those can count."""
    unit = _NANOSECONDS[_meaning(file.schema.column(leaf))["timeUnit"]]
    found = [file.metadata.row_group(index).column(leaf).statistics for index in range(file.num_row_groups)]
    return all(
        each and (not each.num_values or (each.has_min_max and max(-each.min_raw, each.max_raw) * unit < 2**63))
        for each in found
    )


def _refuse_lost_types(file: pq.ParquetFile, schema: pa.Schema, options: dict[str, Any]) -> None:
    lost = re.findall(r"field_id=\S+ (.*) \((Variant)", str(file.schema))  # A group's type shows in no leaf.
    for index, (before, after) in enumerate(zip(file.schema, _leaves_of(schema, options), strict=True)):
        # The writer has one setting for all timestamps. Spark's note says what each one of its own means.
        is_noted = after.physical_type == "INT96" and SPARK_KEY in (schema.metadata or {})
        if _meaning(before) != _meaning(after) and not (is_noted and _fits_nanoseconds(file, index)):
            lost.append((before.path, _meaning(before)["Type"]))
    for name, kind in lost:
        raise ArgumentError(
            f"pyarrow cannot write column {show(name)} back with its type, {kind}; cast it or leave it out first"
        )


def _int96_unit(path: Path, columns: list[str]) -> str:
    """Nanoseconds, unless one of Spark's or Hive's timestamps lies outside the years that they can count."""
    with _open(path, "ns") as fine, _open(path, "us") as wide:
        pairs = zip(fine.iter_batches(columns=columns), wide.iter_batches(columns=columns), strict=True)
        return "us" if columns and any(not a.cast(b.schema, safe=False).equals(b) for a, b in pairs) else "ns"


def _rows_at_once(file: pq.ParquetFile) -> int:
    groups = [file.metadata.row_group(index) for index in range(file.num_row_groups)]
    first = next(file.iter_batches(_FIRST_ROWS), None)
    sizes = [group.total_byte_size // max(group.num_rows, 1) for group in groups]
    row_bytes: int = max([1, *sizes, first.nbytes // len(first) if first else 0])
    return min(max(PIECE_BYTES // 4 // row_bytes, 1), _MAX_PIECE_ROWS)


def apply_parquet(run: FileRun) -> None:
    with _open(run.source, "ns") as file:
        legacy = [leaf.path for leaf in file.schema if leaf.physical_type == "INT96"]
    with _open(run.source, _int96_unit(run.source, legacy)) as file:
        metadata = file.metadata
        stored = {key: value for key, value in (metadata.metadata or {}).items() if key != b"ARROW:schema"}
        schema = file.schema_arrow.with_metadata(stored | (file.schema_arrow.metadata or {}))
        times = [meaning for meaning in map(_meaning, file.schema) if meaning["Type"] == "Time"]
        options = {
            "use_deprecated_int96_timestamps": bool(legacy),
            "write_time_adjusted_to_utc": any(each["isAdjustedToUTC"] for each in times),
        }
        if not run.summaries:
            _refuse_lost_types(file, schema, options)
        chunks = map(metadata.row_group(0).column, range(metadata.num_columns)) if metadata.num_row_groups else ()
        codecs = [_CODECS.get(chunk.compression, chunk.compression) for chunk in chunks] or ["SNAPPY"]

        def open_writer(target: Any, result: pa.Schema) -> Any:
            # Trying a dictionary on floats only costs time. Without one, an 8-bit integer takes four bytes.
            leaves = _leaves_of(result, options)
            plain = [each.name for each in result if not each.type.num_fields and not pa.types.is_floating(each.type)]
            plain += [leaf.path for leaf in leaves if json.loads(leaf.logical_type.to_json()).get("bitWidth", 32) <= 16]
            # Leaves keep their places, and those that are added come last.
            paths = [leaf.path for leaf in leaves]
            compression = dict(zip(paths, codecs + codecs[:1] * len(paths), strict=False))
            return pq.ParquetWriter(target, result, compression=compression, use_dictionary=plain, **options)

        batches = file.iter_batches(_rows_at_once(file)) if metadata.num_row_groups else ()
        stream_table(run, schema, batches, open_writer, lambda piece: len(piece) / max(metadata.num_rows, 1))
