"""The ops that take a Linear layer's weight into and out of the formats of checkpoints."""

from typing import Annotated, ClassVar, Self

from pydantic import model_validator

from quantwire_protocol.errors import ArgumentError, show
from quantwire_protocol.ops.base import FloatResult, Op, by_rows
from quantwire_protocol.ops.fields import BlockSize, Length, Number, TensorArgument, about
from quantwire_protocol.ops.quantize import blocks_by_axis
from quantwire_protocol.tensor import MAIN_OUTPUT, WHOLE, Blocks, Shape
from quantwire_protocol.weights import FORMATS, OUT, ReadFormat, TargetFormat, WeightFormat


class _InFormat(Op):
    number_arguments = ("global_scale",)

    format: str
    block_size: Annotated[
        BlockSize | None, about("A group's size, or [rows, columns], if not the format's usual one.")
    ] = None
    global_scale: Annotated[Number | None, about("For NVFP4: the scale of the scales.")] = None

    @property
    def layout(self) -> WeightFormat:
        """That of a float format has only its element."""
        return FORMATS.get(self.format) or WeightFormat(self.format)

    @property
    def blocks(self) -> Blocks:
        return self.layout.blocks if self.block_size is None else blocks_by_axis(self.block_size, -1, 2)

    def _require(self, name: str, *, is_needed: bool = False, is_taken: bool = False) -> None:
        is_given = getattr(self, name) is not None
        if is_needed and not is_given:
            raise ArgumentError(f"{name} is missing; {self.format} requires it")
        if is_given and not (is_needed or is_taken):
            raise ArgumentError(f"{self.format} takes no {name}")

    @model_validator(mode="after")
    def _fit_the_format(self) -> Self:
        layout = self.layout
        self._require("global_scale", is_needed=layout.global_scale is not None)
        self._require("block_size", is_taken=self.format in FORMATS)
        if layout.has_fixed_blocks and self.blocks != layout.blocks:
            raise ArgumentError(
                f"block_size is {show(self.block_size)}; {self.format} has blocks of {layout.blocks[1]}"
            )
        return self


class EncodeWeight(_InFormat):
    """A weight `[out, in]` as a checkpoint stores it, with what that does to each row."""

    op = "encode_weight"
    takes = "A matrix of float32, float16 or bfloat16."
    positional = ("format",)
    example: ClassVar = {"x": [[-7.5, -1, 0, 1, 2, 3, 4, 5]], "format": "w4a16"}
    outputs = by_rows(MAIN_OUTPUT, "scale", "zero_point", "mean_square", "mean_square_error")

    format: Annotated[TargetFormat, about("A float dtype, or a format of compressed-tensors.")]
    signed_scales: Annotated[bool, about("For w4a16: whether a scale takes the sign of its extreme.")] = False

    @model_validator(mode="after")
    def _refuse_conflicts(self) -> Self:
        if self.signed_scales and self.format != "w4a16":
            raise ArgumentError(f"signed_scales is for w4a16, and the format is {self.format}")
        return self

    def rows_together(self, rank: int) -> int | None:
        packing, rows = self.layout.zero_point, self.blocks[OUT]
        return rows and rows * (packing.per_word(self.layout.element) if packing else 1)


class DecodeWeight(_InFormat, FloatResult):
    """The weight `[out, in]` that a checkpoint's tensors stand for."""

    op = "decode_weight"
    takes = "The weight's elements, in the dtype and the shape that its format stores."
    positional = ("format", "scale", "zero_point")
    example: ClassVar = {
        "x": {"dtype": "uint8", "values": [[0x21, 0xF7]]},
        "format": "mxfp4",
        "scale": {"dtype": "uint8", "values": [[128]]},
    }
    tensor_arguments = ("scale", "zero_point", "group_index", "table")
    decodes = True

    format: Annotated[ReadFormat, about("How the checkpoint stores it.")]
    scale: Annotated[TensorArgument, about("The scales, as they are stored.")]
    zero_point: Annotated[TensorArgument | None, about("The packed zero points, where the format has them.")] = None
    group_index: Annotated[TensorArgument | None, about("For act order: each input's group, as int32.")] = None
    table: Annotated[TensorArgument | None, about("For bitsandbytes: the value of each code.")] = None
    width: Annotated[Length | None, about("The number of inputs, where words are padded or the format is flat.")] = None

    @model_validator(mode="after")
    def _refuse_conflicts(self) -> Self:
        layout = self.layout
        self._require("zero_point", is_needed=layout.zero_point is not None)
        self._require("table", is_needed=layout.has_table)
        self._require("group_index", is_taken=layout.element in ("uint4", "uint8") and not layout.is_flat)
        return self

    def rows_together(self, rank: int) -> int | None:
        layout = self.layout
        is_rearranged = layout.is_transposed or layout.transposes_result or layout.is_flat or layout.zero_point
        return WHOLE if is_rearranged else self.blocks[OUT]

    def follows_rows(self, shape: Shape, rank: int) -> bool:
        """The scale does. A `group_index` is 1-D, as is only the scale of bnb-int8."""
        return (len(shape) == 2 or self.group_index is None) and shape[0] != 1
