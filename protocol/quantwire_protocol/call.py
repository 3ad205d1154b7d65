"""A call: what every codec decodes to and the planner starts from.

A call's tensors are kept apart from its other arguments, each under its path: `x`, `weight`,
`steps.1.scales`. What is left is plain JSON, so a call of a kind seen before is recognised by a lookup.
"""

import json
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple, TypeVar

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
    columns: frozenset[str] | None = None
    """If x is part of a table, whose rows must not mix: the paths that hold a value for each row."""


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


def _place(prefix: str, op: str, key: str) -> str:
    """An argument as messages name it. A caller's own words are quoted unless they are plain names."""
    op, key = (text if text.isidentifier() and len(text) < 64 else show(text) for text in (op, str(key)))
    return f"step {prefix.split('.')[1]} ({op}): {key}" if prefix else key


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


def freeze(arguments: Arguments) -> str:
    try:
        return json.dumps(arguments)
    except (TypeError, ValueError, RecursionError) as error:
        raise ArgumentError(f"the arguments are not plain JSON: {error}") from None


def parse_op(op: str, arguments: str, tensors: Mapping[str, Any]) -> Op:
    """The validated op, with the given stand-in for each of its tensors but `x`."""
    others = {path: tensor for path, tensor in tensors.items() if path != "x"}
    return OPS[op].model_validate(combine(op, json.loads(arguments), others))
