"""The kinds of argument that ops take, each with its check and its JSON schema."""

import sys
from typing import Annotated, Any

import numpy as np
from pydantic import Field, PlainValidator, WithJsonSchema

from quantwire_protocol.errors import show
from quantwire_protocol.tensor import MAX_RANK

TAKES_TENSOR = {"x-tensor": True}
_CONTAINERS, _SCALARS = (np.ndarray, dict, list, tuple), (float, int, str, np.generic, np.dtype, type)


def about(text: str) -> Any:
    """An argument's meaning, for the SDK's help and for the API description."""
    return Field(description=text)


def is_tensor(value: object) -> bool:
    """Whether this is a tensor in any of its forms: a spec, an array, or what JSON calls one."""
    if isinstance(value, _CONTAINERS):
        return True
    return not isinstance(value, _SCALARS) and (hasattr(value, "shape") or hasattr(value, "__array__"))


def _number(value: Any) -> int | float:
    if is_tensor(value):
        raise ValueError("is a tensor; expected a number")
    number = value.item() if isinstance(value, np.generic) else value
    if type(number) not in (int, float) or not abs(number) <= sys.float_info.max:
        raise ValueError(f"is {show(value)}; expected a finite number")
    return number  # type: ignore[no-any-return]


def _epsilon(value: Any) -> float:
    if (number := _number(value)) < 0:
        raise ValueError(f"is {show(value)}; expected zero or more")
    return number


def _tensor(value: Any) -> Any:
    # A string names a column, an input or a stored tensor; the codec looks it up.
    if not is_tensor(value) and not isinstance(value, str):
        raise ValueError(f"is {show(value)}; expected a tensor")
    return value


def _tensor_or_number(value: Any) -> Any:
    return value if is_tensor(value) or isinstance(value, str | np.generic) else _number(value)


def _block_size(value: Any) -> int | tuple[int, ...]:
    sizes = tuple(value) if isinstance(value, list | tuple) else (value,)
    if not 0 < len(sizes) <= MAX_RANK or any(type(size) is not int or not 0 < size < 1 << 31 for size in sizes):
        raise ValueError(f"is {show(value)}; expected a positive integer under 2**31, or a list of up to {MAX_RANK}")
    return value if isinstance(value, int) else sizes


_SIZE = {"type": "integer", "minimum": 1, "maximum": (1 << 31) - 1}
_SIZES = {"type": "array", "items": _SIZE, "minItems": 1, "maxItems": MAX_RANK}

Number = Annotated[float, PlainValidator(_number), WithJsonSchema({"type": "number"})]
Epsilon = Annotated[float, PlainValidator(_epsilon), WithJsonSchema({"type": "number", "minimum": 0})]
Axis = Annotated[int, Field(ge=-MAX_RANK, lt=MAX_RANK)]
Length = Annotated[int, Field(ge=1, lt=1 << 56)]
BlockSize = Annotated[Any, PlainValidator(_block_size), WithJsonSchema({"anyOf": [_SIZE, _SIZES]})]
TensorArgument = Annotated[Any, PlainValidator(_tensor), WithJsonSchema(TAKES_TENSOR)]
TensorOrNumber = Annotated[
    Any, PlainValidator(_tensor_or_number), WithJsonSchema({"anyOf": [{"type": "number"}, TAKES_TENSOR]})
]
