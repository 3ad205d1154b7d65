"""A tensor that lies in a file, and is read a range of rows at a time."""

from math import prod
from pathlib import Path
from typing import NamedTuple

import numpy as np

from quantwire_protocol import safetensors
from quantwire_protocol.dtypes import BITS, byte_size
from quantwire_protocol.errors import ArgumentError, MalformedError, QuantwireError, show
from quantwire_protocol.tensor import Shape, Spec, Tensor


class Stored(NamedTuple):
    path: Path
    start: int
    dtype: str
    shape: Shape
    is_npy: bool = False

    @property
    def spec(self) -> Spec:
        return Spec(self.dtype, self.shape)

    def read(self, rows: slice | None = None) -> np.ndarray:
        if self.is_npy:
            # Mapped anew each time, so that pages already sent leave this process.
            array = _map_npy(self.path)
            return np.array(array if rows is None else array[rows], order="C")
        first, stop, _ = (rows or slice(None)).indices(self.shape[0] if self.shape else 1)
        per_row = prod(self.shape[1:])
        shape = (stop - first, *self.shape[1:]) if self.shape else ()
        offset = self.start + first * per_row * BITS[self.dtype] // 8
        data = np.fromfile(self.path, np.uint8, byte_size(self.dtype, prod(shape)), offset=offset)
        return Tensor(self.dtype, shape, data).to_numpy()


def _map_npy(path: Path) -> np.ndarray:
    try:
        array = np.lib.format.open_memmap(path, "r")
    except ValueError as error:
        raise MalformedError(f"{path} is not a whole .npy file of numbers: {error}") from None
    # NumPy saves ml_dtypes' types as nameless bytes; x_dtype says which they are.
    nameless = array.dtype.kind == "V" and not array.dtype.names and array.itemsize <= 2
    return array.view(f"u{array.itemsize}") if nameless else array


def open_npy(path: Path) -> Stored:
    array = _map_npy(path)
    return Stored(path, 0, Tensor.from_numpy(np.empty(0, array.dtype)).dtype, array.shape, is_npy=True)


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
