"""Takes one tensor from the source to its outputs in the target, a piece at a time."""

from math import isfinite, lcm
from typing import Any, NamedTuple

import numpy as np

from quantwire.checkpoints.folder import Stored
from quantwire.checkpoints.formats import compressed_tensors
from quantwire.checkpoints.routes import Route
from quantwire.checkpoints.weights import Plain, Weight, run_op
from quantwire.files.tensor_file import TensorFile
from quantwire.splitting import Splitter
from quantwire.transports.base import Flow, Transport
from quantwire_protocol import ops, safetensors
from quantwire_protocol.dtypes import LIMITS
from quantwire_protocol.errors import ArgumentError
from quantwire_protocol.tensor import MAIN_OUTPUT, Blocks, Bytes, Spec, Tensor
from quantwire_protocol.weights import FORMATS, IN, OUT

PIECE_ELEMENTS = 2 << 20
"""With what the ops make of it, a piece stays in the last-level cache."""
_BEYOND_RANGE = "it holds values beyond the format's range"
_NVFP4_TOP = LIMITS["float8_e4m3fn"][1] * LIMITS["float4_e2m1fn"][1]


class Piece(NamedTuple):
    data: dict[str, Bytes]
    """What comes next in each output."""
    squares: float = 0
    squared_error: float = 0
    peak: float = 0


def _entry(spec: Spec) -> safetensors.Entry:
    return safetensors.Entry(safetensors.CODES[spec.dtype], spec.shape, 0, spec.nbytes)


class Transfer(Splitter[Piece]):
    name: str
    shard: str
    width: int
    outputs: dict[str, safetensors.Entry]

    def __init__(self, name: str, shard: str, matrix: tuple[int, ...], grain: int) -> None:
        self.name, self.shard, self.width = name, shard, matrix[IN]
        super().__init__(matrix[OUT], grain, PIECE_ELEMENTS // self.width)


class Copy(Transfer):
    def __init__(self, tensor: Stored) -> None:
        super().__init__(tensor.name, tensor.path.name, (tensor.nbytes, 1), 1)
        self.outputs = {tensor.name: tensor.entry}
        self._file = TensorFile(tensor.path, tensor.entry.start, "uint8", (tensor.nbytes,))

    def send_once(self, transport: Transport, span: range) -> Flow[Piece]:
        return Piece({self.name: self._file.rows(span).data})
        yield


def _peak(transport: Transport, x: Tensor) -> Flow[float]:
    found = yield from run_op(transport, "stats", x, per_tensor=True)
    least, greatest = (found[name].to_numpy().item() for name in ("min", "max"))
    if np.isnan(least):
        raise ArgumentError("it holds NaN")
    return float(max(-least, greatest))


class Survey(Transfer):
    """Finds the largest magnitude, and writes nothing."""

    def __init__(self, weight: Weight) -> None:
        super().__init__(weight.name, weight.shard, weight.matrix, weight.grain)
        self._weight, self.outputs = weight, {}

    def send_once(self, transport: Transport, span: range) -> Flow[Piece]:
        x = yield from self._weight.floats(transport, span, self._weight.dtype)
        if not isfinite(peak := (yield from _peak(transport, x))):
            raise ArgumentError("it holds an infinity")
        return Piece({}, peak=peak)


def global_scale_for(peak: float) -> float:
    """NVFP4's: the peak meets the largest element at the largest scale."""
    return float(np.float32(min(_NVFP4_TOP / peak, LIMITS["float32"][1]))) if peak else 1


def _measured(outputs: dict[str, Tensor], data: dict[str, Bytes], width: int) -> Piece:
    squares, errors = (outputs[name].to_numpy() for name in ("mean_square", "mean_square_error"))
    is_finite = np.isfinite(squares)  # Rows with an infinity of their own, as masks have, are not measured.
    if not np.isfinite(errors[is_finite]).all():
        raise ArgumentError(_BEYOND_RANGE)
    return Piece(data, *(width * float(each.sum(dtype=np.float64, where=is_finite)) for each in (squares, errors)))


class ToFloats(Transfer):
    def __init__(self, weight: Weight, dtype: str) -> None:
        self.outputs = {weight.name: _entry(Spec(dtype, weight.shape))}
        if isinstance(weight, Plain) and weight.shape[-1] > PIECE_ELEMENTS:  # A piece is at least a row.
            weight = weight.as_column()
        super().__init__(weight.name, weight.shard, weight.matrix, weight.grain)
        self._weight, self._dtype = weight, dtype

    def send_once(self, transport: Transport, span: range) -> Flow[Piece]:
        weight = self._weight
        x = yield from weight.floats(transport, span, weight.dtype if weight.dtype == self._dtype else "float32")
        if x.dtype != self._dtype:
            outputs = yield from run_op(transport, "encode_weight", x, format=self._dtype)
            return _measured(outputs, {self.name: outputs[MAIN_OUTPUT].data}, self.width)
        # Decoding has refused NaN, and only float16 is narrow enough for it to overflow.
        if not weight.is_encoded:
            yield from _peak(transport, x)
        elif x.dtype == "float16" and not isfinite((yield from _peak(transport, x))):
            raise ArgumentError(_BEYOND_RANGE)
        return Piece({self.name: x.data})


class ToQuantized(Transfer):
    def __init__(self, route: Route, blocks: Blocks, global_scale: float | None, *, signed_scales: bool) -> None:
        weight, format = route
        self._weight = weight
        self._arguments: dict[str, Any] = {
            "format": format,
            "global_scale": global_scale,
            "signed_scales": signed_scales,
        }
        self._arguments["block_size"] = blocks[IN] and list(blocks)
        grain = ops.EncodeWeight(**self._arguments).rows_together(2)
        super().__init__(weight.name, weight.shard, weight.matrix, lcm(weight.grain, grain or 1))
        stored = FORMATS[format].stored(Spec(weight.dtype, weight.shape), blocks)
        self._names = {output: compressed_tensors.tensor_name(weight.module, format, output) for output in stored}
        whole = {"shape": np.array(weight.shape, np.int64)} if compressed_tensors.stores_shape(format) else {}
        if global_scale:
            whole["global_scale"] = np.array([global_scale], np.float32)  # At rank 0, torch would divide in bfloat16.
        self._whole = {
            compressed_tensors.tensor_name(weight.module, format, name): Tensor.from_numpy(each)
            for name, each in whole.items()
        }
        self.outputs = {self._names[output]: _entry(spec) for output, spec in stored.items()}
        self.outputs |= {name: _entry(tensor.spec) for name, tensor in self._whole.items()}

    def send_once(self, transport: Transport, span: range) -> Flow[Piece]:
        x = yield from self._weight.floats(transport, span, self._weight.dtype)
        outputs = yield from run_op(transport, "encode_weight", x, **self._arguments)
        data = {name: outputs[output].data for output, name in self._names.items()}
        data |= {} if span.start else {name: tensor.data for name, tensor in self._whole.items()}
        return _measured(outputs, data, self.width)
