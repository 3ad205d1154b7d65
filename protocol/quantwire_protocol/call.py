"""A call: what a codec decodes to, a transport takes and the engine runs.

A call's tensors are kept apart from its other arguments, each under its path: `x`, `weight`,
`steps.1.scales`. What is left is plain JSON, so a call of a kind seen before is recognised by a lookup.
"""

import sys
from collections.abc import Callable, Mapping, Sequence
from math import prod
from typing import Any, NamedTuple, TypeVar

import jiter
import numpy as np
from pydantic_core import to_json

from quantwire_protocol.errors import ArgumentError, QuantwireError, show
from quantwire_protocol.ops import MAX_STEPS, OPS, Op
from quantwire_protocol.ops.fields import is_tensor
from quantwire_protocol.tensor import Shape, Tensor, Tensors

T = TypeVar("T")
Arguments = dict[str, Any]
Signature = tuple[tuple[str, str, Shape], ...]
"""Each tensor's path, dtype and shape."""
_NUMBERS = (float, int, bool)
_STRUCTURES = ("steps", "block_size")  # Lists that are not tensors.


class Call(NamedTuple):
    op: str
    arguments: str
    """JSON."""
    tensors: Tensors
    items: Sequence[Tensors] | None = None
    """For a batch, or a table's record batches: each one's own tensors. They share the rest."""
    columns: frozenset[str] | None = None
    """If x is part of a table, whose rows must not mix: the paths that hold a value for each row."""

    @property
    def is_batch(self) -> bool:
        return self.items is not None and self.columns is None

    def each(self) -> list[Tensors]:
        """All the tensors of each item. A call without items is its own one item."""
        if self.items is None:
            return [self.tensors]
        return [item | self.tensors for item in self.items] if self.tensors else list(self.items)

    def blame(self, error: QuantwireError, index: int) -> QuantwireError:
        return error.within(f"batch item {index}") if self.is_batch else error


def signature_of(tensors: Tensors) -> Signature:
    return tuple([(path, dtype, shape) for path, (dtype, shape, _) in tensors.items()])


def stand_ins(signature: Signature) -> Tensors:
    """Tensors without their data."""
    return {path: Tensor(dtype, shape, np.empty(0, np.uint8)) for path, dtype, shape in signature}


def _levels(op: str, arguments: Arguments) -> list[tuple[str, str, Arguments]]:
    """The arguments and each of their steps, as (path prefix, op, mapping)."""
    levels = [("", op, arguments)]
    if isinstance(steps := arguments.get("steps"), list):
        if len(steps) > MAX_STEPS:
            raise ArgumentError(f"steps has {len(steps)} steps; expected 1 to {MAX_STEPS}")
        levels += [(f"steps.{n}.", str(step.get("op")), step) for n, step in enumerate(steps) if isinstance(step, dict)]
    return levels


def quoted(name: object) -> str:
    """A caller's own words are quoted in a message, unless they are a plain name."""
    return name if isinstance(name, str) and name.isidentifier() and len(name) < 64 else show(name)


def _place(prefix: str, op: str, key: str) -> str:
    return f"step {prefix.split('.')[1]} ({quoted(op)}): {quoted(key)}" if prefix else quoted(key)


def separate(op: str, arguments: Arguments, convert: Callable[[Any], T]) -> dict[str, T]:
    """Takes every tensor, and every string that names one, out of `arguments`; returns them by path."""
    found = {}
    for prefix, name, level in _levels(op, arguments):
        for key, value in list(level.items()):
            if isinstance(value, str):
                if name not in OPS or key not in OPS[name].tensor_arguments:
                    continue
            elif type(value) in _NUMBERS or key in _STRUCTURES or not (type(value) is dict or is_tensor(value)):
                continue
            try:
                found[f"{prefix}{key}"] = convert(level.pop(key))
            except QuantwireError as error:
                raise error.within(_place(prefix, name, key)) from None
    return found


def combine(op: str, arguments: Arguments, tensors: Mapping[str, Any]) -> Arguments:
    """Undoes `separate`: puts each tensor at its path in `arguments`."""
    if "steps" not in arguments and arguments.keys().isdisjoint(tensors):
        return arguments | dict(tensors)
    levels = {prefix: level for prefix, _, level in _levels(op, arguments)}
    for path, tensor in tensors.items():
        prefix, dot, key = path.rpartition(".")
        level, key = (levels[prefix + dot], key) if prefix + dot in levels else (arguments, path)
        if level.get(key) is not None:
            raise ArgumentError(f"{show(path)} is given twice; expected it once")
        level[key] = tensor
    return arguments


def _plain(value: object) -> object:
    if isinstance(value, np.generic):
        return value.item()
    raise TypeError(f"found {show(value)}; expected an array, a number, a string or a list")


def freeze(arguments: Any) -> str:
    try:
        return "{}" if type(arguments) is dict and not arguments else to_json(arguments, fallback=_plain).decode()
    except ValueError as error:
        raise ArgumentError(f"cannot send these arguments: {error}") from None


def thaw(arguments: str) -> Any:
    return jiter.from_json(arguments.encode())


def without_numbers(op: str, arguments: str) -> tuple[str, dict[str, float]]:
    """The arguments with only the sign of each number that arithmetic uses, and those numbers by path."""
    if arguments == "{}":
        return arguments, {}
    document, numbers = thaw(arguments), {}
    for prefix, name, level in _levels(op, document):
        for key in (*OPS[name].number_arguments, *OPS[name].tensor_arguments) if name in OPS else ():
            value = level.get(key, 0)
            if type(value) in (float, int) and 0 < abs(value) <= sys.float_info.max:
                numbers[prefix + key], level[key] = value, 1 if value > 0 else -1
    return freeze(document) if numbers else arguments, numbers


def number_paths(call: Call) -> list[str]:
    """Where a tensor of one element stands for a number."""
    paths = [
        prefix + argument
        for prefix, name, _ in _levels(call.op, thaw(call.arguments))
        for argument in (OPS[name].number_arguments if name in OPS and OPS[name].takes_tensors_for_numbers else ())
    ]
    given = call.tensors.keys() - (call.columns or ())
    return [path for path in paths if path in given and prod(call.tensors[path].shape) == 1]


def with_numbers(call: Call, paths: list[str]) -> Call:
    """The call with the value of each of these tensors in its place."""
    numbers = {path: call.tensors[path].rows().on_host().to_numpy().item() for path in paths}
    return call._replace(
        arguments=freeze(combine(call.op, thaw(call.arguments), numbers)),
        tensors={path: tensor for path, tensor in call.tensors.items() if path not in numbers},
    )


def parse_op(op: str, arguments: str, tensors: Mapping[str, Any]) -> Op:
    """The validated op, with the given stand-in for each of its tensors but `x`."""
    others = {path: tensor for path, tensor in tensors.items() if path != "x"}
    return OPS[op].model_validate(combine(op, thaw(arguments), others))
