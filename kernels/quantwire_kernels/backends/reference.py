"""Each primitive in plain torch, on any device.

This is the oracle for the tuned back ends, and the path for the float64 and integer work that they lack.
"""

from collections.abc import Sequence
from functools import cache
from types import SimpleNamespace
from typing import NamedTuple, assert_never

import numpy as np
import torch

from quantwire_kernels.binding import Binding
from quantwire_kernels.plan import (
    MIN_SCALE,
    SAFE_LENGTHS,
    SCALE_CODES,
    SEARCH_BLOCK,
    SEARCH_MAGIC,
    SEARCH_STEPS,
    SUMMARY_VALUES,
    WIDE_RESCALE,
    Access,
    Bands,
    Buffer,
    Instruction,
    Pass,
    Primitive,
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
def _decoded(dtype: str, device: torch.device) -> torch.Tensor:
    codes = np.arange(1 << BITS[dtype], dtype=np.uint8).view(NUMPY[dtype])
    return torch.from_numpy(codes.astype(np.float32)).to(device)


def _raw(buffer: Buffer, memory: Memory) -> torch.Tensor:
    """The buffer's elements, or its bytes if they are 4-bit."""
    data = memory.spaces[buffer.space][: buffer.bytes_at(memory.binding.rows)]
    if data.data_ptr() % max(BITS[buffer.dtype] // 8, 1):  # Only an input can be out of alignment.
        data = data.clone()
    return data if BITS[buffer.dtype] == 4 else data.view(getattr(torch, buffer.dtype))


def _widen(stored: torch.Tensor, dtype: str, work: torch.dtype) -> torch.Tensor:
    if BITS[dtype] == 4 or dtype.startswith("float8"):
        stored = _decoded(dtype, stored.device)[stored.view(torch.uint8).int()]
    return stored.to(work)


def _unpacked(buffer: Buffer, memory: Memory) -> torch.Tensor:
    stored = _raw(buffer, memory)
    if BITS[buffer.dtype] == 4:
        stored = torch.stack([stored & 15, stored >> 4], dim=1).flatten()[: size_at(buffer.length, memory.binding.rows)]
    return stored


def _load(buffer: Buffer, memory: Memory, work: torch.dtype) -> torch.Tensor:
    return _widen(_unpacked(buffer, memory), buffer.dtype, work)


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


def _store(values: torch.Tensor, buffer: Buffer, memory: Memory) -> None:
    stored = _narrow(values.flatten(), buffer.dtype)
    if BITS[buffer.dtype] == 4:
        stored = torch.nn.functional.pad(stored, (0, len(stored) % 2))
        stored = stored[0::2] | stored[1::2] << 4
    _raw(buffer, memory).copy_(stored)


def _rounded(values: torch.Tensor, dtype: str) -> torch.Tensor:
    return _widen(_narrow(values, dtype), dtype, values.dtype)


def _sum_of_terms(access: Access, positions: torch.Tensor) -> torch.Tensor:
    index = positions.new_full((1, 1), access.start)
    for inner, size, block, stride in access.terms:
        index = index + (positions // inner % size if size else positions // inner) // block * stride
    return index


def _index(access: Access, pass_: Pass, columns: int, run: int, device: torch.device) -> torch.Tensor:
    """The operand's index at each row and at each of `columns` places, `run` of which share a value."""
    index = _sum_of_terms(access, torch.arange(pass_.rows, device=device)[:, None])
    if access.per != "row":
        index = index + torch.arange(columns, device=device) // run * access.stride
    return index


def _operand(instruction: Instruction, pass_: Pass, memory: Memory, like: torch.Tensor) -> torch.Tensor:
    if not instruction.operands:
        # On CUDA, dividing by a Python number multiplies by its reciprocal.
        return like.new_full((1, 1), memory.number(instruction))
    access = instruction.operands[0]
    index = _index(access, pass_, pass_.width, pass_.block if access.per == "block" else 1, like.device)
    return _load(access.buffer, memory, like.dtype)[index]


def _scatter(values: torch.Tensor, access: Access, pass_: Pass, memory: Memory, shift: int = 0) -> None:
    target = _raw(access.buffer, memory)
    target[_index(access, pass_, values.shape[1], 1, values.device) + shift] = values.to(target.dtype)


def _from_first(values: torch.Tensor, instruction: Instruction, pass_: Pass, memory: Memory) -> torch.Tensor:
    """Each value less the first of its row, which makes a constant row exactly zero."""
    if pass_.source.dtype != "int64" or instruction is not pass_.code[0]:
        return values - values[:, :1]
    stored = _raw(pass_.source, memory).view(values.shape)  # float64 would round the differences away.
    high, low = stored >> 32, stored & 0xFFFFFFFF
    return (high - high[:, :1]).double() * 2.0**32 + (low - low[:, :1])


class _Rows(NamedTuple):
    mean: torch.Tensor
    deviations: torch.Tensor
    length: torch.Tensor


def _row_sums(values: torch.Tensor) -> torch.Tensor:
    """Folds rows in halves. The order of torch's own sums, and so their last bits, depend on the number of rows."""
    while (width := values.shape[1]) > 1:
        folded = values[:, : width // 2] + values[:, width - width // 2 :]
        if width % 2:
            folded[:, 0] += values[:, width // 2]
        values = folded
    return values


def _rows(values: torch.Tensor, from_first: torch.Tensor | None) -> _Rows:
    """With `from_first`, the rows are centred."""
    if from_first is None:
        return _Rows(values[:, :1], values, _row_sums(values.square()).sqrt())
    mean = _row_sums(from_first) / values.shape[1]
    deviations = from_first - mean
    return _Rows(values[:, :1] + mean, deviations, _row_sums(deviations.square()).sqrt())


def _normalize(values: torch.Tensor, instruction: Instruction, pass_: Pass, memory: Memory) -> torch.Tensor:
    exact, epsilon, is_l2 = values.double(), memory.number(instruction), instruction.primitive is Primitive.L2
    centers = instruction.primitive is Primitive.CENTER
    rows = _rows(exact, _from_first(exact, instruction, pass_, memory) if centers else None)
    scale = torch.ones_like(rows.length)
    if pass_.work == "float64":
        least, most = SAFE_LENGTHS
        vanishes = (rows.length + (epsilon if is_l2 else epsilon**0.5) < least) & (exact[:, :1].abs() < 1)
        scale = torch.where(
            vanishes, scale * WIDE_RESCALE, torch.where(rows.length <= most, scale, scale / WIDE_RESCALE)
        )
        if (scale != 1).any():
            exact = exact * scale
            again = _rows(exact, exact - exact[:, :1] if centers else None)
            rows = _Rows(*(torch.where(scale == 1, *both) for both in zip(rows, again, strict=True)))
    variance = rows.length.square() / pass_.width
    if instruction.operands:
        for stat, access in zip((rows.mean / scale, variance / scale / scale), instruction.operands, strict=True):
            _scatter(stat, access, pass_, memory)
    spread = torch.maximum(rows.length, epsilon * scale) if is_l2 else (variance + epsilon * scale * scale).sqrt()
    return (rows.deviations / torch.where(spread == 0, 1, spread)).to(values.dtype)


def _extents(values: torch.Tensor, pass_: Pass) -> tuple[torch.Tensor, torch.Tensor]:
    block = min(pass_.block, pass_.width)
    blocks = torch.nn.functional.pad(values, (0, -pass_.width % block)).view(pass_.rows, -1, block)
    return blocks.amin(2).clamp(max=0), blocks.amax(2).clamp(min=0)


def _column_bounds(values: torch.Tensor, bands: Bands) -> torch.Tensor:
    rows = min(bands.rows, bands.period)
    # A short band repeats its last row.
    chosen = torch.arange(bands.per_period * rows, device=values.device).clamp(max=bands.period - 1)
    banded = values.view(-1, bands.period, values.shape[1])[:, chosen].view(-1, rows, values.shape[1])
    return torch.stack([banded.amin(1), banded.amax(1)], dim=2)


def _finite(values: torch.Tensor) -> torch.Tensor:
    return values.nan_to_num(0, 0, 0)


def _summaries(values: torch.Tensor, pass_: Pass) -> torch.Tensor:
    assert pass_.bands
    height = min(pass_.bands.rows, pass_.bands.period)
    padding = (0, pass_.bands.per_period * height * pass_.width - pass_.pitch)
    periods = values.double().view(-1, pass_.pitch)
    banded, exists = (
        torch.nn.functional.pad(each, padding).view(-1, height, pass_.width)
        for each in (periods, torch.ones_like(periods, dtype=torch.bool))
    )
    count, pivot = exists.sum(1).double(), _finite(banded[:, 0])
    gaps = torch.where(exists, banded - pivot[:, None], 0)
    rest = gaps.sum(1) / count
    least, greatest = torch.where(exists, banded, torch.inf).amin(1), torch.where(exists, banded, -torch.inf).amax(1)
    squares = torch.where(exists, gaps - rest[:, None], 0).square().sum(1)
    return torch.stack([count, least, greatest, pivot + rest, squares], dim=2)


def _merged(values: torch.Tensor, pass_: Pass) -> list[torch.Tensor]:
    by_block = values.reshape(pass_.rows, -1, pass_.block // SUMMARY_VALUES, SUMMARY_VALUES).transpose(0, 1)
    counts, least, greatest, means, squares = by_block.flatten(1, 2).unbind(2)
    exists, count, pivot = counts > 0, counts.sum(1), _finite(means[:, :1])
    gaps = torch.where(exists, means - pivot, 0)
    rest = (gaps * (counts / count[:, None])).sum(1, keepdim=True)
    variance = torch.where(exists, squares + counts * (gaps - rest).square(), 0).sum(1) / count
    # Adding zero makes -0 and 0 the same, so that the order of the values cannot show.
    least, greatest = torch.where(exists, least, torch.inf).amin(1), torch.where(exists, greatest, -torch.inf).amax(1)
    return [least + 0.0, greatest + 0.0, (pivot + rest)[:, 0], variance]


def _fit(values: torch.Tensor, instruction: Instruction, pass_: Pass, memory: Memory) -> None:
    low, high = _extents(values, pass_)
    least, most = LIMITS[instruction.dtype]
    asymmetric = len(instruction.operands) == 2
    span = high - low if asymmetric else torch.maximum(high, -low)
    levels = values.new_full((1, 1), most - least if asymmetric else most)
    scale = torch.where(span.isinf(), high / levels - low / levels, span / levels)
    scale = torch.where(span == 0, 1, scale.clamp(MIN_SCALE, LIMITS["float32"][1]))
    scale = torch.where(low.isfinite() & high.isfinite(), scale, torch.nan).float()
    _scatter(scale, instruction.operands[0], pass_, memory)
    if asymmetric:
        _scatter((least - low / scale).clamp(least, most).round(), instruction.operands[1], pass_, memory)


def _searched_scales(values: torch.Tensor) -> torch.Tensor:
    sizes = values.abs().reshape(len(values), -1, SEARCH_BLOCK)
    peaks, most = sizes.amax(2, keepdim=True), values.new_full((1, 1), LIMITS["float4_e2m1fn"][1])
    first = _narrow(peaks / most, "float8_e4m3fn").view(torch.uint8).int() & 0x7F
    best, least = torch.ones_like(peaks), torch.full_like(peaks, torch.inf)
    for step in SEARCH_STEPS:
        scale = _decoded("float8_e4m3fn", values.device)[(first + step).clamp(SCALE_CODES[0], SCALE_CODES[-1])]
        ratios = sizes * (torch.ones_like(scale) / scale)
        changes = ratios - _rounded(ratios, "float4_e2m1fn") + SEARCH_MAGIC - SEARCH_MAGIC
        cost = changes.square().sum(2, keepdim=True) * (scale * scale)
        best, least = torch.where(cost < least, scale, best), torch.where(cost < least, cost, least)
    return best[:, :, 0]


def _gathered(instruction: Instruction, pass_: Pass, memory: Memory) -> torch.Tensor:
    source, (down, across, *chosen) = _unpacked(pass_.source, memory), instruction.operands
    rows, columns = (torch.arange(size, device=source.device) for size in (pass_.rows, pass_.width))
    if chosen:
        columns = _raw(chosen[0].buffer, memory).view(torch.int32).long() & 0xFFFFFFFF
    return source[_sum_of_terms(down, rows[:, None]) + _sum_of_terms(across, columns)]


def run_pass(pass_: Pass, memory: Memory) -> None:
    work, pass_ = getattr(torch, pass_.work), pass_._replace(**pass_.grid(memory.binding.rows)._asdict())
    values = _load(pass_.source, memory, work)
    if pass_.primitives.isdisjoint({Primitive.SUMMARIZE, Primitive.GATHER}):
        values = values[: pass_.rows * (pass_.pitch or pass_.width)].view(pass_.rows, -1)[:, : pass_.width]
    # Where the sink has the work type, arithmetic goes straight into it.
    out = _raw(pass_.sink, memory).view(values.shape) if pass_.sink and pass_.sink.dtype == pass_.work else None
    for instruction in pass_.code:
        primitive, operands = instruction.primitive, instruction.operands
        match primitive:
            case Primitive.ADD | Primitive.SUB | Primitive.MUL | Primitive.DIV | Primitive.MAXIMUM | Primitive.COPYSIGN:
                values = getattr(torch, primitive)(values, _operand(instruction, pass_, memory, values), out=out)
            case Primitive.RINT:
                values = values.round()
            case Primitive.FLOOR:
                values = values.floor()
            case Primitive.ONE_FOR_ZERO:
                values = torch.where(values == 0, 1, values)
            case Primitive.PACK_SIGNS:
                bits = torch.nn.functional.pad((values > 0).int(), (0, -pass_.width % 8)).view(-1, 8)
                values = (bits << torch.arange(7, -1, -1, device=bits.device)).sum(1)
            case Primitive.CAST:
                values = _rounded(values, instruction.dtype)
            case Primitive.LOOKUP:
                values = _load(operands[0].buffer, memory, work)[values.int()]
            case Primitive.FLAG_NAN:
                _raw(operands[0].buffer, memory).bitwise_or_(values.isnan().any())
            case Primitive.CENTER | Primitive.RMS | Primitive.L2:
                values = _normalize(values, instruction, pass_, memory)
            case Primitive.FIT:
                _fit(values, instruction, pass_, memory)
            case Primitive.EXTENT:
                below, above = _extents(values, pass_)
                _scatter(below, operands[0], pass_, memory)
                _scatter(above, operands[-1], pass_, memory, shift=2 - len(operands))
            case Primitive.SEARCH:
                _scatter(_searched_scales(values), operands[0], pass_, memory)
            case Primitive.GATHER:
                assert pass_.sink
                _raw(pass_.sink, memory).copy_(_gathered(instruction, pass_, memory).flatten())
                return
            case Primitive.COLUMN_BOUNDS:
                assert pass_.bands
                _store(_column_bounds(values, pass_.bands), operands[0].buffer, memory)
            case Primitive.SUMMARIZE:
                _store(_summaries(values, pass_), operands[0].buffer, memory)
            case Primitive.MERGE:
                for merged, access in zip(_merged(values, pass_), operands, strict=True):
                    _store(merged, access.buffer, memory)
            case _:
                assert_never(primitive)
    if pass_.sink and values is not out:
        _store(values, pass_.sink, memory)
