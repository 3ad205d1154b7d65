"""What a lowering works on: a tensor part-way through a chain, which notes what is done to it."""

from math import prod

from quantwire_kernels.plan import BLOCK_REDUCTIONS, Access, Bands, Buffer, Instruction, Number, Pass, Primitive
from quantwire_kernels.planning.builder import PlanBuilder
from quantwire_kernels.planning.fusion import Operand, Pending, View, find_view, instruction
from quantwire_kernels.sizes import DependsOnRowsError, RowSize, blocks_in
from quantwire_protocol.dtypes import BITS
from quantwire_protocol.errors import ArgumentError
from quantwire_protocol.tensor import MAIN_OUTPUT, WHOLE, Blocks, Shape, Spec

_BAND_ROWS = 256
_NAN_HAS_NO_CODE = (
    "x holds NaN, which has no integer or 4-bit float code; replace it first, or quantize to an 8-bit float"
)


class Traced:
    """Gathers primitives into a pass, and starts another wherever no one view serves them all."""

    def __init__(self, builder: PlanBuilder, source: Buffer, shape: Shape, work: str = "float32") -> None:
        self.builder = builder
        self.dtype = source.dtype
        self.shape = shape
        self.work = work
        self.relabelled: dict[str, str] = {}
        """What each storage dtype has been said to hold."""
        self.is_column = False
        """Whether these are a table's values as they came, whose dtype tag other tools may have dropped."""
        self._source = source
        self._pending: list[Pending] = []
        self._pitch = 0
        """The source's last axis, if only the start of it is kept."""

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return prod(self.shape)

    def work_in(self, work: str) -> None:
        """float64 steps never fuse, so each is summed as it would be alone, whichever kernel takes it."""
        if work != self.work or work == "float64":
            self.materialize()
            self.work = work

    def relabel(self, dtype: str | None) -> None:
        spec = Spec(self.dtype, self.shape).relabel(dtype, "x_dtype")
        if spec.dtype != self.dtype:
            self._source = self.materialize()._replace(dtype=spec.dtype, length=prod(spec.shape))
            self.relabelled[self.dtype] = spec.dtype
            self.dtype, self.shape = spec

    def restart(self, source: Buffer, shape: Shape) -> None:
        """Goes on from values that the lowering has made of these. Nothing may be pending."""
        self._source, self.dtype, self.shape, self.is_column = source, source.dtype, shape, False

    def apply(self, primitive: Primitive, by: Operand | Number | float) -> None:
        if not isinstance(by, Operand):
            self.emit(Pending(primitive, number=self.builder.index_of(by)))
            return
        if self.work == "float32" and by.buffer.dtype not in self.builder.operand_dtypes:
            by = Operand(self.builder.in_float32(by.buffer), by.blocks)
        self.emit(Pending(primitive, (by,)))

    def look_up(self, table: Buffer) -> None:
        """The table has an entry for every code, so that no data can point outside it."""
        if self.dtype not in ("uint4", "uint8") or table.length != 1 << BITS[self.dtype]:
            raise ArgumentError(f"a table of {table.length} values cannot decode {self.dtype}")
        self.apply(Primitive.LOOKUP, Operand(table, (WHOLE,) * self.rank))

    def refuse_nan(self, refusal: str = _NAN_HAS_NO_CODE) -> None:
        self.builder.nan_refusal = refusal
        self.builder.status = self.builder.status or self.builder.allocate("int32", 1, is_scratch=False, zeroed=True)
        self.emit(Pending(Primitive.FLAG_NAN, (Operand(self.builder.status, (WHOLE,) * self.rank),)))

    def cast(self, dtype: str) -> None:
        """Ends an op: its one rounding."""
        self.emit(Pending(Primitive.CAST, dtype=dtype))
        self.dtype, self.is_column = dtype, False

    def keep_first(self, size: int) -> None:
        """Of the last axis. Nothing is copied for it, unless a later step needs that."""
        if size == self.shape[-1] or not self.size:
            self.shape = (*self.shape[:-1], size)
            return
        source = self.materialize()
        if BITS[source.dtype] == 4:  # A row may start in the middle of a byte.
            self._source = self.builder.convert(source, self.builder.borrow("float16", self.size))
        self._pitch, self.shape = self.shape[-1], (*self.shape[:-1], size)

    def result(self, dtype: str, shape: Shape) -> Buffer:
        """For an op that stores its own `y`."""
        builder = self.builder
        return (
            builder.output(MAIN_OUTPUT, dtype, shape) if builder.is_last_step else builder.allocate(dtype, prod(shape))
        )

    def pack_signs(self) -> None:
        """Ends an op, and stores its result."""
        self.emit(Pending(Primitive.PACK_SIGNS))
        shape = (*self.shape[:-1], blocks_in(self.shape[-1], 8))
        self.store(sink := self.result("uint8", shape))
        self.restart(sink, shape)

    def bounds(self, axis: int, block: int) -> "Traced":
        """The least and the greatest value of each block along an axis. They lie side by side on the last one."""
        bands, width = Bands(block, self.shape[axis]), prod(self.shape[axis + 1 :])
        shape = (*self.shape[:axis], bands.per_period, *self.shape[axis + 1 : -1], 2 * self.shape[-1])
        pairs = self.builder.allocate(self.work, prod(shape))
        code = (Instruction(Primitive.COLUMN_BOUNDS, (Access(pairs),)),)
        rows = prod(self.shape[: axis + 1])
        self.builder.passes.append(Pass(self.materialize(), code, None, self.work, rows, width, width, bands=bands))
        return Traced(self.builder, pairs, shape, self.work)

    def merged_rows(self, blocks: Blocks) -> tuple["Traced", Blocks]:
        """A tensor in which each block lies within one row, and its blocks."""
        merged = self.reshaped(self.shape)
        for axis, block in enumerate(blocks[:-1]):
            size = self.shape[axis]
            if block is WHOLE or (
                block > 4 * _BAND_ROWS and block >= size > 4 * _BAND_ROWS
            ):  # One long band would be one thread's work.
                merged = merged.bounds(axis, _BAND_ROWS) if size > 4 * _BAND_ROWS else merged
                merged = merged.bounds(axis, merged.shape[axis]) if size > 1 else merged
            elif block != 1:
                merged = merged.bounds(axis, block)
        values_per_column, last = merged.shape[-1] // self.shape[-1], blocks[-1]
        return merged, (*(1,) * (self.rank - 1), last if last is WHOLE else last * values_per_column)

    def reshaped(self, shape: Shape) -> "Traced":
        """Another reader of the same values."""
        return Traced(self.builder, self.materialize(), shape, self.work)

    def emit(self, pending: Pending) -> None:
        if self.size and (self._pending or self._pitch) and self._view([*self._pending, pending]) is None:
            self.materialize()
        self._pending.append(pending)

    def materialize(self) -> Buffer:
        """Writes out what is pending."""
        if self._pending or self._pitch:
            last = self._pending[-1] if self._pending else Pending(Primitive.CAST, dtype=self.dtype)
            sink = self.builder.borrow(last.dtype if last.primitive is Primitive.CAST else self.work, self.size)
            self.store(sink)
            self.builder.give_back(self._source)
            self._source = sink
        return self._source

    def store(self, sink: Buffer | None) -> None:
        pending, self._pending = self._pending, []
        if not self.size:
            return
        view = self._view(pending)
        assert view is not None
        if isinstance(view.width, RowSize) and not _takes_any_width(view, pending, sink):
            raise DependsOnRowsError
        source, target = self._source, sink
        # A kernel cannot start a row or a block in the middle of a byte; float16 holds any 4-bit value.
        if self.work == "float32" and _splits_bytes(view):
            if BITS[source.dtype] == 4:
                source = self.builder.convert(source, self.builder.borrow("float16", self.size))
            if sink and BITS[sink.dtype] == 4:
                target = self.builder.borrow("float16", self.size)
        if target is sink and pending and pending[-1].primitive is Primitive.CAST:
            pending.pop()
        code = tuple(
            instruction(self._shape, view, self._ranked(each))
            for each in pending
            if each.primitive is not Primitive.CAST or each.dtype != self.work
        )
        rows = prod(self._shape[: view.split])
        pitch, self._pitch = self._pitch if self.rank > 1 else 0, 0
        self.builder.passes.append(
            Pass(source, code, target, self.work, rows, view.width, view.block, view.flat, None, pitch)
        )
        if target and sink and target is not sink:
            self.builder.convert(target, sink)
            self.builder.give_back(target)
        if source is not self._source:
            self.builder.give_back(source)

    @property
    def _shape(self) -> Shape:
        return self.shape or (1,)

    def _ranked(self, pending: Pending) -> Pending:
        if self.shape:
            return pending
        return pending._replace(operands=tuple(Operand(each.buffer, (WHOLE,)) for each in pending.operands))

    def _view(self, pending: list[Pending]) -> View | None:
        return find_view(self._shape, [self._ranked(each) for each in pending], is_truncated=bool(self._pitch))


def _takes_any_width(view: View, pending: list[Pending], sink: Buffer | None) -> bool:
    """Back ends choose their tiles by the width of a row, and by that of a block which they must hold."""
    holds_it_all = sink and view.block == view.width and any(each.primitive in BLOCK_REDUCTIONS for each in pending)
    return view.flat and not holds_it_all


def _splits_bytes(view: View) -> bool:
    odd_rows = not view.flat and view.width % 2
    return bool(odd_rows or (view.block != view.width and view.block % 2))
