"""NF4 and FP4, with plain or nested scales, and LLM.int8."""

import json
from collections.abc import Iterator
from typing import Any

from quantwire.checkpoints.folder import Stored
from quantwire.checkpoints.formats.base import Settings, Unclaimed, is_size, matrix_shape
from quantwire.checkpoints.weights import Encoded, Weight, covering, run_op
from quantwire.transports.base import Flow, Transport
from quantwire_protocol.errors import ArgumentError, MalformedError, show
from quantwire_protocol.tensor import MAIN_OUTPUT, Tensor
from quantwire_protocol.weights import FLOAT_FORMATS, IN, require_stored

_ROW_MAJOR = 0


class _Nested(Encoded):
    """Its scales are codes too, with a table and scales of their own."""

    def nest(self, tensors: Unclaimed, state: Settings) -> "_Nested":
        self._block, self._offset = state.group("nested_blocksize")[IN] or 1, state.get("nested_offset")
        if type(self._offset) not in (int, float):
            raise state.refusal("nested_offset", "a number")
        self._table = tensors.small(f"{self.name}.nested_quant_map", FLOAT_FORMATS, (256,))
        outer, count = tensors.take(f"{self.name}.nested_absmax"), -(-self._files["scale"].shape[IN] // self._block)
        require_stored(show(outer.name), outer.file().spec, FLOAT_FORMATS, (count,))
        self._outer = outer.file()._replace(shape=(count,))
        return self

    def _scale_dtypes(self) -> tuple[str, ...]:
        return ("uint8",)

    def _scales(self, transport: Transport, span: range) -> Flow[Tensor]:
        width, codes = self.shape[IN], self._files["scale"]
        wanted = covering(range(span.start * width, span.stop * width), self._blocks[IN] or 1)
        outer = covering(wanted, self._block)
        start = outer.start * self._block
        decode = {"op": "decode_weight", "format": "bnb-nested", "scale": self._outer.rows(outer), "table": self._table}
        steps = [decode | {"block_size": self._block, "out_dtype": "float32"}, {"op": "scale", "bias": self._offset}]
        x = codes._replace(shape=codes.shape[IN:]).rows(range(start, wanted.stop))
        scales = (yield from run_op(transport, "chain", x, steps=steps))[MAIN_OUTPUT]
        return scales._replace(shape=x.shape).rows(range(wanted.start - start, wanted.stop - start))


def _state(tensors: Unclaimed, name: str) -> Settings:
    try:
        return Settings(name, json.loads(tensors.small(name, ("uint8",)).data.tobytes()))
    except (ValueError, RecursionError):
        raise MalformedError(f"{show(name)} does not hold JSON") from None


def _as_bytes(tensor: Stored) -> Stored:
    """For sharded training, the bytes may be stored as any dtype."""
    return tensor._replace(entry=tensor.entry._replace(code="U8", shape=(tensor.nbytes,)))


def _four_bits(settings: Settings, tensors: Unclaimed) -> Iterator[Weight]:
    suffix = f".quant_state.bitsandbytes__{settings.choice('bnb_4bit_quant_type', 'nf4', 'fp4', default='fp4')}"
    for name in tensors.prefixes(suffix):
        state = _state(tensors, name + suffix)
        if not is_size(state.get("blocksize")):
            raise state.refusal("blocksize", "a positive integer")
        shape: Any = state.block("shape")
        weight = (_Nested if state.get("nested_blocksize") else Encoded)(
            name,
            shape,
            "bnb-4bit",
            _as_bytes(tensors.take(name)),
            tensors.take(f"{name}.absmax"),
            blocks=state.group("blocksize"),
            table=tensors.small(f"{name}.quant_map", FLOAT_FORMATS, (16,)),
        )
        yield weight.nest(tensors, state) if isinstance(weight, _Nested) else weight


def _eight_bits(tensors: Unclaimed) -> Iterator[Weight]:
    for module in tensors.prefixes(".SCB"):
        order = f"{module}.weight_format"
        if order in tensors.tensors and tensors.small(order, ("uint8",), (1,)).data[0] != _ROW_MAJOR:
            raise ArgumentError(f"{show(order)} is a GPU's tiled order, which is not read; expected rows")
        x = tensors.take(f"{module}.weight")
        yield Encoded(x.name, matrix_shape(x), "bnb-int8", x, tensors.take(f"{module}.SCB"))


def read(settings: Settings, tensors: Unclaimed) -> Iterator[Weight]:
    if settings.get("load_in_8bit", settings.get("_load_in_8bit")):
        return _eight_bits(tensors)
    return _four_bits(settings, tensors)
