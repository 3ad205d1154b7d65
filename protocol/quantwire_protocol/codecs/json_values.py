"""Numbers as text: JSON documents, loose literals, and tensors written as nested lists."""

import json
from contextlib import suppress
from itertools import accumulate, chain
from math import prod
from operator import mul
from typing import Any

import jiter
import numpy as np
from numpy.typing import NDArray
from pydantic_core import to_json

from quantwire_protocol.codecs.base import Part
from quantwire_protocol.dtypes import INTEGERS, LIMITS, NUMPY
from quantwire_protocol.errors import MalformedError, TooLargeError, show
from quantwire_protocol.tensor import MAX_RANK, Shape, Spec, Tensor

MAX_JSON_BYTES = 4 << 20
PARSED_BYTES_PER_JSON_BYTE = 32  # Python objects outweigh their text by up to this much.
_VALUES_AT_ONCE = 8192  # No other thread runs while a piece is written.
_TEXT_PER_VALUE, _OBJECT_PER_VALUE = 32, 64  # In a reply. Only one piece's objects live at a time.
VALUES_EFFORT = 4
_NON_FINITE = {"NaN": np.nan, "Infinity": np.inf, "-Infinity": -np.inf}
_WORDS = {"True": True, "False": False, "None": None}


def require_short_json(size: int) -> None:
    if size > MAX_JSON_BYTES:
        raise TooLargeError(
            f"found over {MAX_JSON_BYTES} bytes of JSON outside base64 strings and lists of numbers, which is the "
            "limit; send large tensors as base64 or in a binary encoding"
        )


def load(text: bytes) -> Any:
    try:
        return jiter.from_json(text, catch_duplicate_keys=True)
    except ValueError as error:
        raise MalformedError(f"invalid JSON: {show(str(error))[1:-1]}") from None


def load_object(text: bytes) -> dict[str, Any]:
    require_short_json(len(text))
    if not text.startswith(b'{"'):  # Windows tools write a byte order mark, or UTF-16.
        with suppress(ValueError):
            text = text.decode(json.detect_encoding(text)).encode()
    document = load(text)
    if not isinstance(document, dict):
        raise MalformedError(f"the JSON holds {show(document)}; expected an object")
    return document


def literal(text: str) -> Any:
    """A value typed into a query string, a flag or a parameter: JSON or a number, else the text itself."""
    with suppress(ValueError, RecursionError):
        return json.loads(text)
    with suppress(ValueError):
        return float(text)
    return _WORDS.get(text, text)


def _flatten(values: object) -> tuple[list[int], list[Any]]:
    shape: list[int] = []
    level: list[Any] = [values]
    while level and isinstance(level[0], list) and len(shape) <= MAX_RANK:
        shape.append(len(level[0]))
        for row in level:
            if not isinstance(row, list) or len(row) != shape[-1]:
                raise MalformedError(f"values are ragged: found {show(row)}; expected a list of {shape[-1]}")
        level = list(chain.from_iterable(level))
    return shape, level


def nested_array(values: object, dtype: Any) -> NDArray[Any]:
    """No value is wrapped or clipped."""
    nesting, flat = _flatten(values)
    spec, kinds = Spec.parse(dtype, nesting), {*map(type, flat)}
    if not kinds <= {int, float}:
        flat = [_NON_FINITE.get(value, value) if isinstance(value, str) else value for value in flat]
        for value in flat:
            if type(value) not in (int, float):
                raise MalformedError(f"values hold {show(value)}; expected a number")
    array = (
        _integers(flat, spec.dtype, are_whole=kinds == {int}) if spec.dtype in INTEGERS else _floats(flat, spec.dtype)
    )
    return array.reshape(spec.shape)  # type: ignore[no-any-return]


def with_shape(array: NDArray[Any], shape: object) -> Tensor:
    tensor = Tensor.from_numpy(array)
    spec = tensor.spec if shape is None else Spec.parse(tensor.dtype, shape)
    if array.size != prod(spec.shape) or (array.size and array.ndim > 1 and array.shape != spec.shape):
        raise MalformedError(f"values have shape {list(array.shape)}; expected {list(spec.shape)}")
    return Tensor(*spec, tensor.data)


def from_values(values: object, dtype: object = "float32", shape: object = None) -> Tensor:
    """A tensor from nested lists, or from a flat list and a shape."""
    return with_shape(nested_array(values, dtype), shape)


def _integers(flat: list[Any], dtype: str, *, are_whole: bool) -> Any:
    low, high = LIMITS[dtype]
    for value in (min(flat), max(flat)) if are_whole else flat:
        if not low <= value <= high or value % 1:
            raise MalformedError(f"values hold {show(value)}; {dtype} takes integers from {low} to {high}")
    return np.array(flat, np.int64).astype(NUMPY[dtype])


def _floats(flat: list[Any], dtype: str) -> Any:
    try:
        exact = np.array(flat, np.float64)
    except OverflowError:
        raise MalformedError(f"values hold an integer that {dtype} cannot represent") from None
    with np.errstate(all="ignore"):
        rounded = exact.astype(NUMPY[dtype])
        back = rounded.astype(np.float64)
    lost = (np.isfinite(exact) != np.isfinite(back)) | (np.isnan(exact) != np.isnan(back))
    if dtype == "float4_e2m1fn":  # Its cast saturates.
        lost |= np.abs(exact) >= 7
    if lost.any():
        raise MalformedError(f"values hold {exact[lost][0]}, which {dtype} cannot represent")
    return rounded


def _is_spelled_flat(shape: Shape) -> bool:
    """A huge shape can hold no elements; its empty lists are not worth spelling out."""
    return not prod(shape) and prod(size or 1 for size in shape) > 4096


def values_bytes(spec: Spec) -> int:
    """The memory that `write_values` takes. Each list counts as a value."""
    shape = () if _is_spelled_flat(spec.shape) else spec.shape
    count = sum(accumulate(shape, mul, initial=1))
    return _TEXT_PER_VALUE * count + _OBJECT_PER_VALUE * min(count, MAX_RANK * _VALUES_AT_ONCE)


def _exact_lists(array: np.ndarray) -> Any:
    if array.dtype.name in INTEGERS:
        return array.astype(np.int64).tolist()
    with np.errstate(invalid="ignore"):
        exact = array.astype(np.float64)
    if np.isfinite(exact).all():
        return exact.tolist()
    spelled = exact.astype(object)
    for word, value in _NON_FINITE.items():
        spelled[np.isnan(exact) if word == "NaN" else exact == value] = word
    return spelled.tolist()


def _in_pieces(array: np.ndarray) -> list[Part]:
    if array.size <= _VALUES_AT_ONCE:
        return [to_json(_exact_lists(array))]
    rows = _VALUES_AT_ONCE // array[0].size
    parts: list[Part] = []
    for start in range(0, len(array), rows or 1):
        parts.append(b"," if start else b"[")
        parts += [to_json(_exact_lists(array[start : start + rows]))[1:-1]] if rows else _in_pieces(array[start])
    return [*parts, b"]"]


def write_values(tensor: Tensor, *, flat: bool = False) -> list[Part]:
    """Nested lists of exact values, with the non-finite ones as strings."""
    array = tensor.to_numpy()
    return _in_pieces(array.ravel() if flat or _is_spelled_flat(array.shape) else array)
