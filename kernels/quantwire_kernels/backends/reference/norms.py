"""The three norms, in float64."""

from typing import NamedTuple

import torch

from quantwire_kernels.backends.reference.memory import (
    Memory,
    raw,
    scatter,
)
from quantwire_kernels.plan import (
    SAFE_LENGTHS,
    WIDE_RESCALE,
    Instruction,
    Pass,
    Primitive,
)


def _from_first(values: torch.Tensor, instruction: Instruction, pass_: Pass, memory: Memory) -> torch.Tensor:
    """Each value less the first of its row, which makes a constant row exactly zero."""
    if pass_.source.dtype != "int64" or instruction is not pass_.code[0]:
        return values - values[:, :1]
    stored = raw(pass_.source, memory).view(values.shape)  # float64 would round the differences away.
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


def normalize(values: torch.Tensor, instruction: Instruction, pass_: Pass, memory: Memory) -> torch.Tensor:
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
            scatter(stat, access, pass_, memory)
    spread = torch.maximum(rows.length, epsilon * scale) if is_l2 else (variance + epsilon * scale * scale).sqrt()
    return (rows.deviations / torch.where(spread == 0, 1, spread)).to(values.dtype)
