"""Named chains whose tensors stay on the device."""

from typing import Any, NamedTuple

from quantwire_kernels.binding import Binding
from quantwire_kernels.engine.job import enforce
from quantwire_kernels.engine.programs import Kind
from quantwire_kernels.planning.planner import make_plan
from quantwire_protocol.call import Call, freeze, parse_op, signature_of, stand_ins, thaw
from quantwire_protocol.errors import ArgumentError, show
from quantwire_protocol.ops import Chain
from quantwire_protocol.ops.rows import row_rule
from quantwire_protocol.tensor import WHOLE, Spec, Tensors

ANY_SIZE = -1


class Pipeline(NamedTuple):
    arguments: dict[str, Any]
    tensors: Tensors
    input: Spec
    """Its shape may hold ANY_SIZE."""

    def example(self, any_size: int) -> Spec:
        """A free last axis is longer by what the steps truncate it to, so that they can."""
        shape = [any_size if size == ANY_SIZE else size for size in self.input.shape]
        if self.input.shape[-1:] == (ANY_SIZE,) and isinstance(steps := self.arguments["steps"], list):
            sizes = [step["size"] for step in steps if isinstance(step, dict) and type(step.get("size")) is int]
            shape[-1] += max([0, *sizes])
        return Spec(self.input.dtype, tuple(shape))

    def expand(self, call: Kind) -> Kind:
        """The chain that a call to this pipeline stands for."""
        arguments, specs = thaw(call.arguments), {path: Spec(dtype, shape) for path, dtype, shape in call.signature}
        if unknown := (arguments.keys() - {"x_dtype"}) | (specs.keys() - {"x"}):
            raise ArgumentError(f"unknown argument {show(min(unknown))}; the pipeline {call.op} takes x alone")
        if "x" not in specs:
            raise ArgumentError(f"x is missing; the pipeline {call.op} requires it")
        dtype, shape = specs["x"].relabel(arguments.get("x_dtype") and str(arguments["x_dtype"]), "x_dtype")
        if call.columns and shape[:1] == (0,) and len(shape) == len(self.input.shape):
            shape = (0, *self.example(0).shape[1:])  # A list column without rows has no width.
        fits = len(shape) == len(self.input.shape) and all(
            expected in (ANY_SIZE, size) for size, expected in zip(shape, self.input.shape, strict=True)
        )
        if dtype != self.input.dtype or not fits:
            raise ArgumentError(f"x is {Spec(dtype, shape)}; the pipeline {call.op} takes {self.input}")
        return Kind(Chain.op, freeze(self.arguments), (("x", dtype, shape), *signature_of(self.tensors)), call.columns)

    def outputs(self) -> dict[str, Spec]:
        """With ANY_SIZE wherever a size follows a free axis of x."""
        outputs = {}
        for first, *others in zip(*(make_plan(self._chain(size)).outputs for size in (1, 1 << 7, 3)), strict=True):
            sizes = zip(first.spec.shape, *(other.spec.shape for other in others), strict=True)
            shape = tuple(each[0] if len(set(each)) == 1 else ANY_SIZE for each in sizes)
            outputs[first.name] = Spec(first.spec.dtype, shape)
        return outputs

    def verify(self) -> None:
        """Refuses the stored values that every call would, such as a scale of zero."""
        plan = make_plan(chain := self._chain(1))
        binding, inputs = Binding(plan), [tensor.data for tensor in chain.tensors.values()]
        for rule in plan.rules:
            enforce(rule, binding, inputs)

    def row_grain(self, *, is_merged: bool = False) -> int | None:
        """The multiple of rows at which x may be cut, for outputs that a caller puts end to end, or merges."""
        chain = self._chain(1)
        rule = row_rule(parse_op(chain.op, chain.arguments, chain.tensors), len(self.input.shape))
        is_free = self.input.shape[:1] == (ANY_SIZE,) and not rule.followers
        return rule.grain if is_free and rule.is_by_rows != is_merged else WHOLE

    def _chain(self, any_size: int) -> Call:
        """With an x that is good only for planning."""
        return Call(Chain.op, freeze(self.arguments), stand_ins((("x", *self.example(any_size)),)) | self.tensors)
