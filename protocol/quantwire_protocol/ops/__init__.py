"""The table of ops. Routes, schemas, model metadata and the SDK's steps all derive from these models."""

from collections.abc import Mapping
from typing import Any, ClassVar, Self

from pydantic import BaseModel, ConfigDict, ValidationError, field_validator, model_validator

from quantwire_protocol.dtypes import MINIFLOATS, DType, Float, Quantized, is_unsigned
from quantwire_protocol.errors import ArgumentError, show
from quantwire_protocol.ops.fields import Axis, BlockSize, Epsilon, Number, TensorArgument, TensorOrNumber, is_tensor
from quantwire_protocol.tensor import WHOLE, Shape

MAX_STEPS = 32
OPS: dict[str, type["Op"]] = {}


class Op(BaseModel):
    """An op's arguments, apart from `x`. A subclass that sets `op` joins the table."""

    model_config = ConfigDict(extra="forbid", frozen=True, strict=True)

    op: ClassVar[str]
    example: ClassVar[dict[str, Any]]
    tensor_arguments: ClassVar[tuple[str, ...]] = ()
    further_outputs: ClassVar[tuple[str, ...]] = ()

    x_dtype: DType | None = None

    def __init_subclass__(cls) -> None:
        if "op" in vars(cls):
            OPS[cls.op] = cls

    @model_validator(mode="wrap")
    @classmethod
    def _explain(cls, arguments: Any, validate: Any) -> Any:
        try:
            return validate(arguments)
        except ValidationError as failure:
            error = min(failure.errors(), key=lambda error: error["type"] != "extra_forbidden")
        name = str(error["loc"][0]) if error["loc"] else "an argument"
        match error["type"]:
            case "extra_forbidden":
                takes = ", ".join(cls.model_fields)
                raise ArgumentError(f"unknown argument {show(name)}; {cls.op} takes x, {takes}")
            case "missing":
                raise ArgumentError(f"{name} is missing; {cls.op} requires it")
            case "value_error":
                raise ArgumentError(f"{name} {error['ctx']['error']}")
        raise ArgumentError(f"{name} is {show(error['input'])}: {error['msg']}")

    def rows_together(self, rank: int) -> int:
        """How many leading-axis slices of x share in a result: 1 if rows stand alone, WHOLE if all do."""
        return 1

    def follows_rows(self, shape: Shape, rank: int) -> bool:
        """Whether a tensor argument of this shape runs along x's leading axis."""
        return False


class _FloatResult(Op):
    out_dtype: Float | None = None


class Scale(_FloatResult):
    """`x * scale + bias`, or `(x + bias) * scale`."""

    op = "scale"
    example: ClassVar = {"x": [[1, 2, 3]], "scale": 2, "bias": 3}

    scale: Number = 1
    bias: Number = 0
    bias_after_scale: bool = True
    truncate: bool = False


class PerChannelScale(_FloatResult):
    """`x * scales` along an axis."""

    op = "per_channel_scale"
    example: ClassVar = {"x": [[1, 2, 3], [4, 5, 6]], "scales": [1, 0.5, 2]}
    tensor_arguments = ("scales",)

    scales: TensorArgument
    axis: Axis = -1

    def follows_rows(self, shape: Shape, rank: int) -> bool:
        return self.axis in (0, -rank)


class Dequantize(_FloatResult):
    """`(x - shift) / scale`, as in Paddle and oneDNN."""

    op = "dequantize"
    example: ClassVar = {"x": {"dtype": "int8", "values": [[-128, 0, 127]]}, "scale": 127}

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


class _AxesNorm(_FloatResult):
    weight: TensorArgument | None = None
    begin_norm_axis: Axis = -1
    epsilon: Epsilon = 1e-5

    def rows_together(self, rank: int) -> int:
        return WHOLE if self.begin_norm_axis in (0, -rank) else 1


class LayerNorm(_AxesNorm):
    """Zero mean and unit variance over the trailing axes, then `* weight + bias`."""

    op = "layer_norm"
    example: ClassVar = {"x": [[1, 2, 3, 4]], "weight": [1, 1, 2, 2], "bias": [0, 0, 0, 1]}
    tensor_arguments = ("weight", "bias")
    further_outputs = ("mean", "variance")

    bias: TensorArgument | None = None
    return_stats: bool = False


