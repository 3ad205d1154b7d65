"""A plan under construction: its buffers, its outputs and its passes so far."""

from collections.abc import Callable
from math import prod
from typing import NamedTuple

from quantwire_kernels.plan import (
    FIRST_INPUT,
    MAIN,
    Buffer,
    Given,
    Instruction,
    Number,
    Output,
    OwnSpace,
    Pass,
    Plan,
    Primitive,
    ValueRule,
)
from quantwire_kernels.sizes import Size, is_never_above
from quantwire_protocol.dtypes import BITS
from quantwire_protocol.tensor import MAIN_OUTPUT, Shape, Spec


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
        return Buffer(FIRST_INPUT + self.position, self.dtype, prod(self.shape))

    def __repr__(self) -> str:
        return "a tensor"


class PlanBuilder:
    def __init__(self, operand_dtypes: frozenset[str], inputs: int) -> None:
        self.operand_dtypes = operand_dtypes
        self.outputs: list[Output] = []
        self.passes: list[Pass] = []
        self.status: Buffer | None = None
        self.nan_refusal = ""
        self.place = ""
        """What starts a message about the step that is being lowered."""
        self.prefix = ""
        """What starts the paths of its arguments."""
        self.is_last_step = True
        self.is_part_of_table = False
        self._first_own = FIRST_INPUT + inputs
        self.main: Buffer | None = None
        self._own: dict[int, OwnSpace] = {}
        self._numbers: list[Number] = []
        self._last_conversions: list[tuple[Buffer, Buffer]] = []
        self._rules: list[ValueRule] = []
        self._zeroed: list[Buffer] = []
        self._spare: list[Buffer] = []

    def allocate(self, dtype: str, length: Size, *, is_scratch: bool = True, zeroed: bool = False) -> Buffer:
        buffer = Buffer(self._first_own + len(self._own), dtype, length)
        self._own[buffer.space] = OwnSpace(buffer, is_scratch)
        if zeroed:
            self._zeroed.append(buffer)
        return buffer

    def borrow(self, dtype: str, length: Size) -> Buffer:
        """Scratch for x between two passes; however long a chain is, it takes turns with a few buffers."""
        for spare in self._spare:
            if is_never_above(length * BITS[dtype], spare.length * BITS[spare.dtype]):
                self._spare.remove(spare)
                return Buffer(spare.space, dtype, length)
        return self.allocate(dtype, length)

    def give_back(self, buffer: Buffer) -> None:
        if (own := self._own.get(buffer.space)) and own.is_scratch:
            self._spare.append(own.buffer)

    def output(self, name: str, dtype: str, shape: Shape) -> Buffer:
        if name == MAIN_OUTPUT:
            buffer = self.main = Buffer(MAIN, dtype, prod(shape))
        else:
            buffer = self.allocate(dtype, prod(shape), is_scratch=False)
        self.outputs.append(Output(name, Spec(dtype, shape), buffer.space))
        return buffer

    def argument(self, name: str, value: float, convert: Callable[[float], float]) -> Number:
        """Other calls will bring other values. Beyond its sign, only `convert` may look at one."""
        convert(value)
        number = Number(self.prefix + name, value, convert)
        self._numbers.append(number)
        return number

    def constant(self, value: float) -> int:
        self._numbers.append(Number("", value, float))
        return len(self._numbers) - 1

    def index_of(self, number: Number | float) -> int:
        return self._numbers.index(number) if isinstance(number, Number) else self.constant(number)

    def require(self, rule: Callable[..., object], *given: Input | Number) -> None:
        """The rule takes an array for each input, and refuses what it must before anything runs."""
        taken = [Given(each.position, each.spec) if isinstance(each, Input) else self.index_of(each) for each in given]
        self._rules.append(ValueRule(rule, tuple(taken)))

    def convert(self, source: Buffer, sink: Buffer, code: tuple[Instruction, ...] = ()) -> Buffer:
        if sink.length:
            self.passes.append(Pass(source, code, sink, "float32", 1, sink.length, sink.length, flat=True))
        return sink

    def in_float32(self, source: Buffer) -> Buffer:
        return source if source.dtype == "float32" else self.convert(source, self.allocate("float32", source.length))

    def convert_last(self, source: Buffer, sink: Buffer) -> None:
        """For a source that a pass yet to come will fill."""
        self._last_conversions.append((source, sink))

    def fill(self, buffer: Buffer, value: float) -> None:
        zeros = self.allocate("int8", buffer.length, zeroed=True)
        self.convert(zeros, buffer, (Instruction(Primitive.ADD, number=self.constant(value)),))

    def finish(self) -> Plan:
        for source, sink in self._last_conversions:
            self.convert(source, sink)
        return Plan(
            outputs=tuple(sorted(self.outputs, key=lambda output: output.space)),
            main=self.main,
            own=tuple(self._own.values()),
            numbers=tuple(self._numbers),
            zeroed=tuple(self._zeroed),
            passes=tuple(self.passes),
            rules=tuple(self._rules),
            status=self.status,
            nan_refusal=self.nan_refusal,
        )
