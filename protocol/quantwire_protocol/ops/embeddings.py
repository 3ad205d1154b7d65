"""The ops that make embeddings smaller, and the one that finds their ranges."""

from typing import Annotated, ClassVar, Literal, Self

from pydantic import model_validator

from quantwire_protocol.errors import ArgumentError
from quantwire_protocol.ops.base import Combine, FloatResult, Op
from quantwire_protocol.ops.fields import Axis, Length, TensorOrNumber, about
from quantwire_protocol.tensor import WHOLE, Shape


class TruncateDim(FloatResult):
    """The first `size` elements of the last axis, as Matryoshka embeddings allow."""

    op = "truncate_dim"
    takes = "Any dtype; float8_e5m2 needs out_dtype."
    positional = ("size",)
    example: ClassVar = {"x": [[1, 2, 3, 4]], "size": 2}

    size: Annotated[Length, about("How much of the last axis to keep.")]

    def rows_together(self, rank: int) -> int | None:
        return 1 if rank > 1 else WHOLE


class Stats(Op):
    """The least value, the greatest, the mean and the biased variance, for each position along an axis."""

    op = "stats"
    takes = "Floats, integers or narrow floats."
    positional = ("axis",)
    example: ClassVar = {"x": [[1, 2], [3, 6]]}
    outputs: ClassVar = {"min": Combine.MIN, "max": Combine.MAX, "mean": Combine.MEAN, "variance": Combine.VARIANCE}

    axis: Annotated[Axis, about("The axis that is kept.")] = -1
    per_tensor: Annotated[bool, about("Whether to reduce over all of x.")] = False

    @model_validator(mode="after")
    def _refuse_conflicts(self) -> Self:
        if self.per_tensor and self.axis != -1:
            raise ArgumentError("per_tensor conflicts with axis; give one of them")
        return self

    def rows_together(self, rank: int) -> int | None:
        return 1 if self.per_tensor or self.axis not in (0, -rank) else WHOLE


class _AlongLastAxis(Op):
    def follows_rows(self, shape: Shape, rank: int) -> bool:
        return rank == 1 and shape[0] != 1


class Range(_AlongLastAxis):
    """What the two range ops share."""

    tensor_arguments = ("min", "max")

    min: Annotated[TensorOrNumber, about("The low end of the range: a number, or 1-D along the last axis.")]
    max: Annotated[TensorOrNumber, about("The high end, likewise.")]


class QuantizeRange(Range):
    """`clamp(floor((x - min) / step), 0, 255)`, less 128 for int8, as in sentence-transformers."""

    op = "quantize_range"
    takes = "Floats."
    positional = ("min", "max", "dtype")
    example: ClassVar = {"x": [[-1, 0, 0.5, 2]], "min": -1, "max": 1}

    dtype: Annotated[Literal["int8", "uint8"], about("The dtype of y.")] = "int8"


class DequantizeRange(Range, FloatResult):
    """The middle of each code's bucket: `min + (code + 0.5) * step`."""

    op = "dequantize_range"
    takes = "int8 or uint8."
    positional = ("min", "max")
    example: ClassVar = {"x": {"dtype": "int8", "values": [[-128, 0, 127]]}, "min": -1, "max": 1}
    decodes = True


class Binarize(_AlongLastAxis):
    """One bit for `x > threshold`, eight to a uint8 along the last axis, the first in the top bit."""

    op = "binarize"
    takes = "Floats, integers or narrow floats."
    positional = ("threshold",)
    example: ClassVar = {"x": [[1, -1, 0, 2, 3, -4, 5, 6, 7]]}
    tensor_arguments = ("threshold",)

    threshold: Annotated[TensorOrNumber, about("A number, or 1-D along the last axis.")] = 0

    def rows_together(self, rank: int) -> int | None:
        return 1 if rank > 1 else WHOLE
