"""The safetensors header. The format's own library cannot give bfloat16 or fp8 without torch."""

import json
import re
from collections.abc import Mapping
from typing import BinaryIO, NamedTuple

from quantwire_protocol.dtypes import can_hold
from quantwire_protocol.errors import ArgumentError, MalformedError, show
from quantwire_protocol.tensor import Shape, Spec

DTYPES = {
    "F64": "float64",
    "F32": "float32",
    "F16": "float16",
    "BF16": "bfloat16",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E5M2": "float8_e5m2",
    "F8_E8M0": "float8_e8m0fnu",
    "F4": "float4_e2m1fn",
    "I64": "int64",
    "I32": "int32",
    "U32": "uint32",
    "I16": "int16",
    "U16": "uint16",
    "I8": "int8",
    "U8": "uint8",
}
CODES = {dtype: code for code, dtype in DTYPES.items()}
_MAX_HEADER_BYTES = 100_000_000
TAG_PREFIX = "quantwire.dtype."
"""Before a tensor's name, the metadata key that gives its dtype where the format has no code for it."""


class Entry(NamedTuple):
    code: str
    shape: Shape
    start: int
    stop: int
    tag: str | None = None

    def spec(self) -> Spec:
        spec = Spec.parse(DTYPES.get(self.code, self.code), self.shape)
        spec.require_bytes(self.stop - self.start)
        # Another tool may have replaced the tensor and kept the metadata.
        return spec.relabel(self.tag, TAG_PREFIX) if self.tag and can_hold(spec.dtype, self.tag) else spec


class Header(NamedTuple):
    entries: dict[str, Entry]
    """Each tensor, with its place in the file."""
    metadata: dict[str, str]
    """Without the tags, which are in the entries."""
    end: int
    """Where the last tensor ends."""

    def find(self, name: str) -> Entry:
        if name not in self.entries:
            raise ArgumentError(f"there is no tensor {show(name)}; the file has {show(sorted(self.entries))}")
        return self.entries[name]


def read_header(file: BinaryIO) -> Header:
    size = int.from_bytes(file.read(8), "little")
    try:
        header = json.loads(file.read(min(size, _MAX_HEADER_BYTES)))
        metadata = header.pop("__metadata__", None) or {}
        entries = {}
        for name, entry in header.items():
            start, stop = (8 + size + at for at in entry["data_offsets"])
            tag = metadata.pop(TAG_PREFIX + name, None)
            entries[name] = Entry(entry["dtype"], tuple(entry["shape"]), start, stop, tag)
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
        raise MalformedError("it is not a safetensors file: its header cannot be read") from None
    file_bytes = file.seek(0, 2)
    for name, entry in entries.items():
        if not 8 + size <= entry.start <= entry.stop <= file_bytes:
            raise MalformedError(f"the file is cut off: {show(name)} ends at byte {entry.stop} of {file_bytes}")
    return Header(entries, metadata, max((entry.stop for entry in entries.values()), default=8 + size))


def _element_bits(code: str) -> int:
    return int(found[0]) if (found := re.search(r"\d+", code)) else 8


def aligned(entries: Mapping[str, Entry]) -> dict[str, Entry]:
    """In an order in which each one starts on a multiple of its element's size: the widest first."""
    return dict(sorted(entries.items(), key=lambda item: -_element_bits(item[1].code)))


def write_header(entries: Mapping[str, Entry], metadata: Mapping[str, str]) -> bytes:
    """For tensors that will follow the header in this order."""
    metadata = {**metadata, **{TAG_PREFIX + name: entry.tag for name, entry in entries.items() if entry.tag}}
    header: dict[str, object] = {"__metadata__": metadata} if metadata else {}
    position = 0
    for name, entry in entries.items():
        size = entry.stop - entry.start
        header[name] = {"dtype": entry.code, "shape": entry.shape, "data_offsets": [position, position + size]}
        position += size
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text
