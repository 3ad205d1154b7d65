"""A source's tensor of real numbers, plain or encoded, which is read some rows at a time."""

from abc import ABC, abstractmethod
from copy import copy
from math import gcd, lcm, prod
from typing import Any

from quantwire import calls
from quantwire.checkpoints.folder import Stored
from quantwire.files.tensor_file import TensorFile
from quantwire.transports.base import Flow, Transport
from quantwire_protocol.errors import ArgumentError, show
from quantwire_protocol.tensor import MAIN_OUTPUT, WHOLE, Blocks, Shape, Spec, Tensor, Tensors
from quantwire_protocol.weights import FORMATS, IN, OUT, Packing, require_stored


def run_op(transport: Transport, op: str, x: Tensor, **arguments: Any) -> Flow[Tensors]:
    (outputs,) = yield from transport.send(calls.make_call(op, calls.plain(op, {"x": x, **arguments}), None))
    return outputs


def covering(span: range, block: int) -> range:
    return range(span.start // block, -(-span.stop // block))


class Weight(ABC):
    name: str
    shape: Shape
    dtype: str
    """What a loader makes of it."""
    shard: str
    is_encoded = False
    grain = 1
    """Pieces start at multiples of this many rows."""

    @property
    def module(self) -> str:
        return self.name.removesuffix(".weight")

    @property
    def matrix(self) -> Shape:
        """The rows and the width that it is cut by."""
        return prod(self.shape[:-1]), self.shape[-1]

    @abstractmethod
    def floats(self, transport: Transport, span: range, dtype: str) -> Flow[Tensor]:
        """These rows, as a matrix. `dtype` is what they are decoded to, if they need it."""


class Plain(Weight):
    def __init__(self, tensor: Stored) -> None:
        self.name, self.shard, self._file = tensor.name, tensor.path.name, tensor.file()
        self.dtype, self.shape = self._file.spec

    def as_column(self) -> "Plain":
        column = copy(self)
        column.shape = prod(self.shape), 1
        return column

    def floats(self, transport: Transport, span: range, dtype: str) -> Flow[Tensor]:
        return self._file._replace(shape=self.matrix).rows(span)
        yield


class Encoded(Weight):
    """Its tensors are checked against its shape at once, so that a fault shows before any work."""

    is_encoded = True

    def __init__(
        self,
        name: str,
        shape: Shape,
        format: str,
        x: Stored,
        scale: Stored,
        zero_point: Stored | None = None,
        *,
        blocks: Blocks | None = None,
        **arguments: Any,
    ) -> None:
        """`arguments` are those of `decode_weight` that are the same for every row."""
        self.name, self.shape, self.shard = name, shape, x.path.name
        self._layout = layout = FORMATS[format]
        self._blocks, self._arguments = blocks or layout.blocks, {"format": format, **arguments}
        if len(shape) != 2 or min(shape) < 1:
            raise ArgumentError(f"{show(name)} would have shape {list(shape)}; expected a matrix")
        stored, given = layout.stored(Spec("float32", shape), self._blocks), {MAIN_OUTPUT: x, "scale": scale}
        self._files: dict[str, TensorFile] = {}
        for output, tensor in (given | ({"zero_point": zero_point} if zero_point else {})).items():
            dtypes = self._scale_dtypes() if output == "scale" else (stored[output].dtype,)
            require_stored(show(tensor.name), tensor.file().spec, dtypes, stored[output].shape)
            self._files[output] = tensor.file()._replace(shape=stored[output].shape)
        if layout.is_flat:
            run = lcm(self._blocks[IN] or 1, self._per_word(layout.packing, IN))
            self.grain = run // gcd(run, shape[IN])
        else:
            self.grain = lcm(self._blocks[OUT] or 1, self._per_word(layout.zero_point, OUT))

    def _scale_dtypes(self) -> tuple[str, ...]:
        return self._layout.scale_dtypes

    def _per_word(self, packing: Packing | None, axis: int) -> int:
        return packing.per_word(self._layout.element) if packing and packing.axis == axis else 1

    def _part(self, output: str, span: range, packing: Packing | None, blocks: Blocks = (1, 1)) -> Tensor:
        """Of a stored tensor, what goes with these rows of the weight."""
        file = self._files[output]
        if self._layout.is_flat:
            elements = range(span.start * self.shape[IN], span.stop * self.shape[IN])
            flat = file._replace(shape=file.shape[IN:])
            return flat.rows(covering(elements, (blocks[IN] or 1) * self._per_word(packing, IN)))
        span = covering(span, (blocks[OUT] or self.shape[OUT]) * self._per_word(packing, OUT))
        return file.columns(span) if self._layout.is_transposed else file.rows(span)

    def _scales(self, transport: Transport, span: range) -> Flow[Tensor]:
        return self._part("scale", span, None, self._blocks)
        yield

    def floats(self, transport: Transport, span: range, dtype: str) -> Flow[Tensor]:
        layout = self._layout
        outputs = yield from run_op(
            transport,
            "decode_weight",
            self._part(MAIN_OUTPUT, span, layout.packing),
            scale=(yield from self._scales(transport, span)),
            zero_point=layout.zero_point and self._part("zero_point", span, layout.zero_point),
            block_size=[
                size if block is WHOLE else block for size, block in zip(self.shape, self._blocks, strict=True)
            ],
            width=self.shape[IN],
            out_dtype=dtype,
            **self._arguments,
        )
        return outputs[MAIN_OUTPUT]
