"""Each primitive in plain torch, on any device.

This is the oracle for the tuned back ends, and the path for float64 and for exact integer arithmetic.
"""

import warnings
from collections.abc import Sequence
from functools import cache

import numpy as np
import torch

from quantwire_kernels.plan import ARITHMETIC, MIN_SCALE, NORMS, Access, Buffer, Instruction, Pass
from quantwire_protocol.dtypes import BITS, FLOATS, INTEGERS, LIMITS, NUMPY
from quantwire_protocol.tensor import Bytes

Spaces = Sequence[torch.Tensor]

# Inputs are only read, and request bodies are often immutable.
warnings.filterwarnings("ignore", "The given NumPy array is not writable", UserWarning)


def wrap(data: Bytes) -> torch.Tensor:
    return torch.from_numpy(data) if len(data) else torch.empty(0, dtype=torch.uint8)


def working_bytes(step: Pass) -> int:
    simple = step.sink and step.source.dtype == step.sink.dtype == step.work
    in_place = simple and all(each.kind in ARITHMETIC and not each.operands for each in step.code)
    return step.rows * step.width * (BITS[step.work] // 8 if in_place else 48)


@cache
def _decoded(dtype: str, device: torch.device) -> torch.Tensor:
    codes = np.arange(1 << BITS[dtype], dtype=np.uint8).view(NUMPY[dtype])
    return torch.from_numpy(codes.astype(np.float32)).to(device)


def _raw(buffer: Buffer, spaces: Spaces) -> torch.Tensor:
    """The buffer's elements, or its bytes if they are 4-bit."""
    data = spaces[buffer.space][buffer.offset : buffer.stop]
    if data.data_ptr() % max(BITS[buffer.dtype] // 8, 1):  # Only an input can be out of alignment.
        data = data.clone()
    return data if BITS[buffer.dtype] == 4 else data.view(getattr(torch, buffer.dtype))


def _widen(stored: torch.Tensor, dtype: str, work: torch.dtype) -> torch.Tensor:
    if BITS[dtype] == 4 or dtype.startswith("float8"):
        stored = _decoded(dtype, stored.device)[stored.view(torch.uint8).int()]
    return stored.to(work)


def _load(buffer: Buffer, spaces: Spaces, work: torch.dtype) -> torch.Tensor:
    stored = _raw(buffer, spaces)
    if BITS[buffer.dtype] == 4:
        stored = torch.stack([stored & 15, stored >> 4], dim=1).flatten()[: buffer.length]
    return _widen(stored, buffer.dtype, work)


def _round_to_odd(values: torch.Tensor) -> torch.Tensor:
    """float64 to float32 such that rounding again, to fewer bits, is as good as rounding once."""
    nearest = values.float()
    toward_zero = nearest.view(torch.int32) - (nearest.abs() > values.abs()).int()
    return (toward_zero | (nearest != values).int()).view(torch.float32)


def _narrow(values: torch.Tensor, dtype: str) -> torch.Tensor:
    """Values as they are stored; 4-bit ones take a byte each."""
    if dtype in INTEGERS:
        if values.is_floating_point():
            values = values.nan_to_num(0).clamp(*LIMITS[dtype]).round().int()
        return (values & 15).to(torch.uint8) if BITS[dtype] == 4 else values.to(getattr(torch, dtype))
    if values.dtype == torch.float64 and BITS[dtype] < 32:
        values = _round_to_odd(values)
    if dtype not in FLOATS:
        values = values.clamp(*LIMITS[dtype])
    if BITS[dtype] > 4:
        return values.to(getattr(torch, dtype))
    values = values.nan_to_num(0)
    size = values.abs()
    code = torch.where(size < 2, (size * 2).round(), torch.where(size < 4, size.round() + 2, (size / 2).round() + 4))
    return (code + 8 * values.signbit()).to(torch.uint8)


def _store(values: torch.Tensor, buffer: Buffer, spaces: Spaces) -> None:
    stored = _narrow(values.flatten(), buffer.dtype)
    if BITS[buffer.dtype] == 4:
        stored = torch.nn.functional.pad(stored, (0, len(stored) % 2))
        stored = stored[0::2] | stored[1::2] << 4
    _raw(buffer, spaces).copy_(stored)


def _index(access: Access, step: Pass, columns: int, run: int, device: torch.device) -> torch.Tensor:
    """The operand's index at each row and at each of `columns` places, `run` of which share a value."""
    index = torch.zeros((1, 1), dtype=torch.int64, device=device)
    for inner, size, block, stride in access.terms:
        position = torch.arange(step.rows, device=device)[:, None] // inner
        index = index + (position % size if size else position) // block * stride
    if access.per != "row":
        index = index + torch.arange(columns, device=device) // run * access.stride
    return index


def _operand(instruction: Instruction, step: Pass, spaces: Spaces, like: torch.Tensor) -> torch.Tensor:
    if not instruction.operands:
        # On CUDA, dividing by a Python number multiplies by its reciprocal.
        return like.new_full((1, 1), instruction.number)
    access = instruction.operands[0]
    index = _index(access, step, step.width, step.block if access.per == "block" else 1, like.device)
    return _load(access.buffer, spaces, like.dtype)[index]


def _scatter(values: torch.Tensor, access: Access, step: Pass, spaces: Spaces, shift: int = 0) -> None:
    target = _raw(access.buffer, spaces)
    target[_index(access, step, values.shape[1], 1, values.device) + shift] = values.to(target.dtype)


def _normalize(values: torch.Tensor, instruction: Instruction, step: Pass, spaces: Spaces) -> torch.Tensor:
    exact = values.double()
    if instruction.kind == "center":
        first = exact[:, :1]
        exact = exact - first  # Makes a constant row exactly zero.
        mean = exact.mean(1, keepdim=True)
        exact -= mean
    length: torch.Tensor = torch.linalg.vector_norm(exact, dim=1, keepdim=True)
    if instruction.kind == "l2":
        return (exact / length.clamp(min=instruction.number)).to(values.dtype)
    variance = length.square() / step.width
    if instruction.operands:
        for stat, access in zip((first + mean, variance), instruction.operands, strict=True):
            _scatter(stat, access, step, spaces)
    return (exact / (variance + instruction.number).sqrt()).to(values.dtype)


def _ranges(values: torch.Tensor, step: Pass) -> tuple[torch.Tensor, torch.Tensor]:
    block = min(step.block, step.width)
    blocks = torch.nn.functional.pad(values, (0, -step.width % block)).view(step.rows, -1, block)
    return blocks.amin(2).clamp(max=0), blocks.amax(2).clamp(min=0)


def _fit(values: torch.Tensor, instruction: Instruction, step: Pass, spaces: Spaces) -> None:
    low, high = _ranges(values, step)
    least, most = LIMITS[instruction.dtype]
    asymmetric = len(instruction.operands) == 2
    span = high - low if asymmetric else torch.maximum(high, -low)
    levels = values.new_full((1, 1), most - least if asymmetric else most)
    scale = torch.where(span.isinf(), high / levels - low / levels, span / levels)
    scale = torch.where(span == 0, 1, scale.clamp(MIN_SCALE, LIMITS["float32"][1]))
    scale = torch.where(low.isfinite() & high.isfinite(), scale, torch.nan).float()
    _scatter(scale, instruction.operands[0], step, spaces)
    if asymmetric:
        _scatter((least - low / scale).clamp(least, most).round(), instruction.operands[1], step, spaces)


def run_pass(step: Pass, spaces: Spaces) -> None:
    work = getattr(torch, step.work)
    values = _load(step.source, spaces, work).view(step.rows, step.width)
    # Where the sink has the work type, arithmetic goes straight into it.
    out = _raw(step.sink, spaces).view(values.shape) if step.sink and step.sink.dtype == step.work else None
    for instruction in step.code:
        kind = instruction.kind
        if kind in ARITHMETIC:
            values = getattr(torch, kind)(values, _operand(instruction, step, spaces, values), out=out)
        elif kind in NORMS:
            values = _normalize(values, instruction, step, spaces)
        elif kind == "rint":
            values = values.round()
        elif kind == "cast":
            values = _widen(_narrow(values, instruction.dtype), instruction.dtype, work)
        elif kind == "check":
            _raw(instruction.operands[0].buffer, spaces).bitwise_or_(values.isnan().any())
        elif kind == "fit":
            _fit(values, instruction, step, spaces)
        else:
            for shift, bound in enumerate(_ranges(values, step)):
                _scatter(bound, instruction.operands[0], step, spaces, shift)
    if step.sink and values is not out:
        _store(values, step.sink, spaces)
