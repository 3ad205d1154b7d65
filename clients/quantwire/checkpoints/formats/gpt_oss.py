"""The MXFP4 experts of gpt-oss. A layer's are in one tensor, and each is stored transposed."""

from collections.abc import Iterator

from quantwire.checkpoints.folder import Stored
from quantwire.checkpoints.formats.base import Settings, Unclaimed
from quantwire.checkpoints.weights import Weight, run_op
from quantwire.transports.base import Flow, Transport
from quantwire_protocol.errors import ArgumentError, show
from quantwire_protocol.tensor import MAIN_OUTPUT, Tensor, end_to_end
from quantwire_protocol.weights import require_stored

_BLOCK, _BLOCK_BYTES = 32, 16


class _Experts(Weight):
    is_encoded = True

    def __init__(self, name: str, blocks: Stored, scales: Stored) -> None:
        self.name, self.shard, self._blocks, self._scales = name, blocks.path.name, blocks.file(), scales.file()
        if len(self._blocks.shape) != 4 or not blocks.nbytes:
            raise ArgumentError(f"{show(blocks.name)} is {self._blocks.spec}; expected [experts, out, blocks, 16]")
        experts, outputs, count, _ = self._blocks.shape
        require_stored(show(blocks.name), self._blocks.spec, ("uint8",), (experts, outputs, count, _BLOCK_BYTES))
        require_stored(show(scales.name), self._scales.spec, ("uint8", "float8_e8m0fnu"), (experts, outputs, count))
        self._scales = self._scales._replace(shape=(experts, outputs, count))
        self.shape, self.grain = (experts, count * _BLOCK, outputs), _BLOCK

    def floats(self, transport: Transport, span: range, dtype: str) -> Flow[Tensor]:
        """Each run of `_BLOCK` rows is one column of an expert's blocks."""
        experts, height, outputs = self.shape
        parts = []
        for expert in range(span.start // height, -(-span.stop // height)):
            first, last = max(span.start - expert * height, 0), min(span.stop - expert * height, height)
            x, scale = (
                file._replace(
                    start=file.start + expert * file.spec.nbytes // experts, shape=(outputs, height // per)
                ).columns(range(first // per, last // per))
                for file, per in ((self._blocks, _BLOCK // _BLOCK_BYTES), (self._scales, _BLOCK))
            )
            decoded = yield from run_op(transport, "decode_weight", x, format="gpt-oss", scale=scale, out_dtype=dtype)
            parts.append(decoded[MAIN_OUTPUT])
        return end_to_end(parts, (len(span), outputs))


def read(settings: Settings, tensors: Unclaimed) -> Iterator[Weight]:
    for name in tensors.prefixes("_blocks"):
        yield _Experts(name, tensors.take(f"{name}_blocks"), tensors.take(f"{name}_scales"))
