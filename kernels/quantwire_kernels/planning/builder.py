"""What a lowering works on: a tensor part-way through a chain, and the plan that is growing around it."""

from collections.abc import Callable
from math import prod
from typing import Any, NamedTuple

import numpy as np

from quantwire_kernels.plan import FIRST_INPUT, OUTPUTS, SCRATCH, Buffer, Check, Instruction, Pass, Plan
from quantwire_kernels.planning.fusion import Operand, Primitive, View, find_view, instruction
from quantwire_protocol.dtypes import BITS
from quantwire_protocol.errors import ArgumentError
from quantwire_protocol.tensor import Shape, Spec

PADDING = 128
"""Buffers start at multiples of this, so a kernel may round a buffer's length up to 16 elements."""


class Input(NamedTuple):
    """Stands for a tensor argument while a call is planned."""

    path: str
    position: int
    dtype: str
    shape: Shape
    is_column: bool

    @property
    def spec(self) -> Spec:
        return Spec(self.dtype, self.shape)

    @property
    def buffer(self) -> Buffer:
        return Buffer(FIRST_INPUT + self.position, 0, self.dtype, prod(self.shape))

    def __repr__(self) -> str:
        return "a tensor"


class Draft:
    """A plan under construction."""

    def __init__(self, operand_dtypes: frozenset[str]) -> None:
        self.operand_dtypes = operand_dtypes
        self.outputs: dict[str, tuple[Spec, Buffer]] = {}
        self.passes: list[Pass] = []
        self.last_passes: list[tuple[Buffer, Buffer]] = []
        self.checks: list[Check] = []
        self.zeroed: list[Buffer] = []
        self.status: Buffer | None = None
        self.place = ""
        """What starts a message about the step that is being lowered."""
        self._sizes = {OUTPUTS: 0, SCRATCH: 0}
        self._spare: list[Buffer] = []

    def allocate(self, dtype: str, length: int, space: int = SCRATCH, *, zeroed: bool = False) -> Buffer:
        buffer = Buffer(space, self._sizes[space], dtype, length)
        self._sizes[space] = buffer.stop + -buffer.stop % PADDING
        if zeroed:
            self.zeroed.append(buffer)
        return buffer

    def borrow(self, dtype: str, length: int) -> Buffer:
        """Scratch for x between two passes; however long a chain is, it takes turns with a few buffers."""
        for spare in self._spare:
            if (buffer := Buffer(SCRATCH, spare.offset, dtype, length)).stop <= spare.stop:
                self._spare.remove(spare)
                return buffer
        return self.allocate(dtype, length)

    def give_back(self, buffer: Buffer) -> None:
        if buffer.space == SCRATCH:
            self._spare.append(buffer)

    def output(self, name: str, dtype: str, shape: Shape) -> Buffer:
        buffer = self.allocate(dtype, prod(shape), OUTPUTS)
        self.outputs[name] = Spec(dtype, shape), buffer
        return buffer

    def check(self, tensor: Input, rule: Callable[[str, Any, str], object], dtype: str) -> None:
        name = self.place + tensor.path.rpartition(".")[2]
        self.checks.append(Check(tensor.path, tensor.spec, rule, dtype, name))

    def convert(self, source: Buffer, sink: Buffer, code: tuple[Instruction, ...] = ()) -> Buffer:
        if sink.length:
            self.passes.append(Pass(source, code, sink, "float32", 1, sink.length, sink.length, flat=True))
        return sink

    def fill(self, buffer: Buffer, value: float) -> None:
        self.convert(self.allocate("int8", buffer.length, zeroed=True), buffer, (Instruction("add", (), value),))

    def finish(self, inputs: tuple[str, ...]) -> Plan:
        for source, sink in self.last_passes:
            self.convert(source, sink)
        ordered = sorted(self.outputs.items(), key=lambda output: output[0] != "y")
        return Plan(
            inputs=inputs,
            outputs=tuple((name, spec, slice(at.offset, at.stop)) for name, (spec, at) in ordered),
            output_bytes=self._sizes[OUTPUTS],
            scratch_bytes=self._sizes[SCRATCH],
            zeroed=tuple(self.zeroed),
            passes=tuple(self.passes),
            checks=tuple(self.checks),
            status=self.status,
        )


