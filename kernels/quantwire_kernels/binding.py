"""What a plan leaves open, filled in for one call: the sizes that follow x's rows, and the values of its numbers."""

from array import array
from collections.abc import Mapping
from typing import NamedTuple

from quantwire_kernels.plan import MAIN, Plan, padded
from quantwire_kernels.sizes import size_at
from quantwire_protocol.errors import ArgumentError
from quantwire_protocol.tensor import Bytes, Spec, Tensor, Tensors


class Place(NamedTuple):
    """Where one of a plan's own spaces lies: in scratch, or among the further outputs."""

    is_scratch: bool
    span: slice


def spec_at(spec: Spec, rows: int) -> Spec:
    dtype, shape = spec
    return Spec(dtype, (size_at(shape[0], rows), *shape[1:])) if shape else spec


class Binding:
    __slots__ = (
        "further_bytes",
        "grids",
        "main_bytes",
        "numbers",
        "outputs",
        "places",
        "plan",
        "rows",
        "scratch_bytes",
        "words",
    )

    def __init__(self, plan: Plan, rows: int = 0, given: Mapping[str, float] = {}) -> None:
        """`given` holds arguments by path, in place of those that the plan was made with."""
        self.plan, self.rows = plan, rows
        self.numbers = [convert(given.get(path, value)) for path, value, convert in plan.numbers]
        self.words = array("i", array("f", self.numbers).tobytes())
        """The bits of each number as a float32."""
        self.grids = [pass_.grid(rows) for pass_ in plan.passes]
        self.outputs = {name: spec_at(spec, rows) for name, spec, _ in plan.outputs}
        self.main_bytes = plan.main.bytes_at(rows) if plan.main else 0
        self.further_bytes = self.scratch_bytes = 0
        self.places: dict[int, Place] = {}
        for buffer, is_scratch in plan.own:
            start, size = self.scratch_bytes if is_scratch else self.further_bytes, buffer.bytes_at(rows)
            self.places[buffer.space] = Place(is_scratch, slice(start, start + size))
            if is_scratch:
                self.scratch_bytes += padded(size)
            else:
                self.further_bytes += padded(size)

    def results(self, main: Bytes, further: Bytes) -> Tensors:
        """The outputs, from the memory that a back end has filled."""
        plan, places = self.plan, self.places
        if plan.status and further[places[plan.status.space].span.start]:
            raise ArgumentError(plan.nan_refusal)
        results = {}
        for name, _, space in plan.outputs:
            dtype, shape = self.outputs[name]
            results[name] = Tensor(dtype, shape, main if space == MAIN else further[places[space].span])
        return results
