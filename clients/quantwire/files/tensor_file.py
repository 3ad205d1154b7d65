"""A tensor that lies in a file, and is read a range of rows at a time."""

import ast
from math import prod
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np

from quantwire_protocol import safetensors
from quantwire_protocol.dtypes import BITS, NUMPY, byte_size
from quantwire_protocol.errors import ArgumentError, MalformedError, QuantwireError, show
from quantwire_protocol.tensor import Shape, Spec, Tensor

_MAX_HEADER_BYTES = 10_000


class Stored(NamedTuple):
    path: Path
    start: int
    dtype: str
    shape: Shape
    element: np.dtype[Any] | None = None
    """Set for a .npy file, which has any byte order and does not pack 4-bit values."""
    order: Literal["C", "F"] = "C"

    @property
    def spec(self) -> Spec:
        return Spec(self.dtype, self.shape)

    def read(self, rows: slice | None = None) -> np.ndarray:
        if self.element is not None:
            # Mapped anew each time, so that pages already sent leave this process.
            array = np.ndarray(self.shape, self.element, np.memmap(self.path, mode="r"), self.start, order=self.order)
            return np.array(array if rows is None else array[rows], order="C")
        first, stop, _ = (rows or slice(None)).indices(self.shape[0] if self.shape else 1)
        per_row = prod(self.shape[1:])
        shape = (stop - first, *self.shape[1:]) if self.shape else ()
        offset = self.start + first * per_row * BITS[self.dtype] // 8
        data = np.fromfile(self.path, np.uint8, byte_size(self.dtype, prod(shape)), offset=offset)
        return Tensor(self.dtype, shape, data).to_numpy()


def open_npy(path: Path, x_dtype: object = None) -> Stored:
    """NumPy's own reader fails on e5m2, and shows the other ml_dtypes types as nameless bytes."""
    try:
        with path.open("rb") as file:
            major, _ = np.lib.format.read_magic(file)
            size = int.from_bytes(file.read(2 if major == 1 else 4), "little")
            header, start = ast.literal_eval(file.read(min(size, _MAX_HEADER_BYTES)).decode("latin-1")), file.tell()
        kind = str(header["descr"])[1:]
        if kind == "V1" and BITS.get(str(x_dtype), 16) > 8:
            raise ArgumentError(f"{path} holds a one-byte type that .npy does not name; say which with x_dtype")
        named = {"V1": str(x_dtype), "V2": "bfloat16", "f1": "float8_e5m2"}.get(kind)
        element = NUMPY[named] if named else np.dtype(header["descr"])
        spec = Spec.parse(Tensor.from_numpy(np.empty(0, element)).dtype, header["shape"])
        if path.stat().st_size < start + prod(spec.shape) * element.itemsize:
            raise ValueError("it is cut off")
    except (ValueError, SyntaxError, KeyError, TypeError) as error:
        raise MalformedError(f"{path} is not a whole .npy file of numbers: {error}") from None
    return Stored(path, start, *spec, element, "F" if header.get("fortran_order") else "C")


def in_safetensors(path: Path, name: str, entry: safetensors.Entry) -> Stored:
    try:
        return Stored(path, entry.start, *entry.spec())
    except QuantwireError as error:
        raise error.within(f"tensor {show(name)}") from None


def read_reference(reference: str) -> np.ndarray:
    """The tensor that `@file.npy` or `@file.safetensors[:tensor]` names."""
    if reference.endswith(".npy"):
        return open_npy(Path(reference[1:]).expanduser()).read()
    stem, suffix, name = reference[1:].partition(".safetensors")
    if not suffix:
        raise ArgumentError(f"cannot read {show(reference)}; expected @FILE.npy or @FILE.safetensors:TENSOR")
    path = Path(stem + suffix).expanduser()
    with path.open("rb") as file:
        entries, _ = safetensors.read_header(file)
    name = name.removeprefix(":") or (next(iter(entries)) if len(entries) == 1 else "")
    return in_safetensors(path, name, safetensors.find(entries, name)).read()
