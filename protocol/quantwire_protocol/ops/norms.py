"""The ops that normalise."""

from typing import Annotated, ClassVar

from quantwire_protocol.ops.base import FloatResult, by_rows
from quantwire_protocol.ops.fields import Axis, Epsilon, TensorArgument, about
from quantwire_protocol.tensor import MAIN_OUTPUT, WHOLE


class _AxesNorm(FloatResult):
    number_arguments = ("epsilon",)

    weight: Annotated[
        TensorArgument | None, about("Floats to multiply by, flat or broadcast to the normalised axes.")
    ] = None
    begin_norm_axis: Annotated[Axis, about("The first of the axes that are normalised together.")] = -1
    epsilon: Annotated[Epsilon, about("What is added under the root.")] = 1e-5

    def rows_together(self, rank: int) -> int | None:
        return WHOLE if self.begin_norm_axis in (0, -rank) else 1


class LayerNorm(_AxesNorm):
    """Zero mean and unit variance over the trailing axes, then `* weight + bias`."""

    op = "layer_norm"
    takes = "Floats. With out_dtype, also integers and narrow floats."
    positional = ("weight", "bias")
    example: ClassVar = {"x": [[1, 2, 3, 4]], "weight": [1, 1, 2, 2], "bias": [0, 0, 0, 1]}
    tensor_arguments = ("weight", "bias")
    outputs = by_rows(MAIN_OUTPUT, "mean", "variance")

    bias: Annotated[TensorArgument | None, about("Floats to add last, shaped as weight may be.")] = None
    return_stats: Annotated[bool, about("Whether to return mean and variance too.")] = False


class RmsNorm(_AxesNorm):
    """Unit root mean square over the trailing axes, then `* weight`: ONNX RMSNormalization."""

    op = "rms_norm"
    takes = "Floats. With out_dtype, also integers and narrow floats."
    positional = ("weight",)
    example: ClassVar = {"x": [[1, 2, 3, 4]], "weight": [1, 1, 2, 2]}
    tensor_arguments = ("weight",)


class L2Normalize(FloatResult):
    """`x / max(norm(x), epsilon)` over the last axis."""

    op = "l2_normalize"
    takes = "Floats. With out_dtype, also integers and narrow floats."
    example: ClassVar = {"x": [[3, 4]]}
    number_arguments = ("epsilon",)

    epsilon: Annotated[Epsilon, about("The least length to divide by.")] = 1e-12

    def rows_together(self, rank: int) -> int | None:
        return 1 if rank > 1 else WHOLE
