"""A tensor that lies in a file, and is read a range of rows at a time."""

from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np

from quantwire_protocol import safetensors
from quantwire_protocol.dtypes import NUMPY
from quantwire_protocol.errors import QuantwireError, show
from quantwire_protocol.tensor import Shape, Spec, Tensor

_MAPPED_BYTES = 16 << 20


class TensorFile(NamedTuple):
    path: Path
    start: int
    dtype: str
    shape: Shape
    element: np.dtype[Any] | None = None
    """Set where the elements are as NumPy holds them: in any byte order, and with 4-bit values unpacked."""
    order: Literal["C", "F"] = "C"

    @property
    def spec(self) -> Spec:
        return Spec(self.dtype, self.shape)

    def rows(self, span: range | None = None) -> Tensor:
        if self.element is not None:
            # Mapped anew each time, so that pages already sent leave this process.
            array = np.ndarray(self.shape, self.element, np.memmap(self.path, mode="r"), self.start, order=self.order)
            return Tensor.from_numpy(np.array(array if span is None else array[span.start : span.stop], order="C"))
        spec, place = (self.spec, slice(0, self.spec.nbytes)) if span is None else self.spec.rows(span)
        data = np.fromfile(self.path, np.uint8, place.stop - place.start, offset=self.start + place.start)
        spec.require_bytes(len(data))  # The file may have shrunk.
        return Tensor(*spec, data)

    def columns(self, span: range) -> Tensor:
        """Of a matrix. It is mapped a band at a time, so that memory does not grow with the rest of it."""
        rows, width = self.shape
        element, found = NUMPY[self.dtype], np.empty((rows, len(span)), NUMPY[self.dtype])
        row_bytes = width * element.itemsize
        for top in range(0, rows, height := max(_MAPPED_BYTES // row_bytes, 1)):
            band = found[top : top + height]
            band[:] = np.memmap(self.path, element, "r", self.start + top * row_bytes, (len(band), width))[
                :, span.start : span.stop
            ]
        return Tensor.from_numpy(found)


def in_safetensors(path: Path, name: str, entry: safetensors.Entry) -> TensorFile:
    try:
        return TensorFile(path, entry.start, *entry.spec())
    except QuantwireError as error:
        raise error.within(f"tensor {show(name)}") from None
