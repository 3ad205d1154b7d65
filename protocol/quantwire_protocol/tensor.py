"""A tensor as it travels: a dtype, a shape and row-major little-endian bytes."""

from math import prod
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from quantwire_protocol.dtypes import BITS, DTYPES, NUMPY, RELABELS, byte_size
from quantwire_protocol.errors import ArgumentError, MalformedError, show

MAX_RANK = 8
MAX_ELEMENTS = 1 << 56
WHOLE = 0
"""In place of a block size: the whole axis."""

Bytes = NDArray[np.uint8]
Shape = tuple[int, ...]
_NAMES = {dtype: name for name, dtype in NUMPY.items()}


class Spec(NamedTuple):
    """A tensor without its data."""

    dtype: str
    shape: Shape

    @classmethod
    def parse(cls, dtype: object, shape: object) -> "Spec":
        if not isinstance(dtype, str) or dtype not in BITS:
            raise MalformedError(f"unknown dtype {show(dtype)}; expected one of {', '.join(DTYPES)}")
        if not isinstance(shape, list | tuple) or any(type(size) is not int or size < 0 for size in shape):
            raise MalformedError(f"shape is {show(shape)}; expected a list of integers, none negative")
        if len(shape) > MAX_RANK:
            raise MalformedError(f"shape has rank {len(shape)}; expected at most {MAX_RANK}")
        if prod(size or 1 for size in shape) > MAX_ELEMENTS:
            raise MalformedError(f"shape {show(shape)} overflows; expected at most 2**56 elements")
        return cls(dtype, tuple(shape))

    @property
    def nbytes(self) -> int:
        return byte_size(self.dtype, prod(self.shape))

    def require_bytes(self, found: int) -> None:
        if found != self.nbytes:
            raise MalformedError(f"found {found} bytes; {self} takes {self.nbytes}")

    def relabel(self, dtype: str | None, argument: str) -> "Spec":
        """The same bytes read as `dtype`; packed values unfold along the last axis."""
        if dtype is None or dtype == self.dtype:
            return self
        if dtype not in RELABELS.get(self.dtype, ()):
            raise ArgumentError(
                f"{argument} cannot relabel {self.dtype} as {dtype}; it reads uint16 as bfloat16, "
                "uint8 as an 8-bit float, and uint8 or int32 as a 4-bit type"
            )
        packed = BITS[self.dtype] // BITS[dtype]
        if packed == 1:
            return Spec(dtype, self.shape)
        *outer, last = self.shape or (1,)
        return Spec(dtype, (*outer, last * packed))

    def __str__(self) -> str:
        return f"{self.dtype} {list(self.shape)}"


class Tensor(NamedTuple):
    dtype: str
    shape: Shape
    data: Bytes

    @property
    def spec(self) -> Spec:
        return Spec(self.dtype, self.shape)

    @classmethod
    def from_numpy(cls, array: NDArray[Any]) -> "Tensor":
        """Shares the array's memory unless it is strided, big-endian or 4-bit."""
        if not array.dtype.isnative:
            array = array.astype(array.dtype.newbyteorder("="))
        dtype = _NAMES.get(array.dtype)
        if dtype is None:
            raise ArgumentError(f"cannot send dtype {array.dtype}; expected one of {', '.join(DTYPES)}")
        data = array.ravel().view(np.uint8)
        if BITS[dtype] == 4:
            packed = data[0::2] & 15
            packed[: len(data) // 2] |= data[1::2] << 4
            data = packed.view(np.uint8)
        return cls(dtype, array.shape, data)

    def to_numpy(self) -> NDArray[Any]:
        """Shares the tensor's memory unless it is 4-bit."""
        data = self.data
        if BITS[self.dtype] == 4:
            # Each byte widens to two, so that its nibbles can move apart without a strided write.
            pairs = data.astype(np.uint16)
            pairs |= pairs << 4
            pairs &= 0x0F0F
            data = pairs.view(np.uint8)[: prod(self.shape)]
        return np.ndarray(self.shape, NUMPY[self.dtype], data)

    def as_storage(self, name: str) -> "Tensor":
        """The form for a format that lacks this dtype: unsigned integers, 4-bit ones packed along the last axis."""
        if BITS[self.dtype] >= 8:
            return Tensor(f"uint{BITS[self.dtype]}", self.shape, self.data)
        if name == "zero_point":  # Often one to a row, so it cannot be packed.
            return Tensor.from_numpy(self.to_numpy().astype(self.dtype.replace("4", "8")))
        if not self.shape or self.shape[-1] % 2:
            raise ArgumentError(f"{name} is {self.spec}, which travels two to a byte here; expected an even last axis")
        return Tensor("uint8", (*self.shape[:-1], self.shape[-1] // 2), self.data)


Tensors = dict[str, Tensor]
