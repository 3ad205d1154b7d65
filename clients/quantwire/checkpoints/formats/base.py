"""What a format's file works with: its settings in the config, and the tensors that are still unclaimed."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from quantwire.checkpoints.folder import Stored
from quantwire_protocol.errors import ArgumentError, show
from quantwire_protocol.tensor import WHOLE, Blocks, Shape, Tensor
from quantwire_protocol.weights import FLOAT_FORMATS, require_stored

_SMALL_BYTES = 16 << 20


class Settings:
    """An object within `quantization_config`."""

    def __init__(self, place: str, values: object) -> None:
        if not isinstance(values, dict):
            raise ArgumentError(f"{place} is {show(values)}; expected an object")
        self._place, self._values = place, values

    def get(self, name: str, default: Any = None) -> Any:
        return default if self._values.get(name) is None else self._values[name]

    def names(self) -> list[str]:
        return list(self._values)

    def within(self, name: str) -> "Settings":
        return Settings(f"{self._place}.{name}", self.get(name, {}))

    def refusal(self, name: str, expected: str) -> ArgumentError:
        return ArgumentError(f"{self._place}.{name} is {show(self.get(name))}, which is not read; expected {expected}")

    def choice(self, name: str, *known: Any, default: Any = None) -> Any:
        """Text is compared in lower case."""
        value = self.get(name, default)
        if (value := value.lower() if isinstance(value, str) else value) not in known:
            raise self.refusal(name, " or ".join("none" if each is None else str(each) for each in known))
        return value

    def require_empty(self, name: str) -> None:
        if self.get(name):
            raise self.refusal(name, "none")

    def group(self, name: str) -> Blocks:
        if (size := self.get(name)) != -1 and not is_size(size):
            raise self.refusal(name, "a positive integer, or -1")
        return 1, WHOLE if size == -1 else size

    def block(self, name: str) -> Blocks:
        if not isinstance(sizes := self.get(name), list) or len(sizes) != 2 or not all(map(is_size, sizes)):
            raise self.refusal(name, "two positive integers")
        return tuple(sizes)


def is_size(value: object) -> bool:
    return type(value) is int and 0 < value < 1 << 31


@dataclass
class Unclaimed:
    tensors: dict[str, Stored]
    dropped: int = 0
    """Tensors that calibrate activations for the source's format, and mean nothing in another."""

    def prefixes(self, suffix: str) -> Iterator[str]:
        return (name.removesuffix(suffix) for name in list(self.tensors) if name.endswith(suffix))

    def take(self, name: str) -> Stored:
        if name not in self.tensors:
            raise ArgumentError(f"the tensor {show(name)} is missing, which the config's format requires")
        return self.tensors.pop(name)

    def small(self, name: str, dtypes: tuple[str, ...], shape: Shape | None = None) -> Tensor:
        """One that is read whole."""
        tensor = self.take(name)
        require_stored(show(name), tensor.file().spec, dtypes, shape or (min(tensor.nbytes, _SMALL_BYTES),))
        return tensor.file().rows()

    def number(self, name: str) -> float:
        if not np.isfinite(value := float(self.small(name, FLOAT_FORMATS, (1,)).to_numpy().item())):
            raise ArgumentError(f"{show(name)} is {'NaN' if np.isnan(value) else value}; expected a finite number")
        return value

    def group_index(self, name: str, width: int, blocks: Blocks) -> Tensor | None:
        """None where the groups lie in order, which is quicker to decode."""
        if name not in self.tensors:
            return None
        indices = self.small(name, ("int32",), (width,))._replace(shape=(width,))
        found, in_order = indices.to_numpy(), np.arange(width) // (blocks[1] or width)
        if (outside := (found < 0) | (found > in_order[-1])).any():
            raise ArgumentError(f"{show(name)} holds {found[outside][0]}; expected 0 to {in_order[-1]}")
        return None if np.array_equal(found, in_order) else indices

    def drop(self, *suffixes: str) -> None:
        for name in [name for name in self.tensors if name.endswith(suffixes)]:
            del self.tensors[name]
            self.dropped += 1


def matrix_shape(tensor: Stored) -> Shape:
    if len(shape := tensor.file().shape) != 2:
        raise ArgumentError(f"{show(tensor.name)} is {tensor.file().spec}; expected a matrix")
    return shape
