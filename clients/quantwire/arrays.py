"""Between callers' arrays and tensors. Torch is used only if the caller has already imported it."""

import operator
import sys
from collections.abc import Callable
from functools import cache
from math import prod
from typing import Any

import numpy as np

from quantwire_protocol.call import freeze
from quantwire_protocol.codecs.json_text import tensor_reader
from quantwire_protocol.codecs.json_values import literal
from quantwire_protocol.dtypes import BITS, NUMPY, PLAIN
from quantwire_protocol.errors import ArgumentError, show
from quantwire_protocol.tensor import MAX_RANK, Bytes, Spec, Tensor

# Torch cannot compute with 4-bit types, so it gets the same values in 8 bits.
_WIDER = {"int4": "int8", "uint4": "uint8", "float4_e2m1fn": "float8_e4m3fn"}
_SENDABLE = frozenset(NUMPY.values())


def is_torch(value: object) -> bool:
    return not isinstance(value, np.ndarray) and isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))


def is_plain(value: object) -> bool:
    """Whether it is an array of NumPy's or torch's own class."""
    return type(value) is np.ndarray or type(value) is getattr(sys.modules.get("torch"), "Tensor", None)


@cache
def dtype_name(dtype: object) -> str:
    return str(dtype).removeprefix("torch.")


def stacked(value: Any) -> Any:
    """Rows that are arrays of their own, in a list or a pandas Series, as one array. Anything else as it is."""
    is_sequence = isinstance(value, list | tuple) or (getattr(value, "dtype", None) == "O" and value.ndim == 1)
    first: Any = next(iter(value), None) if is_sequence else None
    if not (is_torch(first) or isinstance(first, np.ndarray) or (isinstance(first, list) and hasattr(value, "ndim"))):
        return value
    rows = list(value)
    if isinstance(first, list):
        return rows
    for index, row in enumerate(rows):
        if type(row) is not type(first) or row.dtype != first.dtype or row.shape != first.shape:
            found = f"{row.dtype} {list(row.shape)}" if isinstance(row, type(first)) else show(row)
            raise ArgumentError(f"row {index} is {found}; expected {first.dtype} {list(first.shape)}, as the first is")
    if is_torch(first):
        return sys.modules["torch"].stack(rows)
    return (np.ma.stack if isinstance(first, np.ma.MaskedArray) else np.stack)(rows)


def _from_torch(array: Any, card: str | None) -> Tensor:
    torch = sys.modules["torch"]
    dtype = dtype_name(array.dtype)
    if dtype in PLAIN and array.is_cpu and array.layout is torch.strided:
        return to_tensor(array.numpy(force=True))
    shape = tuple(array.shape)
    if dtype == "float4_e2m1fn_x2" and shape:
        dtype, shape = "float4_e2m1fn", (*shape[:-1], 2 * shape[-1])
    elif BITS.get(dtype, 0) < 8 or array.layout != torch.strided:
        raise ArgumentError(f"cannot send a {array.layout} tensor of {array.dtype}; expected dense {', '.join(BITS)}")
    if len(shape) > MAX_RANK:
        Spec.parse(dtype, shape)
    if not array.numel():
        return Tensor(dtype, shape, np.empty(0, np.uint8))
    dense = array.detach().resolve_neg().contiguous()
    data = dense.as_strided((dense.numel(),), (1,)).view(torch.uint8)
    return Tensor(dtype, shape, data if card and str(data.device) == card else data.cpu().numpy())


def to_tensor(value: Any, card: str | None = None) -> Tensor:
    """Shares the value's memory where it can. What is on the device `card` stays there."""
    if type(value) is np.ndarray and value.ndim <= MAX_RANK and not value.dtype.hasobject:
        return Tensor.from_numpy(value)
    if is_torch(value):
        return _from_torch(value, card)
    if isinstance(value, Tensor):
        return value
    if (together := stacked(value)) is not value:
        return to_tensor(together, card)
    if isinstance(value, list | tuple | dict | str):
        return tensor_reader({})(literal(freeze(value)))
    if isinstance(value, np.ma.MaskedArray) and value.mask.any():
        raise ArgumentError("cannot send a masked array; fill it first")
    if isinstance(value := stacked(np.asarray(value)), list):  # A column of lists, from Arrow or Polars.
        return to_tensor(value)
    tensor = Tensor.from_numpy(value)
    Spec.parse(*tensor.spec)
    return tensor


