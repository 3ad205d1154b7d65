"""The ops that cast, multiply or divide."""

from typing import Annotated, Any, ClassVar

from pydantic import model_validator

from quantwire_protocol.dtypes import Float
from quantwire_protocol.errors import ArgumentError
from quantwire_protocol.ops.base import FloatResult
from quantwire_protocol.ops.fields import Axis, Number, TensorArgument, about, is_tensor
from quantwire_protocol.tensor import Shape


class Scale(FloatResult):
    """`x * scale + bias`, or `(x + bias) * scale`."""

    op = "scale"
    takes = "Floats or integers. With out_dtype, also narrow floats."
    positional = ("scale", "bias")
    example: ClassVar = {"x": [[1, 2, 3]], "scale": 2, "bias": 3}
    number_arguments = ("scale", "bias")

    scale: Annotated[Number, about("The factor.")] = 1
    bias: Annotated[Number, about("What is added.")] = 0
    bias_after_scale: Annotated[bool, about("Whether to multiply first.")] = True
    truncate: Annotated[bool, about("For integer x: casts scale and bias toward zero, as Paddle does.")] = False


class PerChannelScale(FloatResult):
    """`x * scales` along an axis."""

    op = "per_channel_scale"
    takes = "Floats. With out_dtype, also integers and narrow floats."
    positional = ("scales", "axis")
    example: ClassVar = {"x": [[1, 2, 3], [4, 5, 6]], "scales": [1, 0.5, 2]}
    tensor_arguments = ("scales",)

    scales: Annotated[TensorArgument, about("1-D floats, one for each position along axis.")]
    axis: Annotated[Axis, about("The axis of the channels.")] = -1

    def follows_rows(self, shape: Shape, rank: int) -> bool:
        return self.axis in (0, -rank)


class Dequantize(FloatResult):
    """`(x - shift) / scale`, as in Paddle and oneDNN."""

    op = "dequantize"
    takes = "int8, uint8 or bfloat16."
    positional = ("scale", "shift")
    example: ClassVar = {"x": {"dtype": "int8", "values": [[-128, 0, 127]]}, "scale": 127}
    number_arguments = ("scale", "shift")
    takes_tensors_for_numbers = False

    scale: Annotated[Number | None, about("The number to divide by. Only bfloat16 x may go without.")] = None
    shift: Annotated[Number, about("What is subtracted first.")] = 0

    @model_validator(mode="before")
    @classmethod
    def _refuse_onnx_arguments(cls, arguments: dict[str, Any]) -> dict[str, Any]:
        if "zero_point" in arguments or is_tensor(arguments.get("scale")):
            raise ArgumentError(
                "dequantize divides by one number and takes no zero_point or tensor scale; "
                "for (x - zero_point) * scale, use dequantize_linear"
            )
        return arguments


class Cast(FloatResult):
    """x in another float dtype, rounded once."""

    op = "cast"
    takes = "Floats, integers or narrow floats."
    positional = ("out_dtype",)
    example: ClassVar = {"x": [[1, 0.1]], "out_dtype": "float16"}

    out_dtype: Annotated[Float, about("The dtype of y.")]
