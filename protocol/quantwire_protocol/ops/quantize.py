"""The ops that work with scales and zero points."""

from typing import ClassVar, Self

from pydantic import model_validator

from quantwire_protocol.dtypes import MINIFLOATS, DType, Quantized, is_unsigned
from quantwire_protocol.errors import ArgumentError, show
from quantwire_protocol.ops.base import FloatResult, Op, by_rows
from quantwire_protocol.ops.fields import Axis, BlockSize, TensorOrNumber
from quantwire_protocol.tensor import MAIN_OUTPUT, WHOLE, Blocks, Shape


def blocks_by_axis(block_size: int | Shape | None, axis: int, rank: int) -> Blocks:
    """A `block_size` argument as one size for each axis."""
    if not isinstance(block_size, tuple):
        return tuple(block_size if index in (axis, axis + rank) else 1 for index in range(rank))
    if len(block_size) > rank:
        raise ArgumentError(f"block_size {show(list(block_size))} has more axes than x, of rank {rank}")
    return (1,) * (rank - len(block_size)) + block_size


class Linear(Op):
    """What the two ONNX ops share: where a scale and a zero point apply."""

    tensor_arguments = ("scale", "zero_point")

    scale: TensorOrNumber
    zero_point: TensorOrNumber | None = None
    axis: Axis | None = None
    block_size: BlockSize | None = None

    @model_validator(mode="after")
    def _one_way_to_block(self) -> Self:
        if isinstance(self.block_size, tuple) and self.axis is not None:
            raise ArgumentError("axis conflicts with a block_size list, which covers the trailing axes")
        return self

    def blocks(self, rank: int) -> Blocks:
        return blocks_by_axis(self.block_size or 1, -1 if self.axis is None else self.axis, rank)

    def rows_together(self, rank: int) -> int | None:
        return self.blocks(rank)[0]

    def follows_rows(self, shape: Shape, rank: int) -> bool:
        along_rows = len(shape) == rank or (len(shape) == 1 and self.axis in (0, -rank))
        return along_rows and shape[0] != 1


class QuantizeLinear(Linear):
    """`saturate(round(x / scale) + zero_point)`: ONNX QuantizeLinear."""

    op = "quantize_linear"
    example: ClassVar = {"x": [[0.25, 0.75, 1.25, 1.75]], "scale": 0.5}

    dtype: Quantized | None = None


class DequantizeLinear(Linear, FloatResult):
    """`(x - zero_point) * scale`: ONNX DequantizeLinear."""

    op = "dequantize_linear"
    example: ClassVar = {"x": {"dtype": "uint8", "values": [[0, 128, 255]]}, "scale": 0.5, "zero_point": 128}
    decodes = True

    scale_dtype: DType | None = None


class DynamicQuantize(Op):
    """Finds a scale for each row, each block or the whole tensor, then quantizes."""

    op = "dynamic_quantize"
    example: ClassVar = {"x": [[-1, 0.5, 2], [10, 20, 127]]}
    outputs = by_rows(MAIN_OUTPUT, "scale", "zero_point")

    dtype: Quantized = "int8"
    block_size: BlockSize | None = None
    per_tensor: bool = False
    symmetric: bool | None = None

    @model_validator(mode="after")
    def _refuse_conflicts(self) -> Self:
        if self.per_tensor and self.block_size is not None:
            raise ArgumentError("per_tensor conflicts with block_size; give one of them")
        if self.symmetric and is_unsigned(self.dtype):
            raise ArgumentError(
                f"symmetric quantization to {self.dtype} would lose every negative value; "
                "use a signed dtype or symmetric=false"
            )
        if self.symmetric is False and self.dtype in MINIFLOATS:
            raise ArgumentError(f"{self.dtype} has no zero point; use an integer dtype or symmetric=true")
        return self

    def blocks(self, rank: int) -> Blocks:
        if self.per_tensor:
            return (WHOLE,) * rank
        return blocks_by_axis(WHOLE if self.block_size is None else self.block_size, -1, rank)

    def rows_together(self, rank: int) -> int | None:
        return self.blocks(rank)[0]
