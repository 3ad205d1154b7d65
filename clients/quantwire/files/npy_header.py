"""The header of a .npy file. NumPy's own reader fails on e5m2, and shows the other ml_dtypes types as bytes."""

import ast
from math import prod
from pathlib import Path
from typing import NamedTuple

import numpy as np

from quantwire.files.tensor_file import TensorFile
from quantwire_protocol.dtypes import BITS, NUMPY
from quantwire_protocol.errors import ArgumentError, MalformedError
from quantwire_protocol.tensor import Spec, Tensor

_MAX_HEADER_BYTES = 10_000
_PREFIX_BYTES = len(np.lib.format.magic(1, 0)) + 2
_TAG = " # quantwire.dtype="
"""The header is a Python literal, so a comment can name a dtype that is stored as unsigned integers."""
_HEADER_BYTES, _COMPANION_HEADER_BYTES = 320, 384
"""Either leaves room for the shape to grow. No writer needs the second, so it marks a further output as ours."""


class NpyFile(NamedTuple):
    tensor: TensorFile
    end: int
    """Where the tensor ends. More may follow."""

    @property
    def is_companion(self) -> bool:
        return self.tensor.start == _COMPANION_HEADER_BYTES


def read(path: Path, x_dtype: object = None) -> NpyFile:
    try:
        with path.open("rb") as file:
            major, _ = np.lib.format.read_magic(file)
            size = int.from_bytes(file.read(2 if major == 1 else 4), "little")
            text, start = file.read(min(size, _MAX_HEADER_BYTES)).decode("latin-1"), file.tell()
        header, tag = ast.literal_eval(text), text.partition(_TAG)[2].strip()
        kind = str(header["descr"])[1:]
        if kind == "V1" and BITS.get(str(x_dtype), 16) > 8:
            raise ArgumentError(f"{path} holds a one-byte type that .npy does not name; say which with x_dtype")
        named = {"V1": str(x_dtype), "V2": "bfloat16", "f1": "float8_e5m2"}.get(kind)
        element = NUMPY[named] if named else np.dtype(header["descr"])
        spec = Spec.parse(Tensor.from_numpy(np.empty(0, element)).dtype, header["shape"])
        if path.stat().st_size < (end := start + prod(spec.shape) * element.itemsize):
            raise ValueError("it is cut off")
    except (ValueError, SyntaxError, KeyError, TypeError) as error:
        raise MalformedError(f"{path} is not a whole .npy file of numbers: {error}") from None
    if tag:
        return NpyFile(TensorFile(path, start, *spec.relabel(tag, "its header")), end)
    return NpyFile(TensorFile(path, start, *spec, element, "F" if header.get("fortran_order") else "C"), end)


def write(spec: Spec, tag: str | None, *, is_companion: bool) -> bytes:
    """Of the same length whatever the shape."""
    size = (_COMPANION_HEADER_BYTES if is_companion else _HEADER_BYTES) - _PREFIX_BYTES
    text = f"{{'descr': '{NUMPY[spec.dtype].str}', 'fortran_order': False, 'shape': {spec.shape}, }}"
    text += _TAG + tag if tag else ""
    return np.lib.format.magic(1, 0) + size.to_bytes(2, "little") + text.ljust(size - 1).encode() + b"\n"
