"""Where the bytes lie that a JSON header describes: after it, or in shared memory."""

from typing import Any, NamedTuple

from quantwire_protocol.batch import Joined
from quantwire_protocol.codecs.base import Part
from quantwire_protocol.codecs.windows import Regions, Window
from quantwire_protocol.tensor import Bytes, Shape, Spec, Tensor, Tensors

ALIGNMENT = 64


class Span(NamedTuple):
    """A tensor by its place in a payload or in a region."""

    dtype: str
    shape: Shape
    data: slice | Window


Placed = dict[str, Span | Tensor]


def data_at(place: Any, payload: Bytes, regions: Regions) -> Any:
    return payload[place] if type(place) is slice else regions.view(place) if type(place) is Window else place


def cut(placed: dict[str, Any], payload: Bytes, regions: Regions) -> Tensors:
    tensors = {}
    for name, (dtype, shape, data) in placed.items():
        tensors[name] = Tensor(dtype, shape, payload[data] if type(data) is slice else data_at(data, payload, regions))
    return tensors


class Room:
    """Shared memory that a call offers for its outputs. With a spec, it is for a `y` of that spec alone."""

    def __init__(self, window: Window, data: Bytes, spec: Spec | None) -> None:
        self._window, self._data, self._spec = window, data, spec
        self._y: Bytes | None = None
        self._used = 0

    def for_y(self, spec: Spec) -> Bytes | None:
        if self._spec in (None, spec) and spec.nbytes <= len(self._data):
            self._y, self._used = self._data[: spec.nbytes], spec.nbytes
        return self._y

    def take(self, data: Bytes) -> Window | None:
        """Copies it in, if it is not there already and there is room."""
        start = 0 if data is self._y else self._used + -self._used % ALIGNMENT
        if data is not self._y:
            if self._spec or start + len(data) > len(self._data):
                return None
            self._data[start : start + len(data)], self._used = data, start + len(data)
        return Window(self._window.region, self._window.offset + start, len(data))


class Payload:
    """Lays tensors out one after another, without copying them."""

    def __init__(self, room: Room | None = None) -> None:
        self.parts: list[Part] = []
        self._size, self._room = 0, room

    def add(self, parts: list[Part], size: int) -> int:
        """Returns their offset."""
        if padding := -self._size % ALIGNMENT:
            self.parts.append(bytes(padding))
        self.parts += parts
        offset = self._size + padding
        self._size = offset + size
        return offset

    def describe(self, tensor: Tensor | Joined) -> dict[str, Any]:
        dtype, shape = tensor[:2]
        parts = [tensor.data] if isinstance(tensor, Tensor) else tensor.parts
        window = parts[0] if type(parts[0]) is Window else self._room and len(parts) == 1 and self._room.take(parts[0])
        if window:
            return {"dtype": dtype, "shape": shape, "offset": window.offset, "region": window.region}
        return {"dtype": dtype, "shape": shape, "offset": self.add([each.data for each in parts], sum(map(len, parts)))}
