"""The element types. A dtype is its NumPy or ml_dtypes name; these tables say the rest."""

from typing import Any, Literal, get_args

import ml_dtypes
import numpy as np

Float = Literal["float64", "float32", "float16", "bfloat16"]
Minifloat = Literal["float8_e4m3fn", "float8_e5m2", "float4_e2m1fn"]
SmallInteger = Literal["int16", "uint16", "int8", "uint8", "int4", "uint4"]
Quantized = Literal[SmallInteger, Minifloat]
Integer = Literal["int64", "int32", SmallInteger]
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

# What `x_dtype` and `scale_dtype` may relabel each storage type as.
_NIBBLES = ("int4", "uint4", "float4_e2m1fn")
RELABELS: dict[str, tuple[str, ...]] = {
    "uint16": ("bfloat16",),
    "uint8": ("float8_e4m3fn", "float8_e5m2", "float8_e8m0fnu", *_NIBBLES),
    "int32": _NIBBLES,
}


def byte_size(dtype: str, count: int) -> int:
    return (count * BITS[dtype] + 7) // 8


def is_unsigned(dtype: str) -> bool:
    return dtype.startswith("uint")


def epsilon(dtype: str) -> float:
    """The gap between 1 and the next value of a float type."""
    return float(_INFO[dtype].eps)