def spec_of(array: Any) -> Spec:
    """Of a plain array, without touching its data."""
    if is_torch(array) and array.layout is not sys.modules["torch"].strided:
        raise ArgumentError(f"cannot send a {array.layout} tensor")
    return Spec.parse(dtype_name(array.dtype), tuple(array.shape))


def empty(shape: Any, dtype: Any, allocate: Callable[[int], Bytes]) -> np.ndarray:
    try:
        name = dtype_name(dtype) if dtype_name(dtype) in NUMPY else np.dtype(dtype).name
        sizes = [operator.index(size) for size in (shape if np.ndim(shape) else [shape])]
    except (TypeError, ValueError):
        raise ArgumentError(f"found {show(shape)} and {show(dtype)}; expected a shape and a dtype") from None
    element = NUMPY[Spec.parse(name, sizes).dtype]
    return np.ndarray(sizes, element, allocate(prod(sizes) * element.itemsize))


def like(example: Any, tensor: Tensor) -> Any:
    """The tensor as the kind of array that `example` is, and on its device."""
    if type(example) is np.ndarray or not is_torch(example):
        return tensor.on_host().to_numpy()
    torch = sys.modules["torch"]
    if tensor.dtype in PLAIN and example.is_cpu:
        return torch.from_numpy(tensor.on_host().to_numpy())
    dtype = getattr(torch, _WIDER.get(tensor.dtype, tensor.dtype))
    if not len(tensor.data):
        return torch.empty(tensor.shape, dtype=dtype, device=example.device)
    data = (torch.from_numpy(tensor.data) if isinstance(tensor.data, np.ndarray) else tensor.data).to(example.device)
    if tensor.dtype in _WIDER:
        nibbles = Tensor(tensor.dtype, (256, 2), np.arange(256, dtype=np.uint8)).to_numpy()
        pairs = torch.from_numpy(nibbles.astype(np.float32).astype(NUMPY[_WIDER[tensor.dtype]]).view(np.uint8))
        data = pairs.to(example.device)[data.int()].flatten()[: torch.Size(tensor.shape).numel()]
    return data.view(dtype).view(tensor.shape)


def require_writable(out: Any) -> None:
    if is_torch(out) and any(size > 1 and not step for size, step in zip(out.shape, out.stride(), strict=True)):
        raise ArgumentError("out is expanded, so its elements share memory; expected a writable tensor")
    if not (is_torch(out) or (isinstance(out, np.ndarray) and out.flags.writeable)):
        raise ArgumentError(
            f"out is {'read-only' if isinstance(out, np.ndarray) else show(out)}; expected a writable array"
        )


def _overlap(first: Any, second: Any) -> bool:
    if isinstance(first, np.ndarray) or isinstance(second, np.ndarray):
        return type(first) is type(second) and np.may_share_memory(first, second)
    return bool(first.data_ptr() - len(second) < second.data_ptr() < first.data_ptr() + len(first))


def as_destination(out: Any, inputs: list[Tensor], card: str | None) -> Tensor | None:
    """`out` as memory that a kernel may fill, if it is laid out as a result is and overlaps no input."""
    if is_torch(out):
        is_dense = out.layout == sys.modules["torch"].strided and out.is_contiguous() and not out.is_neg()
        is_plain = is_dense and str(out.device) in ("cpu", card) and dtype_name(out.dtype) in BITS
    else:
        is_plain = type(out) is np.ndarray and out.flags.c_contiguous and out.dtype in _SENDABLE
    if not is_plain or out.ndim > MAX_RANK or BITS[(tensor := to_tensor(out, card)).dtype] < 8:
        return None
    if isinstance(tensor.data, np.ndarray) and not tensor.to_numpy().flags.aligned:
        return None
    return None if any(_overlap(tensor.data, each.data) for each in inputs) else tensor


def write_into(out: Any, tensor: Tensor) -> None:
    result = like(out, tensor)
    dtype = out.dtype if is_torch(out) else out.dtype.newbyteorder("=")
    if (dtype, out.shape) != (result.dtype, result.shape):
        raise ArgumentError(f"out is {out.dtype} {list(out.shape)}; expected {tensor.spec}, as the result is")
    if is_torch(out):
        out.detach().copy_(result)
    else:
        out[...] = result


def note_written(out: Any) -> None:
    """So that autograd knows, as it would after `copy_`."""
    if is_torch(out) and not out.is_inference():
        sys.modules["torch"].autograd.graph.increment_version(out)
