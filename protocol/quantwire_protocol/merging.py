"""Puts together outputs that sum up rows, from those of pieces of the rows."""

from collections.abc import Collection, Mapping

import numpy as np

from quantwire_protocol.errors import ArgumentError
from quantwire_protocol.ops import OPS, Combine
from quantwire_protocol.tensor import Tensor, Tensors


def summing(outputs: Collection[str]) -> Mapping[str, Combine] | None:
    """How these outputs merge, if they are those of an op that sums up its rows."""
    by_rows = {Combine.CONCATENATE, Combine.NEVER}
    found = (op.outputs for op in OPS.values() if op.outputs.keys() == set(outputs))
    return next((each for each in found if by_rows.isdisjoint(each.values())), None)


class Summary:
    """Means and variances are float64 until the end."""

    def __init__(self, combines: Mapping[str, Combine]) -> None:
        self._combines = combines
        self._first: Tensors = {}
        self._total: dict[str, np.ndarray] = {}
        self._rows = 0

    def add(self, rows: int, outputs: Tensors) -> None:
        if not rows:
            return
        more = {name: tensor.on_host().to_numpy().astype(np.float64) for name, tensor in outputs.items()}
        self._first, self._rows = self._first or outputs, self._rows + rows
        for name, tensor in outputs.items():
            if tensor.shape != (before := self._first[name].shape):
                raise ArgumentError(f"these rows are {tensor.shape[-1]} wide, and those before them {before[-1]}")
        with np.errstate(all="ignore"):
            self._total = {name: self._merged(name, more, rows / self._rows) for name in more} if self._total else more

    def _merged(self, name: str, more: dict[str, np.ndarray], share: float) -> np.ndarray:
        before, new = self._total[name], more[name]
        match self._combines[name]:
            case Combine.MIN:
                merged = np.minimum(before, new)
            case Combine.MAX:
                merged = np.maximum(before, new)
            case Combine.MEAN:
                merged = np.where(before == new, new, before * (1 - share) + new * share)
            case Combine.VARIANCE:
                (mean,) = (each for each in more if self._combines[each] is Combine.MEAN)
                merged = (before + (self._total[mean] - more[mean]) ** 2 * share) * (1 - share) + new * share
            case Combine.CONCATENATE | Combine.NEVER:
                raise AssertionError(f"{name} does not sum up its rows")
        return np.asarray(merged)

    def result(self) -> Tensors:
        if not self._rows:
            raise ArgumentError("there is no row to reduce over; expected at least one that is not null")
        with np.errstate(over="ignore"):
            return {name: Tensor.from_numpy(self._total[name].astype(each.dtype)) for name, each in self._first.items()}
