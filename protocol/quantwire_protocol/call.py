"""A call: what a codec decodes to, a transport takes and the engine runs.

A call's tensors are kept apart from its other arguments, each under its path: `x`, `weight`,
`steps.1.scales`. What is left is plain JSON, so a call of a kind seen before is recognised by a lookup.
"""

import json
from collections.abc import Callable, Iterator, Mapping
from math import prod
from typing import Any, NamedTuple, TypeVar

import numpy as np

from quantwire_protocol.errors import ArgumentError, QuantwireError, show
from quantwire_protocol.ops import MAX_STEPS, OPS, Op
from quantwire_protocol.ops.fields import is_tensor
from quantwire_protocol.tensor import Tensors

T = TypeVar("T")
Arguments = dict[str, Any]
_STRUCTURES = ("steps", "block_size")  # Lists that are not tensors.


class Call(NamedTuple):
    op: str
    arguments: str
    """JSON."""
    tensors: Tensors
    items: list[Tensors] | None = None
    """For a batch, or a table's record batches: each one's own tensors. They share the rest."""
    columns: frozenset[str] | None = None
    """If x is part of a table, whose rows must not mix: the paths that hold a value for each row."""

    def each(self) -> list[Tensors]:
        """All the tensors of each item. A call without items is its own one item."""
        return [self.tensors] if self.items is None else [item | self.tensors for item in self.items]

    def blame(self, error: QuantwireError, index: int) -> QuantwireError:
        is_batch = self.items is not None and self.columns is None
        return error.within(f"batch item {index}") if is_batch else error


def _levels(op: str, arguments: Arguments) -> Iterator[tuple[str, str, Arguments]]:
    """The arguments and each of their steps, as (path prefix, op, mapping)."""
    yield "", op, arguments
    steps = arguments.get("steps")
    if isinstance(steps, list):
        if len(steps) > MAX_STEPS:
            raise ArgumentError(f"steps has {len(steps)} steps; expected 1 to {MAX_STEPS}")
        for index, step in enumerate(steps):
            if isinstance(step, dict):
                yield f"steps.{index}.", str(step.get("op")), step


def quoted(name: object) -> str:
    """A caller's own words are quoted in a message, unless they are a plain name."""
    return name if isinstance(name, str) and name.isidentifier() and len(name) < 64 else show(name)


def _place(prefix: str, op: str, key: str) -> str:
    return f"step {prefix.split('.')[1]} ({quoted(op)}): {quoted(key)}" if prefix else quoted(key)


def separate(op: str, arguments: Arguments, convert: Callable[[Any], T]) -> dict[str, T]:
    """Takes every tensor, and every string that names one, out of `arguments`; returns them by path."""
    found = {}
    for prefix, name, level in _levels(op, arguments):
        takes_names = OPS[name].tensor_arguments if name in OPS else ()
        for key, value in list(level.items()):
            if key in takes_names if isinstance(value, str) else is_tensor(value) and key not in _STRUCTURES:
                try:
                    found[f"{prefix}{key}"] = convert(level.pop(key))
                except QuantwireError as error:
                    raise error.within(_place(prefix, name, key)) from None
    return found


def combine(op: str, arguments: Arguments, tensors: Mapping[str, Any]) -> Arguments:
    """Undoes `separate`: puts each tensor at its path in `arguments`."""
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
    raise ArgumentError(f"cannot send {show(value)}; expected an array, a number, a string or a list")


_encode = json.JSONEncoder(default=_plain, check_circular=False).encode


def freeze(arguments: Any) -> str:
    try:
        return _encode(arguments)
    except (TypeError, ValueError, RecursionError) as error:
        raise ArgumentError(f"the arguments are not plain JSON: {error}") from None


def number_paths(call: Call) -> list[str]:
    """Where a tensor of one element stands for a number."""
    paths = [
        prefix + argument
        for prefix, name, _ in _levels(call.op, json.loads(call.arguments))
        for argument in (OPS[name].number_arguments if name in OPS else ())
    ]
    given = call.tensors.keys() - (call.columns or ())
    return [path for path in paths if path in given and prod(call.tensors[path].shape) == 1]


def with_numbers(call: Call, paths: list[str]) -> Call:
    """The call with the value of each of these tensors in its place."""
    numbers = {path: call.tensors[path].rows().on_host().to_numpy().item() for path in paths}
    return call._replace(
        arguments=freeze(combine(call.op, json.loads(call.arguments), numbers)),
        tensors={path: tensor for path, tensor in call.tensors.items() if path not in numbers},
    )


def parse_op(op: str, arguments: str, tensors: Mapping[str, Any]) -> Op:
    """The validated op, with the given stand-in for each of its tensors but `x`."""
    others = {path: tensor for path, tensor in tensors.items() if path != "x"}
    return OPS[op].model_validate(combine(op, json.loads(arguments), others))
