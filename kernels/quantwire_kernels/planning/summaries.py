"""The two passes that give statistics: one summarises bands of x, and a small one merges those summaries."""

from quantwire_kernels.plan import (
    SUMMARIZED_DTYPES,
    SUMMARY_VALUES,
    Access,
    Bands,
    Buffer,
    Instruction,
    Pass,
    Primitive,
    next_power_of_two,
)
from quantwire_kernels.planning.traced import Traced
from quantwire_kernels.sizes import DependsOnRowsError, RowSize, Size, blocks_in
from quantwire_protocol.dtypes import BITS

_BAND_ROWS = 512
_LANES = 256
"""Short rows are put side by side until they are this wide."""
_LEAST_BAND_ROWS = 64


def summarize(x: Traced, outer: Size, positions: Size, inner: int, results: list[Buffer]) -> None:
    """Sees x as [outer, positions, inner], and reduces over the first and the last."""
    source = x.materialize()
    if isinstance(positions, RowSize):
        raise DependsOnRowsError
    if source.dtype not in SUMMARIZED_DTYPES:
        wider = x.builder.allocate("float64" if BITS[source.dtype] >= 32 else "float32", x.size)
        x = Traced(x.builder, source, (x.size,), wider.dtype)
        x.store(source := wider)
    if by_columns := inner == 1 or outer >= inner:  # All of x is one period, and each column has one position.
        side_by_side = max(_LANES // (positions * inner), 1)
        periods, period, width = 1, x.size, side_by_side * positions * inner
    else:  # Each run of `inner` elements is a period.
        periods, period, width = (
            outer * positions,
            inner,
            min(next_power_of_two(blocks_in(inner, _LEAST_BAND_ROWS)), _LANES),
        )
    bands = Bands(_BAND_ROWS, blocks_in(period, width))
    summaries = x.builder.allocate("float64", periods * bands.per_period * width * SUMMARY_VALUES)
    code = (Instruction(Primitive.SUMMARIZE, (Access(summaries),)),)
    work, rows = "float64" if source.dtype == "float64" else "float32", periods * bands.period
    x.builder.passes.append(Pass(source, code, None, work, rows, width, width, bands=bands, pitch=period))

    if by_columns:
        rows, block = bands.per_period * side_by_side, inner * SUMMARY_VALUES
    else:
        rows, block = outer, bands.per_period * width * SUMMARY_VALUES
    code = (Instruction(Primitive.MERGE, tuple(map(Access, results))),)
    x.builder.passes.append(Pass(summaries, code, None, "float64", rows, positions * block, block))
