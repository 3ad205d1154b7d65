"""A method for each op, made from its model. `op_methods.pyi`, which `make generate` writes, has their types."""

from collections.abc import Callable
from inspect import Parameter, Signature
from typing import Any

from quantwire import calls
from quantwire.methods import Methods
from quantwire_protocol.ops import OPS, Chain, Op
from quantwire_protocol.ops.help import argument_help, argument_names
from quantwire_protocol.tensor import MAIN_OUTPUT


def _help(op: type[Op]) -> str:
    texts = argument_help(op) | ({"out": "An array that receives y. It may be x."} if MAIN_OUTPUT in op.outputs else {})
    arguments = [f"    {name}: {text}" for name, text in texts.items()]
    returns = MAIN_OUTPUT if len(op.outputs) == 1 else f"Those of ({', '.join(op.outputs)}) that the arguments call for"
    returns = "What the last step does" if op is Chain else returns
    return "\n".join(
        [f"{op.__doc__}", "", "Args:", *arguments, "", "Returns:", f"    {returns}, as the kind of array that x is."]
    )


def _signature(op: type[Op]) -> Signature:
    parameters = [Parameter(name, Parameter.POSITIONAL_OR_KEYWORD) for name in ("self", "x")]
    for name in argument_names(op):
        field, kind = (
            op.model_fields[name],
            Parameter.POSITIONAL_OR_KEYWORD if name in op.positional else Parameter.KEYWORD_ONLY,
        )
        parameters.append(Parameter(name, kind, default=Parameter.empty if field.is_required() else field.default))
    return Signature(
        [*parameters, *[Parameter("out", Parameter.KEYWORD_ONLY, default=None)] * (MAIN_OUTPUT in op.outputs)]
    )


def _method(op: type[Op]) -> Callable[..., Any]:
    name, positional = op.op, op.positional

    def method(self: Methods[Any, Any, Any], x: Any, *given: Any, out: Any = None, **arguments: Any) -> Any:
        # What is unknown or missing is passed on, so that it is refused with the way out.
        if given:
            if len(given) > len(positional):
                raise TypeError(f"{name}() takes {', '.join(('x', *positional))} by position, and the rest by name")
            arguments = dict(**dict(zip(positional, given, strict=False)), **arguments)
        return self._drive(calls.unpacked(self.transport, name, x, arguments, out))

    method.__name__, method.__qualname__, method.__doc__ = name, f"Client.{name}", _help(op)
    method.__signature__ = _signature(op)  # type: ignore[attr-defined]
    return method


class OpMethods(Methods[Any, Any, Any]):
    """An op's method returns `y`, or a tuple of `y` and the further outputs."""


for _op in OPS.values():
    setattr(OpMethods, _op.op, _method(_op))

AsyncOpMethods = OpMethods
"""Only their types differ."""
