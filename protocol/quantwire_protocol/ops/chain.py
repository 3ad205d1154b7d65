"""The op that is made of other ops."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar

from pydantic import field_validator

from quantwire_protocol.errors import ArgumentError, show
from quantwire_protocol.ops.base import OPS, FloatResult, Op
from quantwire_protocol.ops.fields import about

MAX_STEPS = 32


class Chain(FloatResult):
    """Feeds each step's `y` to the next, fused wherever one pass over memory can do it."""

    op = "chain"
    takes = "What the first step takes."
    positional = ("steps",)
    example: ClassVar = {
        "x": {"dtype": "int8", "values": [[-128, 0, 64, 127]]},
        "steps": [{"op": "dequantize", "scale": 127}, {"op": "layer_norm"}, {"op": "dynamic_quantize"}],
    }

    steps: Annotated[list[Any], about("Up to 32 ops with their arguments. Only the last may return more than y.")]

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
