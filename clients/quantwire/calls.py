"""From a method's arguments to a call, and from its outputs to the caller's kind of array."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np

from quantwire import arrays, splitting
from quantwire.transports.base import Flow, Transport
from quantwire_protocol.call import Arguments, Call
from quantwire_protocol.codecs.document import read_call
from quantwire_protocol.errors import ArgumentError, show
from quantwire_protocol.ops import OPS, Op
from quantwire_protocol.tensor import MAIN_OUTPUT

_RESERVED = frozenset({"batch", "stacks", "per_row", "into"})
_PLAIN_TYPES = frozenset({np.ndarray, bool, float, int, str})


def plain(op: object, arguments: Mapping[str, Any]) -> Arguments:
    """Arguments with their steps as dicts and their dtypes as names, and without those left at None."""
    if not isinstance(op, str):
        raise ArgumentError(f"the op is {show(op)}; expected its name")
    return {
        name: value if type(value) in _PLAIN_TYPES else _plain_value(op, name, value)
        for name, value in arguments.items()
        if value is not None
    }


def _plain_value(op: str, name: str, value: Any) -> Any:
    if arrays.is_torch(value):
        return value
    if isinstance(value, np.generic):
        # As in ONNX, the type of a scalar such as np.uint8(128) has a meaning.
        is_tensor = name == "x" or (op in OPS and name in OPS[op].tensor_arguments and value.itemsize < 4)
        return np.asarray(value) if is_tensor else value.item()
    if hasattr(value, "as_py"):  # A cell of a pyarrow table.
        return value.as_py()
    if isinstance(value, np.dtype | type) or type(value).__name__ == "dtype":
        return arrays.dtype_name(np.dtype(value) if isinstance(value, type) else value)
    if name == "steps" and isinstance(value, list | tuple):
        return [_plain_step(step) for step in value]
    return arrays.stacked(value) if name == "x" else value


def _plain_step(step: object) -> object:
    if isinstance(step, Op):
        step = {"op": step.op, **{name: value for name, value in step if name in step.model_fields_set}}
    return plain(str(step.get("op")), step) if isinstance(step, Mapping) else step


def refuse_reserved(arguments: Mapping[str, Any]) -> None:
    if not _RESERVED.isdisjoint(arguments):
        raise ArgumentError(
            "batch, stacks, per_row and into are not arguments; use the batch and table methods, or out"
        )


def make_call(op: str, document: Arguments, card: str | None) -> Call:
    return read_call(op, document, partial(arrays.to_tensor, card=card) if card else arrays.to_tensor)


def run(transport: Transport, op: str, x: Any, arguments: Mapping[str, Any], out: Any) -> Flow[dict[str, Any]]:
    refuse_reserved(arguments)
    document, card, into = plain(op, {"x": x, **arguments}), transport.card(), None
    x, call = document.get("x"), make_call(op, document, card)
    if out is not None:
        arrays.require_writable(out)
        into = arrays.as_destination(out, list(call.tensors.values()), card)
    outputs = yield from splitting.send_whole(transport, call, into)
    if out is None:
        return {name: arrays.like(x, tensor) for name, tensor in outputs.items()}
    if MAIN_OUTPUT not in outputs:
        raise ArgumentError(f"out would receive {MAIN_OUTPUT}, but {op} returns {', '.join(outputs)}")
    if into and outputs[MAIN_OUTPUT].data is into.data:
        arrays.note_written(out)
    else:  # Only now that the result is whole, so that a retry can never see a half-written input.
        arrays.write_into(out, outputs[MAIN_OUTPUT])
    return {name: out if name == MAIN_OUTPUT else arrays.like(x, tensor) for name, tensor in outputs.items()}


def unpacked(transport: Transport, op: str, x: Any, arguments: Mapping[str, Any], out: Any) -> Flow[Any]:
    """The one output, or a tuple of them."""
    first, *others = (yield from run(transport, op, x, arguments, out)).values()
    return (first, *others) if others else first
