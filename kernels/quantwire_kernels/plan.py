"""A plan: all that a back end is told about a call.

A pass sees its tensor as `rows` by `width`. It widens each element of `source` to the `work` type, applies
`code`, and narrows the result into `sink`. The primitives are:

    add, sub, mul, div  by the operand, or by `number` if there is none
    rint                round to the nearest integer, ties to even
    cast                round to `dtype`, saturating if it is a quantized type; NaN becomes 0 where it has no code
    check               set the plan's status word if any element is NaN
    center, rms, l2     normalise each row, with `number` as epsilon; center may store mean and variance
    fit                 store the scale (and zero point, given a second operand) that fits each block to `dtype`
    range               store each block's least and greatest value side by side, counting zero among them
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np

from quantwire_protocol.dtypes import byte_size
from quantwire_protocol.errors import ArgumentError
from quantwire_protocol.tensor import Bytes, Spec, Tensor, Tensors

OUTPUTS, SCRATCH, FIRST_INPUT = 0, 1, 2
ARITHMETIC = ("add", "sub", "mul", "div")
NORMS = ("center", "rms", "l2")
BLOCK_REDUCTIONS = ("fit", "range")

TILE_WIDTH = 16384
"""The widest row that a back end must be able to hold whole, with several norms or with blocks inside it."""
MIN_SCALE = float(np.finfo(np.float32).smallest_normal)
"""The least scale that `fit` gives: a subnormal one is too coarse to keep values from saturating."""
SHRINK = 2.0**-80
"""A row whose float32 sums overflow is normalised again at this scale."""


class Buffer(NamedTuple):
    space: int
    """OUTPUTS, SCRATCH, or FIRST_INPUT plus the input's position."""
    offset: int
    dtype: str
    length: int

    @property
    def stop(self) -> int:
        return self.offset + byte_size(self.dtype, self.length)


class Term(NamedTuple):
    """Adds `row // inner % size // block * stride` to an index; a size of 0 means no wrapping."""

    inner: int
    size: int
    block: int
    stride: int


class Access(NamedTuple):
    """An operand's index: the row's terms, plus `stride` for each block or element along the row."""

    buffer: Buffer
    terms: tuple[Term, ...]
    per: Literal["row", "block", "element"]
    stride: int = 1


class Instruction(NamedTuple):
    kind: str
    operands: tuple[Access, ...] = ()
    number: float = 0
    dtype: str = ""


class Pass(NamedTuple):
    source: Buffer
    code: tuple[Instruction, ...]
    sink: Buffer | None
    work: str
    rows: int
    width: int
    block: int
    """Equal to `width` unless the code works in blocks. A row's last block may be short."""
    flat: bool
    """One row that stands for a whole tensor, so its width changes with the caller's row count."""


class Check(NamedTuple):
    """A rule on an input's values, which its dtype and shape cannot settle."""

    path: str
    spec: Spec
    rule: Callable[[str, Any, str], object]
    dtype: str
    name: str
    """The input, as a message names it."""

    def verify(self, data: Bytes) -> None:
        self.rule(self.name, Tensor(*self.spec, data).to_numpy(), self.dtype)


@dataclass(frozen=True, slots=True)
class Plan:
    inputs: tuple[str, ...]
    outputs: tuple[tuple[str, Spec, slice], ...]
    """Each output's name, and its place in the one block that a back end returns."""
    output_bytes: int
    scratch_bytes: int
    zeroed: tuple[Buffer, ...]
    """Cleared before the first pass."""
    passes: tuple[Pass, ...]
    checks: tuple[Check, ...]
    status: Buffer | None

    def results(self, block: Bytes) -> Tensors:
        if self.status and block[self.status.offset]:
            raise ArgumentError(
                "x holds NaN, which has no integer or 4-bit float code; replace it first, or quantize to an 8-bit float"
            )
        return {name: Tensor(spec[0], spec[1], block[place]) for name, spec, place in self.outputs}
