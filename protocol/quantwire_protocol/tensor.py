"""A tensor as it travels: a dtype, a shape and row-major little-endian bytes."""

from collections.abc import Sequence
from math import prod
from typing import Any, Final, NamedTuple

import numpy as np
from numpy.typing import NDArray

from quantwire_protocol.dtypes import BITS, DTYPES, NUMPY, PLAIN, byte_size, can_hold
from quantwire_protocol.errors import ArgumentError, MalformedError, show

MAX_RANK = 8
MAX_ELEMENTS = 1 << 56
WHOLE: Final = None
"""In place of a block size: the whole axis."""
MAIN_OUTPUT = "y"
"""The output that stands in for x: it feeds a chain's next step, fills `out=` and replaces a column."""

Bytes = NDArray[np.uint8]
Shape = tuple[int, ...]
Blocks = tuple[int | None, ...]
"""A block size, or WHOLE, for each axis."""
_NAMES = {dtype: name for name, dtype in NUMPY.items()}


class Spec(NamedTuple):
    """A tensor without its data."""

    dtype: str
    shape: Shape

    @classmethod
    def parse(cls, dtype: object, shape: Any) -> "Spec":
        if not isinstance(dtype, str) or dtype not in BITS:
            raise MalformedError(f"unknown dtype {show(dtype)}; expected one of {', '.join(DTYPES)}")
        elements = 1
        for size in shape if isinstance(shape, (list, tuple)) else [None]:
            if type(size) is not int or size < 0:
                raise MalformedError(f"shape is {show(shape)}; expected a list of integers, none negative")
            elements *= (size or 1) if elements <= MAX_ELEMENTS else 1
        if len(shape) > MAX_RANK:
            raise MalformedError(f"shape has rank {len(shape)}; expected at most {MAX_RANK}")
        if elements > MAX_ELEMENTS:
            raise MalformedError(f"shape {show(shape)} overflows; expected at most 2**56 elements")
        return cls(dtype, tuple(shape))

    @property
    def nbytes(self) -> int:
        return byte_size(self.dtype, prod(self.shape))

    def rows(self, span: range) -> tuple["Spec", slice]:
        """Some of the leading axis, and which of the bytes hold it."""
        per_row = prod(self.shape[1:])
        place = slice(byte_size(self.dtype, span.start * per_row), byte_size(self.dtype, span.stop * per_row))
        return Spec(self.dtype, (len(span), *self.shape[1:])), place

    def require_bytes(self, found: int) -> None:
        if found != self.nbytes:
            raise MalformedError(f"found {found} bytes; {self} takes {self.nbytes}")

    def relabel(self, dtype: str | None, argument: str) -> "Spec":
        """The same bytes read as `dtype`; packed values unfold along the last axis."""
        if dtype is None or dtype == self.dtype:
            return self
        if not can_hold(self.dtype, dtype):
            raise ArgumentError(
                f"{argument} cannot relabel {self.dtype} as {dtype}; it reads 16-bit integers as bfloat16, "
                "8-bit ones as an 8-bit float, and any as a 4-bit type"
            )
        packed = BITS[self.dtype] // BITS[dtype]
        if packed == 1:
            return Spec(dtype, self.shape)
        *outer, last = self.shape or (1,)
        return Spec(dtype, (*outer, last * packed))

    def as_storage(self, output: str) -> "Spec":
        """This output's form in a format that lacks its dtype. A free size, which is negative, stays free."""
        if self.dtype in PLAIN:
            return self
        if BITS[self.dtype] >= 8:
            return Spec(f"uint{BITS[self.dtype]}", self.shape)
        if output != MAIN_OUTPUT:
            # Often one to a row, so it cannot be packed. As int8 it conflicts with packed codes taken for uint8.
            return Spec("int8", self.shape)
        if not self.shape or (self.shape[-1] > 0 and self.shape[-1] % 2):
            raise ArgumentError(f"{output} is {self}, which travels two to a byte here; expected an even last axis")
        return Spec("uint8", (*self.shape[:-1], self.shape[-1] // 2))

    def tag(self, output: str) -> str | None:
        """The dtype that a reader of this output's storage form must be told, if any."""
        return None if self.dtype in PLAIN or (BITS[self.dtype] < 8 and output != MAIN_OUTPUT) else self.dtype

    def __str__(self) -> str:
        return f"{self.dtype} {list(self.shape)}"


class Tensor(NamedTuple):
    dtype: str
    shape: Shape
    data: Bytes
    """In the caller's own process it may also be a torch tensor of bytes, on the engine's card."""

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

    def on_host(self) -> "Tensor":
        data: Any = self.data
        return self if isinstance(data, np.ndarray) else self._replace(data=data.cpu().numpy())

    def rows(self, span: range | None = None) -> "Tensor":
        """Shares the tensor's memory, unless the span starts or ends within a byte."""
        if span is None:
            return self
        spec, place = self.spec.rows(span)
        if BITS[self.dtype] == 4 and prod(self.shape[1:]) % 2 and (span.start % 2 or span.stop % 2):
            first = span.start * prod(self.shape[1:])
            around = Tensor(self.dtype, (first % 2 + prod(spec.shape),), self.data[first // 2 : place.stop])
            return Tensor.from_numpy(around.on_host().to_numpy()[first % 2 :].reshape(spec.shape))
        return Tensor(*spec, self.data[place])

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

    def as_storage(self, output: str) -> "Tensor":
        spec = self.spec.as_storage(output)
        if spec.dtype == self.dtype or self.spec.tag(output):
            return Tensor(*spec, self.data)
        return Tensor.from_numpy(self.to_numpy().astype(spec.dtype))


Tensors = dict[str, Tensor]


def end_to_end(tensors: Sequence[Tensor], shape: Shape) -> Tensor:
    """The elements of them all, in this shape."""
    if len(tensors) == 1:
        return tensors[0]._replace(shape=shape)
    if BITS[tensors[0].dtype] == 4 and any(prod(tensor.shape) % 2 for tensor in tensors):
        return Tensor.from_numpy(np.concatenate([each.to_numpy() for each in tensors], axis=None).reshape(shape))
    return Tensor(tensors[0].dtype, shape, np.concatenate([tensor.data for tensor in tensors]))
