"""The raw bytes that follow a JSON header."""

from typing import Any, NamedTuple

from quantwire_protocol.batch import Joined
from quantwire_protocol.codecs.base import Part
from quantwire_protocol.tensor import Bytes, Shape, Tensor, Tensors

ALIGNMENT = 64


class Span(NamedTuple):
    """A tensor that lies in a payload, by its place there."""

    dtype: str
    shape: Shape
    data: slice


Placed = dict[str, Span | Tensor]


def cut(placed: dict[str, Any], payload: Bytes) -> Tensors:
    return {
        name: Tensor(dtype, shape, payload[data] if type(data) is slice else data)
        for name, (dtype, shape, data) in placed.items()
    }


class Payload:
    """Lays tensors out one after another, without copying them."""

    def __init__(self) -> None:
        self.parts: list[Part] = []
        self._size = 0

    def add(self, parts: list[Part], size: int) -> int:
        """Returns their offset."""
        if padding := -self._size % ALIGNMENT:
            self.parts.append(bytes(padding))
        self.parts += parts
        offset = self._size + padding
        self._size = offset + size
        return offset

    def describe(self, tensor: Tensor | Joined) -> dict[str, Any]:
        if isinstance(tensor, Tensor):
            offset = self.add([tensor.data.data], len(tensor.data))
        else:
            offset = self.add([part.data for part in tensor.parts], tensor.spec.nbytes)
        return {"dtype": tensor.dtype, "shape": tensor.shape, "offset": offset}
