"""The fused kernel: load a tile, apply a variant's steps (unrolled at compile time), store it.

It reads each byte once and writes each once. Where a row or block to reduce is wider than a tile, the program
loops over it first for each reduction, and those further reads come mostly from the L2 cache.
"""

import triton
import triton.language as tl

from quantwire_kernels.backends.gpu.casts import as_float, narrow, rint, widen
from quantwire_kernels.backends.gpu.division import divide
from quantwire_kernels.backends.gpu.memory import (
    BLOCK,
    ROWS,
    WIDTH,
    load_operand,
    load_source,
    number,
    place,
    pointer,
    store_operand,
    store_sink,
    tile_at,
    word,
)
from quantwire_kernels.backends.gpu.statistics import (
    SHRINK,
    extents,
    fit,
    merge_moments,
    moments,
    norm_factor,
    overflowed,
)


@triton.jit
def _padded_with_zeros(values: tl.tensor, tile: tl.tuple, STEP: tl.constexpr) -> tl.tensor:
    return values if STEP.sees_zero_padding else tl.where(tile[4], values, 0.0)


@triton.jit
def _finish_norm(
    sums: tl.tuple, shrink: tl.tensor, launch: tl.tuple, tile: tl.tuple, V: tl.constexpr, STEP: tl.constexpr
) -> tl.tuple:
    addresses, words = launch
    count = (word(words, WIDTH) * V.align).to(tl.float32)
    if STEP.operand_count == 2:
        store_operand(tl.div_rn(sums[0] + sums[1], shrink), addresses, words, tile, STEP.first, 0)
        variance = tl.div_rn(tl.div_rn(tl.div_rn(sums[2], count), shrink), shrink)
        store_operand(variance, addresses, words, tile, STEP.second, 0)
    return sums[0], sums[1], norm_factor(sums[2], count, number(words, STEP.word), shrink, STEP.kind), shrink


@triton.jit
def _finish_range(extent: tl.tuple, launch: tl.tuple, tile: tl.tuple, STEP: tl.constexpr) -> tl.tuple:
    addresses, words = launch
    if STEP.kind == "range":
        fitted = -as_float(extent[0]), as_float(extent[1])
        store_operand(fitted[1], addresses, words, tile, STEP.first, 1)
    else:
        fitted = fit(extent, STEP.format, STEP.is_symmetric)
        if not STEP.is_symmetric:
            store_operand(fitted[1], addresses, words, tile, STEP.second, 0)
    store_operand(fitted[0], addresses, words, tile, STEP.first, 0)
    return fitted


@triton.jit
def _normalize(
    values: tl.tensor, norm: tl.tuple, launch: tl.tuple, tile: tl.tuple, V: tl.constexpr, STEP: tl.constexpr
) -> tl.tensor:
    if V.loops:
        values *= norm[3]
    else:
        count = (word(launch[1], WIDTH) * V.align).to(tl.float32)
        values = _padded_with_zeros(values, tile, STEP)
        sums = moments(values, tile[4], count, STEP.kind)
        shrink = tl.where(overflowed(sums[2]), SHRINK, 1.0)
        if tl.min(shrink) != 1:
            values *= shrink
            sums = moments(values, tile[4], count, STEP.kind)
        norm = _finish_norm(sums, shrink, launch, tile, V, STEP)
    if STEP.kind == "center":
        values = values - norm[0] - norm[1]
    return divide(values, norm[2], V) if STEP.kind == "l2" else values * norm[2]


@triton.jit
def _arithmetic(
    values: tl.tensor, fitted: tl.tuple, launch: tl.tuple, tile: tl.tuple, V: tl.constexpr, STEP: tl.constexpr
) -> tl.tensor:
    if STEP.operand_count == 0:
        operand = number(launch[1], STEP.word)
    elif STEP.first.fitted >= 0:
        operand = fitted[STEP.first.fitted]
    else:
        operand = load_operand(launch[0], launch[1], tile, V, STEP.first)
    if STEP.kind == "add":
        values += operand
    elif STEP.kind == "sub":
        values -= operand
    elif STEP.kind == "mul":
        values *= operand
    elif STEP.is_by_element:
        values = tl.div_rn(values, operand)
    else:
        values = divide(values, operand, V)
    return values


