"""The fused kernel: load a tile, apply a variant's instructions (unrolled at compile time), store it.

It reads each byte once and writes each once. Where a row or block to reduce is wider than a tile, the program
loops over it first for each reduction, and those further reads come mostly from the L2 cache.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from quantwire_kernels.backends.gpu.casts import as_bits, as_float, narrow, rint, widen
from quantwire_kernels.backends.gpu.columns import column_bounds
from quantwire_kernels.backends.gpu.division import divide
from quantwire_kernels.backends.gpu.gather import gather
from quantwire_kernels.backends.gpu.memory import (
    BLOCK,
    ROWS,
    WIDTH,
    Launch,
    Origin,
    Tile,
    load_operand,
    load_source,
    number,
    origin_of,
    pointer,
    store_operand,
    store_signs,
    store_sink,
    tile_at,
    word,
)
from quantwire_kernels.backends.gpu.search import best_scales
from quantwire_kernels.backends.gpu.statistics import (
    Extent,
    Fitted,
    Moments,
    extents,
    fit,
    merge_moments,
    moments,
    norm_factor,
    safe_scale,
)
from quantwire_kernels.backends.gpu.summaries import summarize


class Norm(NamedTuple):
    """A row is normalised as `(values * scale - pivot - rest) * factor`."""

    scale: tl.tensor
    pivot: tl.tensor
    rest: tl.tensor
    factor: tl.tensor


@triton.jit
def _padded_with_zeros(values: tl.tensor, tile: Tile, CODE: tl.constexpr) -> tl.tensor:
    return values if CODE.sees_zero_padding else tl.where(tile.live, values, 0.0)


@triton.jit
def _finish_norm(
    sums: Moments, scale: tl.tensor, launch: Launch, place: Origin | Tile, V: tl.constexpr, CODE: tl.constexpr
) -> Norm:
    count = (word(launch, WIDTH) * V.align).to(tl.float32)
    if CODE.operand_count == 2:
        store_operand(tl.div_rn(sums.pivot + sums.rest, scale), launch, place, CODE.first, 0)
        variance = tl.div_rn(tl.div_rn(tl.div_rn(sums.squares, count), scale), scale)
        store_operand(variance, launch, place, CODE.second, 0)
    factor = norm_factor(sums.squares, count, number(launch, CODE.number_word), scale, CODE.primitive)
    return Norm(scale, sums.pivot, sums.rest, factor)


@triton.jit
def _finish_blocks(extent: Extent, fitted: Fitted, launch: Launch, place: Origin | Tile, CODE: tl.constexpr) -> Fitted:
    if CODE.primitive == "extent":
        store_operand(-as_float(extent.below), launch, place, CODE.first, 0)
        store_operand(as_float(extent.above), launch, place, CODE.last, 2 - CODE.operand_count)
    else:
        tl.static_assert(CODE.primitive == "fit")
        fitted = fit(extent, CODE.format, CODE.is_symmetric)
        store_operand(fitted.scale, launch, place, CODE.first, 0)
        if not CODE.is_symmetric:
            store_operand(fitted.zero_point, launch, place, CODE.second, 0)
    return fitted


@triton.jit
def _normalize(
    values: tl.tensor, norm: Norm, launch: Launch, tile: Tile, V: tl.constexpr, CODE: tl.constexpr
) -> tl.tensor:
    if V.loops:
        values *= norm.scale
    else:
        count = (word(launch, WIDTH) * V.align).to(tl.float32)
        values = _padded_with_zeros(values, tile, CODE)
        sums = moments(values, tile.live, count, CODE.primitive)
        scale = safe_scale(sums, number(launch, CODE.number_word), CODE.primitive)
        if tl.max(tl.abs(scale - 1)) != 0:
            values *= scale
            sums = moments(values, tile.live, count, CODE.primitive)
        norm = _finish_norm(sums, scale, launch, tile, V, CODE)
    if CODE.primitive == "center":
        values = (values - norm.pivot - norm.rest) * norm.factor
    elif CODE.primitive == "rms":
        values *= norm.factor
    else:
        tl.static_assert(CODE.primitive == "l2")
        values = divide(values, norm.factor, V)
    return values


@triton.jit
def _arithmetic(
    values: tl.tensor, fitted: Fitted, launch: Launch, tile: Tile, V: tl.constexpr, CODE: tl.constexpr
) -> tl.tensor:
    if CODE.operand_count == 0:
        operand = number(launch, CODE.number_word)
    elif CODE.first.at_hand == "scale":
        operand = fitted.scale
    elif CODE.first.at_hand == "zero_point":
        operand = fitted.zero_point
    else:
        operand = load_operand(launch, tile, V, CODE.first)
    if CODE.primitive == "add":
        values += operand
    elif CODE.primitive == "sub":
        values -= operand
    elif CODE.primitive == "mul":
        values *= operand
    elif CODE.primitive == "maximum":
        values = tl.maximum(values, operand)
    elif CODE.primitive == "copysign":
        values = as_float(as_bits(values) & 0x7FFFFFFF | as_bits(operand) & -0x80000000)
    else:
        tl.static_assert(CODE.primitive == "div", "the kernel lacks this primitive")
        if CODE.is_by_element:
            values = tl.div_rn(values, operand)
        else:
            values = divide(values, operand, V)
    return values


@triton.jit
def _apply(
    values: tl.tensor, norm: Norm, fitted: Fitted, launch: Launch, tile: Tile, V: tl.constexpr, CODE: tl.constexpr
) -> tl.tuple:
    """One instruction. Returns the values, and what has been fitted so far."""
    if CODE.is_norm:
        values = _normalize(values, norm, launch, tile, V, CODE)
    elif CODE.primitive == "search":
        store_operand(best_scales(values), launch, tile, CODE.first, 0)
    elif CODE.reduces_blocks:
        if not V.loops:
            extent = extents(_padded_with_zeros(values, tile, CODE), CODE.is_symmetric)
            fitted = _finish_blocks(extent, fitted, launch, tile, CODE)
    elif CODE.primitive == "rint":
        values = rint(values)
    elif CODE.primitive == "floor":
        nearest = rint(values)
        values = tl.where(nearest > values, nearest - 1, nearest)
    elif CODE.primitive == "one_for_zero":
        values = tl.where(values == 0, 1.0, values)
    elif CODE.primitive == "pack_signs":
        tl.static_assert(V.packs)  # The store does it.
    elif CODE.primitive == "cast":
        values = widen(narrow(values, CODE.format), CODE.format)
    elif CODE.primitive == "lookup":
        table = pointer(launch, CODE.first.address, CODE.first.format)
        values = widen(tl.load(table + values.to(tl.int32).to(tl.int64)), CODE.first.format)
    elif CODE.primitive == "flag_nan":
        if ~(tl.sum(tl.abs(values)) >= 0):  # Rare, so only now is padding told from data.
            found = (values != values) & tile.live & (tile.row < word(launch, ROWS))
            status = pointer(launch, CODE.first.address, CODE.first.format)
            tl.store(status, 1, tl.max(found.to(tl.int32)) != 0)
    else:
        values = _arithmetic(values, fitted, launch, tile, V, CODE)
    return values, fitted


@triton.jit
def _evaluate(norm: Norm, fitted: Fitted, launch: Launch, tile: Tile, V: tl.constexpr, STOP: tl.constexpr) -> tl.tensor:
    """The tile after the instructions before `STOP`."""
    HINT: tl.constexpr = "" if not V.loops else "evict_first" if V.code_length == STOP else "evict_last"
    values = load_source(launch, tile, V, HINT)
    for index in tl.static_range(STOP):
        values, fitted = _apply(values, norm, fitted, launch, tile, V, V.code[index])
    return values


@triton.jit
def _loop_moments(
    scale: tl.tensor, norm: Norm, fitted: Fitted, launch: Launch, origin: Origin, V: tl.constexpr, INDEX: tl.constexpr
) -> Moments:
    CODE: tl.constexpr = V.code[INDEX]
    nothing = tl.zeros([V.rows, 1, 1], tl.float32)
    sums = Moments(nothing, nothing, nothing)
    start, width = tl.cast(0, tl.int64), word(launch, WIDTH) * V.align
    while start < width:
        tile = tile_at(launch, origin.row, origin.block, start, V)
        count = tl.minimum(width - start, V.columns).to(tl.float32)
        values = _padded_with_zeros(_evaluate(norm, fitted, launch, tile, V, INDEX), tile, CODE) * scale
        sums = merge_moments(sums, start.to(tl.float32), moments(values, tile.live, count, CODE.primitive), count)
        start += V.columns
    return sums


@triton.jit
def _loop_reduction(
    norm: Norm, fitted: Fitted, launch: Launch, origin: Origin, V: tl.constexpr, INDEX: tl.constexpr
) -> tl.tuple:
    CODE: tl.constexpr = V.code[INDEX]
    if CODE.is_norm:
        sums = _loop_moments(norm.scale, norm, fitted, launch, origin, V, INDEX)
        scale = safe_scale(sums, number(launch, CODE.number_word), CODE.primitive)
        if tl.max(tl.abs(scale - 1)) != 0:
            sums = _loop_moments(scale, norm, fitted, launch, origin, V, INDEX)
        norm = _finish_norm(sums, scale, launch, origin, V, CODE)
    elif CODE.reduces_blocks:
        below = tl.zeros([V.rows, V.blocks, 1], tl.int32)
        above = below
        start = tl.cast(0, tl.int64)
        while start < _block_width(launch, V):
            tile = tile_at(launch, origin.row, origin.block, start, V)
            values = _evaluate(norm, fitted, launch, tile, V, INDEX)
            extent = extents(_padded_with_zeros(values, tile, CODE), CODE.is_symmetric)
            below, above = tl.maximum(below, extent.below), tl.maximum(above, extent.above)
            start += V.columns
        fitted = _finish_blocks(Extent(below, above), fitted, launch, origin, CODE)
    return norm, fitted


@triton.jit
def _block_width(launch: Launch, V: tl.constexpr) -> tl.tensor:
    return tl.minimum(word(launch, BLOCK), word(launch, WIDTH)) * V.align


@triton.jit
def _emit(norm: Norm, fitted: Fitted, launch: Launch, origin: Origin, start: tl.tensor, V: tl.constexpr) -> None:
    tile = tile_at(launch, origin.row, origin.block, start, V)
    values = _evaluate(norm, fitted, launch, tile, V, V.code_length)
    if V.packs:
        store_signs(values, launch, tile, V)
    elif V.has_sink:
        store_sink(values, launch, tile, V)


@triton.jit
def _along_rows(origin: Origin, launch: Launch, V: tl.constexpr) -> None:
    one, start = tl.full([V.rows, 1, 1], 1.0, tl.float32), origin.start
    norm, fitted = Norm(one, one, one, one), Fitted(one, one)
    if V.loops:
        for index in tl.static_range(V.code_length):
            norm, fitted = _loop_reduction(norm, fitted, launch, origin, V, index)
        if V.has_sink:
            while start < _block_width(launch, V):
                _emit(norm, fitted, launch, origin, start, V)
                start += V.columns
    else:
        _emit(norm, fitted, launch, origin, start, V)


@triton.jit
def fused(addresses, words, first_program, V: tl.constexpr) -> None:  # type: ignore[no-untyped-def]
    launch, program = Launch(addresses, words), tl.program_id(0) + first_program
    if V.summarizes:
        summarize(program, launch, V, V.code[0].first)
    elif V.gathers:
        gather(origin_of(program, launch, V), launch, V, V.code[0])
    elif V.banded:
        column_bounds(program, launch, V, V.code[0].first)
    else:
        _along_rows(origin_of(program, launch, V), launch, V)
