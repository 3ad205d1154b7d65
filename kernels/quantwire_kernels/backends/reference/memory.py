"""Between buffers and torch tensors: loading, rounding, storing and indexing."""

from collections.abc import Sequence
from functools import cache
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
import torch

from quantwire_kernels.binding import Binding
from quantwire_kernels.plan import (
    Access,
    Buffer,
    Instruction,
    Pass,
)
from quantwire_kernels.sizes import size_at
from quantwire_protocol.dtypes import BITS, FLOATS, INTEGERS, LIMITS, NUMPY
from quantwire_protocol.tensor import Bytes


class Memory(NamedTuple):
    spaces: Sequence[torch.Tensor]
    binding: Binding

    def number(self, instruction: Instruction) -> float:
        assert instruction.number is not None
        return self.binding.numbers[instruction.number]


def as_torch(data: Bytes) -> torch.Tensor:
    """Shares the memory. Torch warns of a read-only array, though inputs are only ever read."""
    if not len(data):
        return torch.empty(0, dtype=torch.uint8)
    if not data.flags.writeable:
        interface = data.__array_interface__ | {"data": (data.ctypes.data, False)}
        data = np.asarray(SimpleNamespace(__array_interface__=interface, owner=data))
    return torch.from_numpy(data)


@cache
def values_of_codes(dtype: str, device: torch.device) -> torch.Tensor:
    codes = np.arange(1 << BITS[dtype], dtype=np.uint8).view(NUMPY[dtype])
    return torch.from_numpy(codes.astype(np.float32)).to(device)


def raw(buffer: Buffer, memory: Memory) -> torch.Tensor:
    """The buffer's elements, or its bytes if they are 4-bit."""
    data = memory.spaces[buffer.space][: buffer.bytes_at(memory.binding.rows)]
    if data.data_ptr() % max(BITS[buffer.dtype] // 8, 1):  # Only an input can be out of alignment.
        data = data.clone()
    return data if BITS[buffer.dtype] == 4 else data.view(getattr(torch, buffer.dtype))


def _widen(stored: torch.Tensor, dtype: str, work: torch.dtype) -> torch.Tensor:
    if BITS[dtype] == 4 or dtype.startswith("float8"):
        stored = values_of_codes(dtype, stored.device)[stored.view(torch.uint8).int()]
    return stored.to(work)


def unpacked(buffer: Buffer, memory: Memory) -> torch.Tensor:
    stored = raw(buffer, memory)
    if BITS[buffer.dtype] == 4:
        stored = torch.stack([stored & 15, stored >> 4], dim=1).flatten()[: size_at(buffer.length, memory.binding.rows)]
    return stored


def load(buffer: Buffer, memory: Memory, work: torch.dtype) -> torch.Tensor:
    return _widen(unpacked(buffer, memory), buffer.dtype, work)


def _round_to_odd(values: torch.Tensor) -> torch.Tensor:
    """float64 to float32 such that rounding again, to fewer bits, is as good as rounding once."""
    nearest = values.float()
    toward_zero = nearest.view(torch.int32) - (nearest.abs() > values.abs()).int()
    return (toward_zero | (nearest != values).int()).view(torch.float32)


def narrow(values: torch.Tensor, dtype: str) -> torch.Tensor:
    """Values as they are stored; 4-bit ones take a byte each."""
    if dtype in INTEGERS:
        if values.is_floating_point():
            values = values.nan_to_num(0).clamp(*LIMITS[dtype]).round().int()
        return (values & 15).to(torch.uint8) if BITS[dtype] == 4 else values.to(getattr(torch, dtype))
    if dtype == "float8_e8m0fnu":
        return (values.view(torch.int32) >> 23 & 0xFF).to(torch.uint8).view(torch.float8_e8m0fnu)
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


def store(values: torch.Tensor, buffer: Buffer, memory: Memory) -> None:
    stored = narrow(values.flatten(), buffer.dtype)
    if BITS[buffer.dtype] == 4:
        stored = torch.nn.functional.pad(stored, (0, len(stored) % 2))
        stored = stored[0::2] | stored[1::2] << 4
    raw(buffer, memory).copy_(stored)


def rounded(values: torch.Tensor, dtype: str) -> torch.Tensor:
    return _widen(narrow(values, dtype), dtype, values.dtype)


def sum_of_terms(access: Access, positions: torch.Tensor) -> torch.Tensor:
    index = positions.new_full((1, 1), access.start)
    for inner, size, block, stride in access.terms:
        index = index + (positions // inner % size if size else positions // inner) // block * stride
    return index


def _index(access: Access, pass_: Pass, columns: int, run: int, device: torch.device) -> torch.Tensor:
    """The operand's index at each row and at each of `columns` places, `run` of which share a value."""
    index = sum_of_terms(access, torch.arange(pass_.rows, device=device)[:, None])
    if access.per != "row":
        index = index + torch.arange(columns, device=device) // run * access.stride
    return index


def operand_of(instruction: Instruction, pass_: Pass, memory: Memory, like: torch.Tensor) -> torch.Tensor:
    if not instruction.operands:
        # On CUDA, dividing by a Python number multiplies by its reciprocal.
        return like.new_full((1, 1), memory.number(instruction))
    access = instruction.operands[0]
    index = _index(access, pass_, pass_.width, pass_.block if access.per == "block" else 1, like.device)
    return load(access.buffer, memory, like.dtype)[index]


def scatter(values: torch.Tensor, access: Access, pass_: Pass, memory: Memory, shift: int = 0) -> None:
    target = raw(access.buffer, memory)
    target[_index(access, pass_, values.shape[1], 1, values.device) + shift] = values.to(target.dtype)
