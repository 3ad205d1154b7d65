"""Arrow's stream and file formats: what reading one would cost, reading it, and writing it without a copy."""

import struct
from collections.abc import Iterator
from typing import Any

import pyarrow as pa

from quantwire_protocol.codecs.base import Part
from quantwire_protocol.errors import MalformedError

MAGIC = b"ARROW1"
_DICTIONARY_BATCH, _RECORD_BATCH = 2, 3
_BYTES_PER_ARRAY = 1024  # Arrow's and Python's objects for one column of one batch.
_BYTES_PER_ROW = 2  # Rows without bytes still take time and bitmaps.


class _Flat:
    """A FlatBuffers table. pyarrow parses these too, but shows a buffer's size only by inflating it."""

    def __init__(self, data: memoryview, pointer: int) -> None:
        self._data = data
        self._at = pointer + _read("I", data, pointer)
        self._fields = self._at - _read("i", data, self._at)

    def find(self, field: int) -> int:
        slot = 4 + 2 * field
        offset = _read("H", self._data, self._fields + slot) if slot < _read("H", self._data, self._fields) else 0
        return offset and self._at + offset

    def number(self, field: int, code: str) -> int:
        return _read(code, self._data, at) if (at := self.find(field)) else 0

    def table(self, field: int) -> "_Flat":
        return _Flat(self._data, self.find(field) or -1)

    def structs(self, field: int, layout: str) -> list[tuple[int, ...]]:
        if not (at := self.find(field)):
            return []
        at += _read("I", self._data, at)
        size = _read("I", self._data, at) * struct.calcsize(layout)
        return list(struct.iter_unpack(layout, self._data[at + 4 : at + 4 + size]))


def _read(code: str, data: memoryview, at: int) -> int:
    if at < 0:
        raise struct.error
    return struct.unpack_from(f"<{code}", data, at)[0]  # type: ignore[no-any-return]


def _message(data: memoryview, at: int) -> tuple[int, int, bool]:
    """The memory that the message at `at` unfolds to, where it ends, and whether it ends the stream."""
    at += 8 if _read("i", data, at) == -1 else 4
    if not (size := _read("I", data, at - 4)):
        return 0, at, True
    metadata = data[at : at + size]
    message = _Flat(metadata, 0)
    length = message.number(3, "Q")
    body = data[at + size : at + size + length]
    cost = _BYTES_PER_ARRAY + 16 * size
    if (kind := message.number(1, "B")) in (_DICTIONARY_BATCH, _RECORD_BATCH):
        batch = message.table(2).table(1) if kind == _DICTIONARY_BATCH else message.table(2)
        buffers = batch.structs(2, "<QQ")
        cost += _BYTES_PER_ARRAY * len(batch.structs(1, "<QQ")) + _BYTES_PER_ROW * batch.number(0, "Q")
        if batch.find(3) or b"ARROW:experimental_compression" in metadata.tobytes():
            cost += sum(max(_read("q", body, offset), 0) for offset, size in buffers if size)
        else:  # Buffers that overlap cost what they would apart.
            cost += max(sum(size for _, size in buffers) - len(body), 0)
    return cost, at + size + length, False


def _stream_costs(data: memoryview) -> Iterator[int]:
    at, ended = 0, False
    while not ended:
        cost, at, ended = _message(data, at)
        yield cost
    if at != len(data):
        raise MalformedError(f"found {len(data) - at} bytes after the end of the Arrow stream; expected one stream")


def _file_costs(data: memoryview) -> Iterator[int]:
    if data[-len(MAGIC) :] != MAGIC:
        raise struct.error
    end = len(data) - len(MAGIC) - 4
    footer = _Flat(data, end - _read("i", data, end))
    blocks = footer.structs(2, "<QI4xQ") + footer.structs(3, "<QI4xQ")
    if sum(size + length for _, size, length in blocks) > len(data):
        raise struct.error
    for at, _, _ in blocks:
        yield _message(data, at)[0]


def is_file(data: memoryview) -> bool:
    return data[: len(MAGIC)] == MAGIC


def footprint(data: memoryview) -> int:
    """The memory that `read` will take beyond the body, known before anything is inflated."""
    try:
        return sum(_file_costs(data) if is_file(data) else _stream_costs(data))
    except (struct.error, OverflowError):
        raise MalformedError("the body is not a whole Arrow stream or file: it is cut off or corrupt") from None


def read(data: memoryview) -> pa.Table:
    options = pa.ipc.IpcReadOptions(use_threads=False)
    try:
        reader = (pa.ipc.open_file if is_file(data) else pa.ipc.open_stream)(pa.py_buffer(data), options=options)
        table = reader.read_all()
        table.validate(full=True)
        _ = table.column_names  # Names that are not UTF-8 fail only here.
    except (pa.ArrowException, OSError, ValueError) as error:
        raise MalformedError(f"the Arrow body is corrupt: {str(error)[:300]!r}") from None
    return table


class _Parts:
    """A file that keeps the buffers it is given."""

    closed = False

    def __init__(self) -> None:
        self.parts: list[Part] = []

    def write(self, data: Any) -> None:
        self.parts.append(memoryview(data).cast("B"))


def write(table: pa.Table, *, as_file: bool = False) -> list[Part]:
    sink = _Parts()
    options = pa.ipc.IpcWriteOptions(emit_dictionary_deltas=True, use_threads=False)
    with (pa.ipc.new_file if as_file else pa.ipc.new_stream)(sink, table.schema, options=options) as writer:
        writer.write_table(table)
    return sink.parts
