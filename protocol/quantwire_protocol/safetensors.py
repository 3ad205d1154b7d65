"""The safetensors header. The format's own library cannot give bfloat16 or fp8 without torch."""

import json
from collections.abc import Mapping
from typing import BinaryIO, NamedTuple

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
    "I16": "int16",
    "U16": "uint16",
    "I8": "int8",
    "U8": "uint8",
}
CODES = {dtype: code for code, dtype in DTYPES.items()}
_MAX_HEADER_BYTES = 100_000_000


class Entry(NamedTuple):
    code: str
    shape: Shape
    start: int
    stop: int

    def spec(self) -> Spec:
        spec = Spec.parse(DTYPES.get(self.code, self.code), self.shape)
        spec.require_bytes(self.stop - self.start)
        return spec


def read_header(file: BinaryIO) -> tuple[dict[str, Entry], dict[str, str]]:
    """Each tensor with its place in the file, and the file's metadata."""
    size = int.from_bytes(file.read(8), "little")
    try:
        header = json.loads(file.read(min(size, _MAX_HEADER_BYTES)))
        metadata = header.pop("__metadata__", None) or {}
        entries = {
            name: Entry(entry["dtype"], tuple(entry["shape"]), *(8 + size + at for at in entry["data_offsets"]))
            for name, entry in header.items()
        }
    except (ValueError, KeyError, TypeError, AttributeError):
        raise MalformedError("it is not a safetensors file: its header cannot be read") from None
    end = file.seek(0, 2)
    for name, entry in entries.items():
        if not 8 + size <= entry.start <= entry.stop <= end:
            raise MalformedError(f"the file is cut off: {show(name)} ends at byte {entry.stop} of {end}")
    return entries, metadata


def find(entries: Mapping[str, Entry], name: str) -> Entry:
    if name not in entries:
        raise ArgumentError(f"there is no tensor {show(name)}; the file has {show(sorted(entries))}")
    return entries[name]


def write_header(entries: Mapping[str, Entry], metadata: Mapping[str, str]) -> bytes:
    """For tensors that will follow the header in this order."""
    header: dict[str, object] = {"__metadata__": metadata} if metadata else {}
    position = 0
    for name, (code, shape, start, stop) in entries.items():
        header[name] = {"dtype": code, "shape": shape, "data_offsets": [position, position + stop - start]}
        position += stop - start
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text
