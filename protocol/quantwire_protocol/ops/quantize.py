"""The ops that work with scales and zero points."""

from typing import Annotated, ClassVar, Self

from pydantic import model_validator

from quantwire_protocol.dtypes import MINIFLOATS, DType, Quantized, is_unsigned
from quantwire_protocol.errors import ArgumentError, show
from quantwire_protocol.ops.base import FloatResult, Op, by_rows
from quantwire_protocol.ops.fields import Axis, BlockSize, TensorOrNumber, about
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

    scale: Annotated[TensorOrNumber, about("The size of one step: a number, 1-D along axis, or of the rank of x.")]
    zero_point: Annotated[
        TensorOrNumber | None, about("The code that stands for zero, in any form that scale may have.")
    ] = None
    axis: Annotated[Axis | None, about("Where a 1-D scale, or the blocks, run.")] = None
    block_size: Annotated[
        BlockSize | None, about("Elements that share a scale along axis, or a list for the trailing axes.")
    ] = None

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
    takes = "Floats or int32."
    positional = ("scale", "zero_point")
    example: ClassVar = {"x": [[0.25, 0.75, 1.25, 1.75]], "scale": 0.5}

    dtype: Annotated[
        Quantized | None, about("The dtype of y: that of a zero_point tensor if left out, or else int8.")
    ] = None


class DequantizeLinear(Linear, FloatResult):
    """`(x - zero_point) * scale`: ONNX DequantizeLinear."""

    op = "dequantize_linear"
    takes = "Integers of 4, 8 or 16 bits, int32 or narrow floats."
    positional = ("scale", "zero_point")
    example: ClassVar = {"x": {"dtype": "uint8", "values": [[0, 128, 255]]}, "scale": 0.5, "zero_point": 128}
    decodes = True

    scale_dtype: Annotated[
        DType | None, about("What scale holds if it is raw storage, such as float8_e8m0fnu in uint8.")
    ] = None


class DynamicQuantize(Op):
    """Finds a scale for each row, each block or the whole tensor, then quantizes."""

    op = "dynamic_quantize"
    takes = "Floats or int32."
    positional = ("dtype",)
    example: ClassVar = {"x": [[-1, 0.5, 2], [10, 20, 127]]}
    outputs = by_rows(MAIN_OUTPUT, "scale", "zero_point")

    dtype: Annotated[Quantized, about("The dtype of y.")] = "int8"
    block_size: Annotated[
        BlockSize | None, about("Elements of a row that share a scale, or a list for the trailing axes.")
    ] = None
    per_tensor: Annotated[bool, about("Whether one scale serves all of x.")] = False
    symmetric: Annotated[bool | None, about("If false, as for unsigned dtypes, it finds a zero_point too.")] = None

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
