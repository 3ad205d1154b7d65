"""The notes in which other tools repeat a table's schema. A tool that finds a stale one misreads the table."""

import json
from collections.abc import Callable
from typing import Any

import pyarrow as pa

from quantwire_protocol.codecs.arrow import extensions

ARGUMENTS_KEY = b"quantwire.arguments"
PANDAS_KEY, SPARK_KEY = b"pandas", b"org.apache.spark.sql.parquet.row.metadata"
_SPARK_TYPES = {
    "int8": "byte",
    "int16": "short",
    "int32": "integer",
    "int64": "long",
    "float": "float",
    "double": "double",
    "uint8": "short",
    "uint16": "integer",
    "uint32": "long",
}


def _spark_type(kind: Any) -> object:
    kind = extensions.storage_type(kind)
    if kind.num_fields:
        return {"type": "array", "elementType": _spark_type(kind.value_type), "containsNull": True}
    return _SPARK_TYPES.get(str(kind), "binary")


def _spark(note: Any, written: list[pa.Field]) -> None:
    """Without its note, Spark would take a timestamp_ntz that is stored as INT96 for one in the session's zone."""
    by_name = {each["name"]: each for each in note["fields"]}
    for field in written:
        entry = by_name.setdefault(field.name, {"name": field.name, "nullable": True, "metadata": {}})
        entry["type"] = _spark_type(field.type)
    note["fields"] = list(by_name.values())


def _pandas(note: Any, written: list[pa.Field]) -> None:
    """It also says which column is the index."""
    names, known = {field.name for field in written}, {each.get("field_name") for each in note["columns"]}
    note["columns"] = [each for each in note["columns"] if each.get("field_name") not in names]
    if names - known and [each["pandas_type"] for each in note.get("column_indexes", [])] != ["unicode"]:
        note["column_indexes"] = []  # pandas would try to read an added name as a number or a tuple.


def _hugging_face(note: Any, written: list[pa.Field]) -> None:
    for field in written:
        note["info"]["features"].pop(field.name, None)


_UPDATES: dict[bytes, Callable[[Any, list[pa.Field]], None]] = {
    SPARK_KEY: _spark,
    PANDAS_KEY: _pandas,
    b"huggingface": _hugging_face,
}
# Their readers fall back on the file's own schema.
_DROPPED = (ARGUMENTS_KEY, b"avro.schema", b"parquet.avro.schema", b"iceberg.schema")


def updated(metadata: dict[bytes, bytes] | None, written: list[pa.Field]) -> dict[bytes, bytes]:
    """A schema's metadata, once these columns have been changed or added."""
    kept = {key: value for key, value in (metadata or {}).items() if key not in _DROPPED}
    for key in kept.keys() & _UPDATES.keys():
        try:
            note = json.loads(kept[key])
            _UPDATES[key](note, written)
            kept[key] = json.dumps(note).encode()
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
            del kept[key]  # Its own tool could not read it either.
    return kept
