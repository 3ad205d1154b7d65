"""The ops that make embeddings smaller, and the one that finds their ranges."""

from typing import ClassVar, Literal, Self

from pydantic import model_validator

from quantwire_protocol.errors import ArgumentError
from quantwire_protocol.ops.base import Combine, FloatResult, Op
from quantwire_protocol.ops.fields import Axis, Length, TensorOrNumber
from quantwire_protocol.tensor import WHOLE, Shape


class TruncateDim(FloatResult):
    """The first `size` elements of the last axis, as Matryoshka embeddings allow."""

    op = "truncate_dim"
    example: ClassVar = {"x": [[1, 2, 3, 4]], "size": 2}

    size: Length

    def rows_together(self, rank: int) -> int | None:
        return 1 if rank > 1 else WHOLE


class Stats(Op):
    """The least value, the greatest, the mean and the biased variance, for each position along an axis."""

    op = "stats"
    example: ClassVar = {"x": [[1, 2], [3, 6]]}
    outputs: ClassVar = {"min": Combine.MIN, "max": Combine.MAX, "mean": Combine.MEAN, "variance": Combine.VARIANCE}

    axis: Axis = -1
    per_tensor: bool = False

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

    min: TensorOrNumber
    max: TensorOrNumber


class QuantizeRange(Range):
    """`clamp(floor((x - min) / step), 0, 255)`, less 128 for int8, as in sentence-transformers."""

    op = "quantize_range"
    example: ClassVar = {"x": [[-1, 0, 0.5, 2]], "min": -1, "max": 1}

    dtype: Literal["int8", "uint8"] = "int8"


class DequantizeRange(Range, FloatResult):
    """The middle of each code's bucket: `min + (code + 0.5) * step`."""

    op = "dequantize_range"
    example: ClassVar = {"x": {"dtype": "int8", "values": [[-128, 0, 127]]}, "min": -1, "max": 1}
    decodes = True


class Binarize(_AlongLastAxis):
    """One bit for `x > threshold`, eight to a uint8 along the last axis, the first in the top bit."""

    op = "binarize"
    example: ClassVar = {"x": [[1, -1, 0, 2, 3, -4, 5, 6, 7]]}
    tensor_arguments = ("threshold",)

    threshold: TensorOrNumber = 0

    def rows_together(self, rank: int) -> int | None:
        return 1 if rank > 1 else WHOLE