@triton.jit
def _step(
    values: tl.tensor,
    norm: tl.tuple,
    fitted: tl.tuple,
    launch: tl.tuple,
    tile: tl.tuple,
    V: tl.constexpr,
    STEP: tl.constexpr,
) -> tl.tuple:
    if STEP.is_norm:
        values = _normalize(values, norm, launch, tile, V, STEP)
    elif STEP.is_range:
        if not V.loops:
            fitted = _finish_range(
                extents(_padded_with_zeros(values, tile, STEP), STEP.is_symmetric), launch, tile, STEP
            )
    elif STEP.kind == "rint":
        values = rint(values)
    elif STEP.kind == "cast":
        values = widen(narrow(values, STEP.format), STEP.format)
    elif STEP.kind == "check":
        if ~(tl.sum(tl.abs(values)) >= 0):  # Rare, so only now is padding told from data.
            found = (values != values) & tile[4] & (tile[0] < word(launch[1], ROWS))
            status = pointer(launch[0], STEP.first.address, STEP.first.format)
            tl.store(status, 1, tl.max(found.to(tl.int32)) != 0)
    else:
        values = _arithmetic(values, fitted, launch, tile, V, STEP)
    return values, fitted


@triton.jit
def _evaluate(
    norm: tl.tuple, fitted: tl.tuple, launch: tl.tuple, tile: tl.tuple, V: tl.constexpr, STOP: tl.constexpr
) -> tl.tensor:
    """The tile after the steps before `STOP`."""
    HINT: tl.constexpr = "" if not V.loops else "evict_first" if V.step_count == STOP else "evict_last"
    values = load_source(launch[0], launch[1], tile, V, HINT)
    for index in tl.static_range(STOP):
        values, fitted = _step(values, norm, fitted, launch, tile, V, V.steps[index])
    return values


@triton.jit
def _loop_moments(
    shrink: tl.tensor, launch: tl.tuple, origin: tl.tuple, V: tl.constexpr, INDEX: tl.constexpr
) -> tl.tuple:
    STEP: tl.constexpr = V.steps[INDEX]
    nothing = tl.zeros([V.rows, 1, 1], tl.float32)
    sums = nothing, nothing, nothing
    start, width = tl.cast(0, tl.int64), word(launch[1], WIDTH) * V.align
    while start < width:
        tile = tile_at(launch[1], origin[0], origin[1], start, V)
        count = tl.minimum(width - start, V.columns).to(tl.float32)
        values = _padded_with_zeros(_evaluate(sums, sums, launch, tile, V, INDEX), tile, STEP) * shrink
        sums = merge_moments(sums, start.to(tl.float32), moments(values, tile[4], count, STEP.kind), count)
        start += V.columns
    return sums


@triton.jit
def _loop_reduction(
    norm: tl.tuple, fitted: tl.tuple, launch: tl.tuple, origin: tl.tuple, V: tl.constexpr, INDEX: tl.constexpr
) -> tl.tuple:
    STEP: tl.constexpr = V.steps[INDEX]
    if STEP.is_norm:
        sums = _loop_moments(norm[3], launch, origin, V, INDEX)
        shrink = tl.where(overflowed(sums[2]), SHRINK, 1.0)
        if tl.min(shrink) != 1:
            sums = _loop_moments(shrink, launch, origin, V, INDEX)
        norm = _finish_norm(sums, shrink, launch, origin, V, STEP)
    elif STEP.is_range:
        below = tl.zeros([V.rows, V.blocks, 1], tl.int32)
        above = below
        start = tl.cast(0, tl.int64)
        while start < _block_width(launch[1], V):
            tile = tile_at(launch[1], origin[0], origin[1], start, V)
            values = _evaluate(norm, fitted, launch, tile, V, INDEX)
            extent = extents(_padded_with_zeros(values, tile, STEP), STEP.is_symmetric)
            below, above = tl.maximum(below, extent[0]), tl.maximum(above, extent[1])
            start += V.columns
        fitted = _finish_range((below, above), launch, origin, STEP)
    return norm, fitted


@triton.jit
def _block_width(words: tl.tuple, V: tl.constexpr) -> tl.tensor:
    return word(words, BLOCK) * V.align


@triton.jit
def _emit(norm: tl.tuple, fitted: tl.tuple, launch: tl.tuple, tile: tl.tuple, V: tl.constexpr) -> None:
    values = _evaluate(norm, fitted, launch, tile, V, V.step_count)
    if V.has_sink:
        store_sink(values, launch[0], launch[1], tile, V)


@triton.jit
def fused(addresses, words, V: tl.constexpr) -> None:  # type: ignore[no-untyped-def]
    launch = addresses, words
    row, block, start = place(words, V)
    one = tl.full([V.rows, 1, 1], 1.0, tl.float32)
    norm, fitted = (one, one, one, one), (one, one)
    if V.loops:
        for index in tl.static_range(V.step_count):
            norm, fitted = _loop_reduction(norm, fitted, launch, (row, block), V, index)
        if V.has_sink:
            while start < _block_width(words, V):
                _emit(norm, fitted, launch, tile_at(words, row, block, start, V), V)
                start += V.columns
    else:
        _emit(norm, fitted, launch, tile_at(words, row, block, start, V), V)
