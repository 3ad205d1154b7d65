"""Cuts a stored tensor along its leading axis wherever that cannot change the result, and sends the slabs."""

from collections.abc import Callable, Iterator
from math import lcm
from typing import Any

import numpy as np

from quantwire import arrays
from quantwire.files.run import PIECE_BYTES, Job, overlapped
from quantwire.files.tensor_file import Stored
from quantwire_protocol.call import combine, freeze, parse_op, separate
from quantwire_protocol.codecs.json_text import tensor_reader
from quantwire_protocol.errors import TooLargeError
from quantwire_protocol.ops.rows import row_rule
from quantwire_protocol.tensor import WHOLE, Tensor, Tensors


def results(job: Job, x: Stored, sibling: Callable[[str], Stored], share: float) -> Iterator[Tensors]:
    """The outputs for each run of x's rows, in order."""

    def resolve(value: Any) -> Stored | np.ndarray:
        if isinstance(value, str):
            return sibling(value)
        return value if isinstance(value, np.ndarray) else tensor_reader({})(value).to_numpy()

    arguments = arrays.plain(job.op, job.arguments)
    tensors = separate(job.op, arguments, resolve)
    if job.pipeline_grain is None:
        grain, followers = row_rule(parse_op(job.op, freeze(arguments), tensors), len(x.shape))
    else:
        grain, followers = job.pipeline_grain, {}
    rows = x.shape[0] if x.shape else 1
    # A tensor of the wrong length goes whole, for the server to refuse.
    if any(tensors[path].shape[0] != -(-rows // (covers or rows or 1)) for path, covers in followers.items()):
        grain = WHOLE
    grain = lcm(grain, 2)  # Whole bytes of 4-bit values.

    def call(span: range) -> list[Tensors]:
        def cut(path: str, tensor: Stored | np.ndarray) -> np.ndarray:
            covers = followers.get(path) if grain else None
            part = slice(span.start // covers, -(-span.stop // covers)) if covers else None
            return tensor.read(part) if isinstance(tensor, Stored) else tensor if part is None else tensor[part]

        given = combine(
            job.op, arrays.plain(job.op, arguments), {path: cut(path, each) for path, each in tensors.items()}
        )
        try:
            outputs = job.client.run(job.op, x.read(slice(span.start, span.stop) if grain else None), **given)
        except TooLargeError:
            if not grain or len(span) <= grain:
                raise
            middle = max(len(span) // 2 // grain, 1) * grain
            return call(span[:middle]) + call(span[middle:])
        return [{name: Tensor.from_numpy(array) for name, array in outputs.items()}]

    step = max(PIECE_BYTES * rows // max(x.spec.nbytes, 1) // grain, 1) * grain if grain else max(rows, 1)
    spans = [range(start, min(start + step, rows)) for start in range(0, max(rows, 1), step)]
    for span, outputs in zip(spans, overlapped(call, spans), strict=True):
        yield from outputs
        job.advance(len(span), share / len(spans))


def joined(shape: tuple[int, ...] | None, more: Tensor) -> tuple[int, ...]:
    return more.shape if shape is None else (shape[0] + more.shape[0], *more.shape[1:])
