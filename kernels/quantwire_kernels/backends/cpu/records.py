"""The form in which the compiled kernels are given a pass: a head, and then records."""

from enum import IntEnum, auto
from typing import Any

import numpy as np

from quantwire_kernels.plan import RowTerm

_MAX_TERMS = 8


class Kind(IntEnum):
    """Which kernel runs a pass."""

    FLOAT32 = auto()
    WIDE = auto()
    SUMMARIZE = auto()
    MERGE = auto()
    GATHER = auto()


class Step(IntEnum):
    """In a wide pass, a record's opcode."""

    SCALE_INTEGERS = auto()
    ADD = auto()
    SUB = auto()
    MUL = auto()
    DIV = auto()
    RINT = auto()
    FLOOR = auto()
    FLAG_NAN = auto()
    CENTER = auto()
    RMS = auto()
    L2 = auto()
    FIT = auto()


class Place(IntEnum):
    """What a record's address is."""

    SOURCE = auto()
    """It moves along with the elements, as do SINK and HELD."""
    SINK = auto()
    HELD = auto()
    STAGING = auto()
    SPARE = auto()
    NUMBER = auto()
    FIXED = auto()
    PER_ROW = auto()
    PER_BLOCK = auto()
    PER_ELEMENT = auto()


def _layout(integers: str, *others: Any) -> np.dtype[Any]:
    return np.dtype([*((name, np.int64) for name in integers.split()), *others], align=True)


HEAD = _layout(
    "kind band_rows tile_rows tile_width piece records buffers groups source_bits sink_bits source_space sink_space "
    "staging_at stats_at spare_at held_at operands_at gathered_at slots_at laid_out_at workspace_bytes "
    "rows width block band_period pitch tiles tiles_per_share odd_nibble prefetches streams"
)
"""From `rows` on, the kernel fills it in for each call."""
RECORD = _layout(
    "opcode number_opcode place space offset bits stride row_stride term_count buffer segment_length reduction number",
    ("terms", np.int64, (_MAX_TERMS, len(RowTerm._fields))),
    ("least", np.float32),
    ("most", np.float32),
)
"""`row_stride` is set where the terms come to `row * row_stride`. `number_opcode` serves where one value does.

`number` counts back from the end of a launch's words, where the plan's numbers lie in reverse.
"""
