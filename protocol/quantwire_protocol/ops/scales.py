"""The ops that cast, multiply or divide."""

from typing import Any, ClassVar

from pydantic import model_validator

from quantwire_protocol.dtypes import Float
from quantwire_protocol.errors import ArgumentError
from quantwire_protocol.ops.base import FloatResult
from quantwire_protocol.ops.fields import Axis, Number, TensorArgument, is_tensor
from quantwire_protocol.tensor import Shape


class Scale(FloatResult):
    """`x * scale + bias`, or `(x + bias) * scale`."""

    op = "scale"
    example: ClassVar = {"x": [[1, 2, 3]], "scale": 2, "bias": 3}
    number_arguments = ("scale", "bias")

    scale: Number = 1
    bias: Number = 0
    bias_after_scale: bool = True
    truncate: bool = False


class PerChannelScale(FloatResult):
    """`x * scales` along an axis."""

    op = "per_channel_scale"
    example: ClassVar = {"x": [[1, 2, 3], [4, 5, 6]], "scales": [1, 0.5, 2]}
    tensor_arguments = ("scales",)

    scales: TensorArgument
    axis: Axis = -1

    def follows_rows(self, shape: Shape, rank: int) -> bool:
        return self.axis in (0, -rank)


class Dequantize(FloatResult):
    """`(x - shift) / scale`, as in Paddle and oneDNN."""

    op = "dequantize"
    example: ClassVar = {"x": {"dtype": "int8", "values": [[-128, 0, 127]]}, "scale": 127}
    number_arguments = ("scale", "shift")
    takes_tensors_for_numbers = False

    scale: Number | None = None
    shift: Number = 0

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
    example: ClassVar = {"x": [[1, 0.1]], "out_dtype": "float16"}

    out_dtype: Float