class Flow:
    """Gathers primitives into a pass, and starts another wherever no one view serves them all."""

    def __init__(self, draft: Draft, source: Buffer, shape: Shape, work: str = "float32") -> None:
        self.draft = draft
        self.dtype = source.dtype
        self.shape = shape
        self.work = work
        self._source = source
        self._pending: list[Primitive] = []

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return prod(self.shape)

    def work_in(self, work: str) -> None:
        if work != self.work:
            self.materialize()
            self.work = work

    def relabel(self, dtype: str | None) -> None:
        spec = Spec(self.dtype, self.shape).relabel(dtype, "x_dtype")
        if spec.dtype != self.dtype:
            self._source = self.materialize()._replace(dtype=spec.dtype, length=prod(spec.shape))
            self.dtype, self.shape = spec

    def rounded(self, name: str, number: float) -> float:
        """An argument as the work type holds it."""
        with np.errstate(over="ignore"):
            value = float(np.dtype(self.work).type(float(number)))
        if not np.isfinite(value):
            raise ArgumentError(f"{name} is {float(number)}; expected a number that is finite in {self.work}")
        return value

    def apply(self, kind: str, by: Operand | float) -> None:
        if not isinstance(by, Operand):
            self.emit(Primitive(kind, number=by))
            return
        if self.work == "float32" and by.buffer.dtype not in self.draft.operand_dtypes:
            widened = self.draft.convert(by.buffer, self.draft.allocate("float32", by.buffer.length))
            by = Operand(widened, by.blocks)
        self.emit(Primitive(kind, (by,)))

    def refuse_nan(self) -> None:
        self.draft.status = self.draft.status or self.draft.allocate("int32", 1, OUTPUTS, zeroed=True)
        self.emit(Primitive("check", (Operand(self.draft.status, (0,) * self.rank),)))

    def cast(self, dtype: str) -> None:
        """Ends an op: its one rounding."""
        self.emit(Primitive("cast", dtype=dtype))
        self.dtype = dtype

    def emit(self, primitive: Primitive) -> None:
        if self.size and self._pending and self._view([*self._pending, primitive]) is None:
            self.materialize()
        self._pending.append(primitive)

    def materialize(self) -> Buffer:
        """Writes out what is pending."""
        if self._pending:
            last = self._pending[-1]
            sink = self.draft.borrow(last.dtype if last.kind == "cast" else self.work, self.size)
            self.store(sink)
            self.draft.give_back(self._source)
            self._source = sink
        return self._source

    def store(self, sink: Buffer | None) -> None:
        pending, self._pending = self._pending, []
        if not self.size:
            return
        view = self._view(pending)
        assert view is not None
        source, target = self._source, sink
        # A kernel cannot start a row or a block in the middle of a byte; float16 holds any 4-bit value.
        if self.work == "float32" and _splits_bytes(view):
            if BITS[source.dtype] == 4:
                source = self.draft.convert(source, self.draft.borrow("float16", self.size))
            if sink and BITS[sink.dtype] == 4:
                target = self.draft.borrow("float16", self.size)
        if target is sink and pending and pending[-1].kind == "cast":
            pending.pop()
        code = tuple(
            instruction(self._shape, view, self._ranked(primitive))
            for primitive in pending
            if primitive.kind != "cast" or primitive.dtype != self.work
        )
        rows = self.size // view.width
        self.draft.passes.append(Pass(source, code, target, self.work, rows, *view[1:]))
        if target and sink and target is not sink:
            self.draft.convert(target, sink)
            self.draft.give_back(target)
        if source is not self._source:
            self.draft.give_back(source)

    @property
    def _shape(self) -> Shape:
        return self.shape or (1,)

    def _ranked(self, primitive: Primitive) -> Primitive:
        if self.shape:
            return primitive
        return primitive._replace(operands=tuple(Operand(each.buffer, (0,)) for each in primitive.operands))

    def _view(self, primitives: list[Primitive]) -> View | None:
        return find_view(self._shape, [self._ranked(primitive) for primitive in primitives])


def _splits_bytes(view: View) -> bool:
    odd_rows = view.width % 2 and not view.flat
    return bool(odd_rows or (view.block != view.width and view.block % 2))
