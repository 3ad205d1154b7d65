"""Reads a long list of numbers a piece at a time, since no other thread runs while a piece is parsed."""

import re
from collections.abc import Iterator
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from quantwire_protocol.codecs.json_values import PARSED_BYTES_PER_JSON_BYTE, load, nested_array, with_shape
from quantwire_protocol.errors import MalformedError
from quantwire_protocol.tensor import MAX_RANK, Spec, Tensor

PIECE_BYTES = 96 << 10
_BYTES_PER_NUMBER = 16  # The widest dtype, in its piece and in the whole.
_OPENING = re.compile(rb"(?:\s*\[){1,%d}" % (MAX_RANK + 1))
_ROW = re.compile(rb"\s*+(\[.*\])\s*", re.DOTALL)


def parsing_bytes(lists: list[memoryview]) -> int:
    pieces = (text[at : at + PIECE_BYTES] for text in lists for at in range(0, len(text), PIECE_BYTES))
    numbers = sum(1 + int(np.count_nonzero(np.frombuffer(piece, np.uint8) == ord(","))) for piece in pieces)
    return _BYTES_PER_NUMBER * numbers + PARSED_BYTES_PER_JSON_BYTE * min(max(map(len, lists), default=0), PIECE_BYTES)


@cache
def _after_an_entry(depth: int, *, last: bool) -> re.Pattern[bytes]:
    """Up to the comma after an entry that is itself `depth` lists deep."""
    return re.compile(b".*" * last + rb"\]\s*+" * depth + b",", re.DOTALL)


def _pieces(inner: memoryview, depth: int) -> Iterator[memoryview]:
    """Runs of whole entries. One that is longer than a piece is a single entry."""
    start = 0
    while len(inner) - start > PIECE_BYTES:
        comma = _after_an_entry(depth, last=True).match(inner, start, start + PIECE_BYTES)
        if not (comma := comma or _after_an_entry(depth, last=False).search(inner, start)):
            break
        yield inner[start : comma.end() - 1]
        start = comma.end()
    yield inner[start:]


def _read(text: memoryview, dtype: str, axis: int) -> NDArray[Any]:
    """Each piece is parsed as JSON, so a cut in the wrong place can only make it invalid."""
    opening = _OPENING.match(text)
    if len(text) <= PIECE_BYTES or not opening:
        return nested_array(load(text.tobytes()), dtype)
    depth, arrays = opening[0].count(b"[") - 1, []
    Spec.parse(dtype, (1,) * (axis + 1 + depth))
    for piece in _pieces(text[1:-1], depth):
        if len(piece) <= PIECE_BYTES:
            arrays.append(nested_array(load(b"".join([b"[", piece, b"]"])), dtype))
        elif depth and (row := _ROW.fullmatch(piece)):
            arrays.append(_read(piece[row.start(1) : row.end(1)], dtype, axis + 1)[None])
        else:
            raise MalformedError(f"values are ragged, or hold over {PIECE_BYTES} bytes without a comma")
        if not len(arrays[-1]) or arrays[-1].shape[1:] != arrays[0].shape[1:]:
            found, expected = list(arrays[-1].shape[1:]), list(arrays[0].shape[1:])
            raise MalformedError(f"values are ragged or lack an entry: found one of shape {found}; expected {expected}")
    return np.concatenate(arrays)


def from_text(text: memoryview, dtype: Any, shape: object) -> Tensor:
    """As `from_values`, from the JSON of the list."""
    return with_shape(_read(text, Spec.parse(dtype, ()).dtype, 0), shape)
