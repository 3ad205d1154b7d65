"""Between callers' arrays and tensors. Torch is used only if the caller has already imported it."""

import sys
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from quantwire_protocol.dtypes import BITS, NUMPY
from quantwire_protocol.errors import ArgumentError, show
from quantwire_protocol.ops import OPS, Op
from quantwire_protocol.tensor import Tensor

# Torch cannot compute with 4-bit types, so it gets the same values in 8 bits.
_WIDER = {"int4": "int8", "uint4": "uint8", "float4_e2m1fn": "float8_e4m3fn"}


def _is_torch(value: object) -> bool:
    return not isinstance(value, np.ndarray) and isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))


def to_tensor(array: Any) -> Tensor:
    if not _is_torch(array):
        if isinstance(array, np.ma.MaskedArray) and array.mask.any():
            raise ArgumentError("cannot send a masked array; fill it first")
        return Tensor.from_numpy(np.asarray(array))
    torch = sys.modules["torch"]
    dtype, shape = str(array.dtype).removeprefix("torch."), tuple(array.shape)
    if dtype == "float4_e2m1fn_x2" and shape:
        dtype, shape = "float4_e2m1fn", (*shape[:-1], 2 * shape[-1])
    elif BITS.get(dtype, 0) < 8 or array.layout != torch.strided:
        raise ArgumentError(f"cannot send a {array.layout} tensor of {array.dtype}; expected dense {', '.join(BITS)}")
    if not array.numel():
        return Tensor(dtype, shape, np.empty(0, np.uint8))
    dense = array.detach().resolve_neg().contiguous().cpu()
    return Tensor(dtype, shape, dense.as_strided((dense.numel(),), (1,)).view(torch.uint8).numpy())


def like(example: object, tensor: Tensor) -> Any:
    """The tensor as the kind of array that `example` is, and on its device."""
    if not _is_torch(example):
        return tensor.to_numpy()
    torch = sys.modules["torch"]
    if tensor.dtype in _WIDER:
        tensor = Tensor.from_numpy(tensor.to_numpy().astype(np.float32).astype(NUMPY[_WIDER[tensor.dtype]]))
    dtype, device = getattr(torch, tensor.dtype), example.device  # type: ignore[attr-defined]
    if not len(tensor.data):
        return torch.empty(tensor.shape, dtype=dtype, device=device)
    return torch.from_numpy(tensor.data).view(dtype).view(tensor.shape).to(device)


def require_writable(out: Any) -> None:
    if _is_torch(out) and any(size > 1 and not step for size, step in zip(out.shape, out.stride(), strict=True)):
        raise ArgumentError("out is expanded, so its elements share memory; expected a writable tensor")
    if not (_is_torch(out) or (isinstance(out, np.ndarray) and out.flags.writeable)):
        raise ArgumentError(
            f"out is {'read-only' if isinstance(out, np.ndarray) else show(out)}; expected a writable array"
        )


def write_into(out: Any, tensor: Tensor) -> Any:
    result = like(out, tensor)
    dtype = out.dtype if _is_torch(out) else out.dtype.newbyteorder("=")
    if (dtype, out.shape) != (result.dtype, result.shape):
        raise ArgumentError(f"out is {out.dtype} {list(out.shape)}; expected {tensor.spec}, as the result is")
    if _is_torch(out):
        out.detach().copy_(result)
    else:
        out[...] = result
    return out


def plain(op: str, arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Arguments with their steps as dicts, and without those left at None."""
    given = {name: value for name, value in arguments.items() if value is not None}
    for name in OPS[op].tensor_arguments if op in OPS else ():
        # As in ONNX, the type of a scalar such as np.uint8(128) has a meaning.
        if isinstance(given.get(name), np.generic) and given[name].itemsize < 4:
            given[name] = np.asarray(given[name])
    if isinstance(given.get("steps"), list | tuple):
        given["steps"] = [_plain_step(step) for step in given["steps"]]
    return given


def _plain_step(step: object) -> object:
    if isinstance(step, Op):
        step = {"op": step.op, **{name: value for name, value in step if name in step.model_fields_set}}
    return plain(str(step.get("op")), step) if isinstance(step, Mapping) else step


def json_default(describe: Callable[[Tensor], object]) -> Callable[[Any], object]:
    """Tells a JSON encoder what to write for arrays, NumPy scalars and dtypes."""

    def default(value: Any) -> object:
        if isinstance(value, np.generic):
            return value.item()
        if isinstance(value, np.dtype | type) or type(value).__name__ == "dtype":
            return str(np.dtype(value) if isinstance(value, type) else value).removeprefix("torch.")
        if hasattr(value, "__array__"):
            return describe(to_tensor(value))
        raise ArgumentError(f"cannot send {show(value)}; expected an array, a number, a string or a list")

    return default
