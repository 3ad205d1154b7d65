"""Runs a pass, one primitive after another."""

from typing import assert_never

import torch

from quantwire_kernels.backends.reference.memory import (
    Memory,
    load,
    operand_of,
    raw,
    rounded,
    scatter,
    store,
    sum_of_terms,
    unpacked,
)
from quantwire_kernels.backends.reference.norms import normalize
from quantwire_kernels.backends.reference.reductions import (
    column_bounds,
    extents,
    fit,
    merged,
    searched_scales,
    summaries,
)
from quantwire_kernels.plan import (
    Instruction,
    Pass,
    Primitive,
)


def _gathered(instruction: Instruction, pass_: Pass, memory: Memory) -> torch.Tensor:
    source, (down, across, *chosen) = unpacked(pass_.source, memory), instruction.operands
    rows, columns = (torch.arange(size, device=source.device) for size in (pass_.rows, pass_.width))
    if chosen:
        columns = raw(chosen[0].buffer, memory).view(torch.int32).long() & 0xFFFFFFFF
    return source[sum_of_terms(down, rows[:, None]) + sum_of_terms(across, columns)]


def run_pass(pass_: Pass, memory: Memory) -> None:
    work, pass_ = getattr(torch, pass_.work), pass_._replace(**pass_.grid(memory.binding.rows)._asdict())
    values = load(pass_.source, memory, work)
    if pass_.primitives.isdisjoint({Primitive.SUMMARIZE, Primitive.GATHER}):
        values = values[: pass_.rows * (pass_.pitch or pass_.width)].view(pass_.rows, -1)[:, : pass_.width]
    # Where the sink has the work type, arithmetic goes straight into it.
    out = raw(pass_.sink, memory).view(values.shape) if pass_.sink and pass_.sink.dtype == pass_.work else None
    for instruction in pass_.code:
        primitive, operands = instruction.primitive, instruction.operands
        match primitive:
            case Primitive.ADD | Primitive.SUB | Primitive.MUL | Primitive.DIV | Primitive.MAXIMUM | Primitive.COPYSIGN:
                values = getattr(torch, primitive)(values, operand_of(instruction, pass_, memory, values), out=out)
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
                values = rounded(values, instruction.dtype)
            case Primitive.LOOKUP:
                values = load(operands[0].buffer, memory, work)[values.int()]
            case Primitive.FLAG_NAN:
                raw(operands[0].buffer, memory).bitwise_or_(values.isnan().any())
            case Primitive.CENTER | Primitive.RMS | Primitive.L2:
                values = normalize(values, instruction, pass_, memory)
            case Primitive.FIT:
                fit(values, instruction, pass_, memory)
            case Primitive.EXTENT:
                below, above = extents(values, pass_)
                scatter(below, operands[0], pass_, memory)
                scatter(above, operands[-1], pass_, memory, shift=2 - len(operands))
            case Primitive.SEARCH:
                scatter(searched_scales(values), operands[0], pass_, memory)
            case Primitive.GATHER:
                assert pass_.sink
                raw(pass_.sink, memory).copy_(_gathered(instruction, pass_, memory).flatten())
                return
            case Primitive.COLUMN_BOUNDS:
                assert pass_.bands
                store(column_bounds(values, pass_.bands), operands[0].buffer, memory)
            case Primitive.SUMMARIZE:
                store(summaries(values, pass_), operands[0].buffer, memory)
            case Primitive.MERGE:
                for result, access in zip(merged(values, pass_), operands, strict=True):
                    store(result, access.buffer, memory)
            case _:
                assert_never(primitive)
    if pass_.sink and values is not out:
        store(values, pass_.sink, memory)
