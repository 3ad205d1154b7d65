"""The element types. A dtype is its NumPy or ml_dtypes name; these tables say the rest."""

from typing import Any, Literal, get_args

import ml_dtypes
import numpy as np

Float = Literal["float64", "float32", "float16", "bfloat16"]
Minifloat = Literal["float8_e4m3fn", "float8_e5m2", "float4_e2m1fn"]
SmallInteger = Literal["int16", "uint16", "int8", "uint8", "int4", "uint4"]
Quantized = Literal[SmallInteger, Minifloat]
Integer = Literal["int64", "int32", "uint32", SmallInteger]
DType = Literal[Float, Minifloat, "float8_e8m0fnu", Integer]

FLOATS: tuple[str, ...] = get_args(Float)
MINIFLOATS: tuple[str, ...] = get_args(Minifloat)
INTEGERS: tuple[str, ...] = get_args(Integer)
QUANTIZED: tuple[str, ...] = get_args(Quantized)
DTYPES: tuple[str, ...] = get_args(DType)

NUMPY: dict[str, np.dtype[Any]] = {name: np.dtype(getattr(ml_dtypes, name, name)) for name in DTYPES}
PLAIN: tuple[str, ...] = tuple(name for name, dtype in NUMPY.items() if dtype.type.__module__ == "numpy")
"""The dtypes that NumPy has without ml_dtypes, which are also those that Arrow has."""
_INFO: dict[str, Any] = {
    name: ml_dtypes.iinfo(dtype) if name in INTEGERS else ml_dtypes.finfo(dtype) for name, dtype in NUMPY.items()
}
BITS: dict[str, int] = {name: info.bits for name, info in _INFO.items()}
LIMITS: dict[str, tuple[float, float]] = {
    name: (info.min, info.max) if name in INTEGERS else (float(info.min), float(info.max))
    for name, info in _INFO.items()
}


def byte_size(dtype: str, count: int) -> int:
    return (count * BITS[dtype] + 7) // 8


def can_hold(storage: str, dtype: str) -> bool:
    """Whether `storage` may be raw bits of `dtype`: integers stand in for the types that NumPy lacks."""
    is_container = storage in INTEGERS and storage in PLAIN
    return is_container and dtype in DTYPES and dtype not in PLAIN and BITS[dtype] in (4, BITS[storage])


def is_unsigned(dtype: str) -> bool:
    return dtype.startswith("uint")


def epsilon(dtype: str) -> float:
    """The gap between 1 and the next value of a float type."""
    return float(_INFO[dtype].eps)