class RmsNorm(_AxesNorm):
    """Unit root mean square over the trailing axes, then `* weight`: ONNX RMSNormalization."""

    op = "rms_norm"
    example: ClassVar = {"x": [[1, 2, 3, 4]], "weight": [1, 1, 2, 2]}
    tensor_arguments = ("weight",)


class L2Normalize(_FloatResult):
    """`x / max(norm(x), epsilon)` over the last axis."""

    op = "l2_normalize"
    example: ClassVar = {"x": [[3, 4]]}

    epsilon: Epsilon = 1e-12

    def rows_together(self, rank: int) -> int:
        return 1 if rank > 1 else WHOLE


def blocks_by_axis(block_size: int | Shape, axis: int, rank: int) -> Shape:
    """A `block_size` argument as one size for each axis."""
    if isinstance(block_size, int):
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

    def blocks(self, rank: int) -> Shape:
        return blocks_by_axis(self.block_size or 1, -1 if self.axis is None else self.axis, rank)

    def rows_together(self, rank: int) -> int:
        return self.blocks(rank)[0]

    def follows_rows(self, shape: Shape, rank: int) -> bool:
        along_rows = len(shape) == rank or (len(shape) == 1 and self.axis in (0, -rank))
        return along_rows and shape[0] != 1


class QuantizeLinear(Linear):
    """`saturate(round(x / scale) + zero_point)`: ONNX QuantizeLinear."""

    op = "quantize_linear"
    example: ClassVar = {"x": [[0.25, 0.75, 1.25, 1.75]], "scale": 0.5}

    dtype: Quantized | None = None


class DequantizeLinear(Linear, _FloatResult):
    """`(x - zero_point) * scale`: ONNX DequantizeLinear."""

    op = "dequantize_linear"
    example: ClassVar = {"x": {"dtype": "uint8", "values": [[0, 128, 255]]}, "scale": 0.5, "zero_point": 128}

    scale_dtype: DType | None = None


class DynamicQuantize(Op):
    """Finds a scale for each row, each block or the whole tensor, then quantizes."""

    op = "dynamic_quantize"
    example: ClassVar = {"x": [[-1, 0.5, 2], [10, 20, 127]]}
    further_outputs = ("scale", "zero_point")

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

    def blocks(self, rank: int) -> Shape:
        return (WHOLE,) * rank if self.per_tensor else blocks_by_axis(self.block_size or WHOLE, -1, rank)

    def rows_together(self, rank: int) -> int:
        return self.blocks(rank)[0]


class Chain(_FloatResult):
    """Feeds each step's `y` to the next, fused wherever one pass over memory can do it."""

    op = "chain"
    example: ClassVar = {
        "x": {"dtype": "int8", "values": [[-128, 0, 64, 127]]},
        "steps": [{"op": "dequantize", "scale": 127}, {"op": "layer_norm"}, {"op": "dynamic_quantize"}],
    }

    steps: list[Any]

    @field_validator("steps")
    @classmethod
    def _parse_steps(cls, steps: list[Any]) -> list[Op]:
        if not 0 < len(steps) <= MAX_STEPS:
            raise ValueError(f"has {len(steps)} steps; expected 1 to {MAX_STEPS}")
        return [_parse_step(index, step) for index, step in enumerate(steps)]


def _parse_step(index: int, step: object) -> Op:
    name = step.get("op") if isinstance(step, Mapping) else None
    if not isinstance(step, Mapping) or not isinstance(name, str) or name not in OPS or name == Chain.op:
        names = ", ".join(name for name in OPS if name != Chain.op)
        raise ArgumentError(f'step {index} is {show(step)}; expected an object whose "op" is one of {names}')
    try:
        return OPS[name].model_validate({key: value for key, value in step.items() if key != "op"})
    except ArgumentError as error:
        raise error.within(f"step {index} ({name})") from None


def steps_of(op: Op) -> list[Op]:
    """A single op is a chain of one."""
    return op.steps if isinstance(op, Chain) else [op]
