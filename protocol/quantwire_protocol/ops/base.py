"""What every op declares: its arguments, its outputs, and how it treats x's rows."""

from collections.abc import Container, Mapping
from enum import StrEnum, auto
from typing import Annotated, Any, ClassVar

from pydantic import BaseModel, ConfigDict, ValidationError, model_validator

from quantwire_protocol.dtypes import DType, Float
from quantwire_protocol.errors import ArgumentError, show
from quantwire_protocol.ops.fields import about
from quantwire_protocol.tensor import MAIN_OUTPUT, Shape

OPS: dict[str, type["Op"]] = {}


class Combine(StrEnum):
    """How an output of a whole x follows from that output of its pieces of rows."""

    CONCATENATE = auto()
    MIN = auto()
    MAX = auto()
    MEAN = auto()
    VARIANCE = auto()
    """Biased. The op must also have a MEAN."""
    NEVER = auto()


def by_rows(*names: str) -> dict[str, Combine]:
    """Outputs whose leading axis follows x's."""
    return dict.fromkeys(names, Combine.CONCATENATE)


def output_name(x_name: str, output: str, taken: Container[str]) -> str:
    """What an output is called among named columns or tensors: y takes x's place, and the others are added."""
    name = x_name if output == MAIN_OUTPUT else f"{x_name}_{output}"
    if name != x_name and name in taken:
        raise ArgumentError(f"the output {output} would be added as {show(name)}, which is taken; rename that column")
    return name


class Op(BaseModel):
    """An op's arguments, apart from `x`. A subclass that sets `op` joins the table."""

    model_config = ConfigDict(extra="forbid", frozen=True, strict=True)

    op: ClassVar[str]
    takes: ClassVar[str]
    """What x may be."""
    positional: ClassVar[tuple[str, ...]] = ()
    """The arguments that the SDK's method also takes by position, after x."""
    example: ClassVar[dict[str, Any]]
    tensor_arguments: ClassVar[tuple[str, ...]] = ()
    number_arguments: ClassVar[tuple[str, ...]] = ()
    takes_tensors_for_numbers: ClassVar[bool] = True
    """Whether a tensor of one element will do for each of those."""
    outputs: ClassVar[Mapping[str, Combine]] = by_rows(MAIN_OUTPUT)
    """All that it may return, in order."""
    decodes: ClassVar[bool] = False
    """Whether it turns codes into floats, so that a tensor of floats has no need of it."""

    x_dtype: Annotated[
        DType | None,
        about("What x holds if it is raw storage, as uint16 may hold bfloat16, or uint8 two 4-bit values."),
    ] = None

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

    def rows_together(self, rank: int) -> int | None:
        """How many leading-axis slices of x must stay in one piece: 1 if rows stand alone, WHOLE if all must."""
        return 1

    def follows_rows(self, shape: Shape, rank: int) -> bool:
        """Whether a tensor argument of this shape runs along x's leading axis."""
        return False


class FloatResult(Op):
    """An op whose `y` is of a float dtype."""

    out_dtype: Annotated[Float | None, about("Another float dtype for y.")] = None
