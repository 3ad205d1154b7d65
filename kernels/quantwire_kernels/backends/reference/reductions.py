"""What is found of blocks and of columns."""

import torch

from quantwire_kernels.backends.reference.memory import (
    Memory,
    narrow,
    rounded,
    scatter,
    values_of_codes,
)
from quantwire_kernels.plan import (
    MIN_SCALE,
    SCALE_CODES,
    SEARCH_BLOCK,
    SEARCH_MAGIC,
    SEARCH_STEPS,
    SUMMARY_VALUES,
    Bands,
    Instruction,
    Pass,
)
from quantwire_protocol.dtypes import LIMITS


def extents(values: torch.Tensor, pass_: Pass) -> tuple[torch.Tensor, torch.Tensor]:
    block = min(pass_.block, pass_.width)
    blocks = torch.nn.functional.pad(values, (0, -pass_.width % block)).view(pass_.rows, -1, block)
    return blocks.amin(2).clamp(max=0), blocks.amax(2).clamp(min=0)


def column_bounds(values: torch.Tensor, bands: Bands) -> torch.Tensor:
    rows = min(bands.rows, bands.period)
    # A short band repeats its last row.
    chosen = torch.arange(bands.per_period * rows, device=values.device).clamp(max=bands.period - 1)
    banded = values.view(-1, bands.period, values.shape[1])[:, chosen].view(-1, rows, values.shape[1])
    return torch.stack([banded.amin(1), banded.amax(1)], dim=2)


def _finite(values: torch.Tensor) -> torch.Tensor:
    return values.nan_to_num(0, 0, 0)


def summaries(values: torch.Tensor, pass_: Pass) -> torch.Tensor:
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


def merged(values: torch.Tensor, pass_: Pass) -> list[torch.Tensor]:
    by_block = values.reshape(pass_.rows, -1, pass_.block // SUMMARY_VALUES, SUMMARY_VALUES).transpose(0, 1)
    counts, least, greatest, means, squares = by_block.flatten(1, 2).unbind(2)
    exists, count, pivot = counts > 0, counts.sum(1), _finite(means[:, :1])
    gaps = torch.where(exists, means - pivot, 0)
    rest = (gaps * (counts / count[:, None])).sum(1, keepdim=True)
    variance = torch.where(exists, squares + counts * (gaps - rest).square(), 0).sum(1) / count
    # Adding zero makes -0 and 0 the same, so that the order of the values cannot show.
    least, greatest = torch.where(exists, least, torch.inf).amin(1), torch.where(exists, greatest, -torch.inf).amax(1)
    return [least + 0.0, greatest + 0.0, (pivot + rest)[:, 0], variance]


def fit(values: torch.Tensor, instruction: Instruction, pass_: Pass, memory: Memory) -> None:
    low, high = extents(values, pass_)
    least, most = LIMITS[instruction.dtype]
    asymmetric = len(instruction.operands) == 2
    span = high - low if asymmetric else torch.maximum(high, -low)
    levels = values.new_full((1, 1), most - least if asymmetric else most)
    scale = torch.where(span.isinf(), high / levels - low / levels, span / levels)
    scale = torch.where(span == 0, 1, scale.clamp(MIN_SCALE, LIMITS["float32"][1]))
    scale = torch.where(low.isfinite() & high.isfinite(), scale, torch.nan).float()
    scatter(scale, instruction.operands[0], pass_, memory)
    if asymmetric:
        scatter((least - low / scale).clamp(least, most).round(), instruction.operands[1], pass_, memory)


def searched_scales(values: torch.Tensor) -> torch.Tensor:
    sizes = values.abs().reshape(len(values), -1, SEARCH_BLOCK)
    peaks, most = sizes.amax(2, keepdim=True), values.new_full((1, 1), LIMITS["float4_e2m1fn"][1])
    first = narrow(peaks / most, "float8_e4m3fn").view(torch.uint8).int() & 0x7F
    best, least = torch.ones_like(peaks), torch.full_like(peaks, torch.inf)
    for step in SEARCH_STEPS:
        scale = values_of_codes("float8_e4m3fn", values.device)[(first + step).clamp(SCALE_CODES[0], SCALE_CODES[-1])]
        ratios = sizes * (torch.ones_like(scale) / scale)
        changes = ratios - rounded(ratios, "float4_e2m1fn") + SEARCH_MAGIC - SEARCH_MAGIC
        cost = changes.square().sum(2, keepdim=True) * (scale * scale)
        best, least = torch.where(cost < least, scale, best), torch.where(cost < least, cost, least)
    return best[:, :, 0]
