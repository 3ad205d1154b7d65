"""A pass as the records that the kernel reads, with its tile sizes and its workspace laid out.

The records form segments, each of which starts with a load. A segment is either a run of opcodes that ends in a
store, or a reduction of the rows that the load points to, followed by a record for each thing that it stores.
"""

from enum import IntEnum, auto
from itertools import accumulate
from typing import Any, NamedTuple, assert_never

import numpy as np

from quantwire_kernels.backends.cpu.machine import LANES, SLOT, Opcode
from quantwire_kernels.backends.cpu.reductions import Reduction
from quantwire_kernels.plan import BLOCK_REDUCTIONS, NORMS, Access, Buffer, Grid, Instruction, Pass, Primitive, RowTerm
from quantwire_kernels.sizes import MANY_ROWS
from quantwire_protocol.dtypes import BITS, LIMITS

TILE = 2048
"""Elements worked on together: with its operands, a tile stays in the first-level cache."""
PIECE = 16384
"""The longest stretch for which operands are laid out at once."""
SPARE = 2 * TILE + 256
"""Room for a copy of a tile of short rows."""
STAGE_BYTES = 8 * LANES
_MAX_TERMS = 8


class Place(IntEnum):
    """What a record's address is."""

    MEMORY = auto()
    """It moves along with the elements, as does HELD."""
    HELD = auto()
    STAGING = auto()
    NUMBER = auto()
    FIXED = auto()
    PER_ROW = auto()
    PER_BLOCK = auto()
    PER_ELEMENT = auto()


def _layout(integers: str, *others: Any) -> np.dtype[Any]:
    return np.dtype([*((name, np.int64) for name in integers.split()), *others], align=True)


HEAD = _layout(
    "band_rows tile_rows tile_width piece records buffers groups source_bits sink_bits "
    "staging_at stats_at spare_at held_at operands_at slots_at laid_out_at workspace_bytes "
    "rows width block band_period tiles tiles_per_share odd_nibble prefetches streams"
)
"""From `rows` on, the kernel fills it in for each call."""
RECORD = _layout(
    "opcode number_opcode place space offset bits stride row_stride term_count buffer segment_length reduction number",
    ("terms", np.int64, (_MAX_TERMS, len(RowTerm._fields))),
    ("least", np.float32),
    ("most", np.float32),
)
"""`row_stride` is set where the terms come to `row * row_stride`. `number_opcode` serves where one value does.

`number` counts back from the end of a launch's words, where the plan's numbers lie in reverse.
"""

_Fields = dict[str, Any]
_HELD_ROWS: _Fields = {"place": Place.HELD}


def _at(buffer: Buffer, place: Place) -> _Fields:
    return {"place": place, "space": buffer.space}


def _transfer(verb: str, dtype: str, where: _Fields) -> _Fields:
    return {"opcode": Opcode[f"{verb}_{dtype}".upper()], "bits": BITS[dtype], **where}


def _indexed(access: Access) -> _Fields:
    terms = np.zeros(RECORD["terms"].shape, np.int64)
    terms[: len(access.terms)] = np.reshape(access.terms, (-1, len(RowTerm._fields)))
    is_linear = len(access.terms) == 1 and access.terms[0] == RowTerm(1, 0, 1, access.terms[0].stride)
    return _at(access.buffer, Place[f"PER_{access.per.upper()}"]) | {
        "stride": access.stride,
        "row_stride": access.terms[0].stride if is_linear else 0,
        "term_count": len(access.terms),
        "terms": terms,
    }


class _Assembler:
    def __init__(self, source: Buffer) -> None:
        self.records: list[_Fields] = []
        self.operand_buffers = 0
        self._load = _transfer("load", source.dtype, _at(source, Place.MEMORY))
        self._run: list[_Fields] = []

    def add(self, instruction: Instruction) -> None:
        primitive, operands, number, dtype = instruction
        match primitive:
            case Primitive.ADD | Primitive.SUB | Primitive.MUL | Primitive.DIV:
                self._arithmetic(instruction)
            case Primitive.RINT:
                self._run.append({"opcode": Opcode.RINT, "place": Place.NUMBER})
            case Primitive.CAST:
                if dtype != "float64":  # Every float32 is a float64 already.
                    self._run += [_transfer(verb, dtype, {"place": Place.STAGING}) for verb in ("store", "load")]
            case Primitive.LOOKUP | Primitive.FLAG_NAN:
                self._run.append({"opcode": Opcode[primitive.name], **_at(operands[0].buffer, Place.FIXED)})
            case Primitive.CENTER | Primitive.RMS | Primitive.L2:
                self._reduce(primitive, operands, number=number)
                self._load = _transfer("load", "float32", _HELD_ROWS)
            case Primitive.FIT:
                least, most = LIMITS[dtype]
                self._reduce(primitive, operands, most=most, least=least if operands[1:] else 0)
            case Primitive.EXTENT:
                (low,) = operands
                self._reduce(primitive, (low, low))
                self.records[-1]["offset"] = 4
            case Primitive.COLUMN_BOUNDS:
                self._reduce(primitive, operands)
            case _:
                assert_never(primitive)

    def store(self, dtype: str, where: _Fields) -> None:
        self._segment(self._load, [*self._run, _transfer("store", dtype, where)])
        self._run = []

    def _arithmetic(self, instruction: Instruction) -> None:
        name = instruction.primitive.name
        by_number = Opcode[f"{name}_NUMBER"]
        if not instruction.operands:
            self._run.append({"opcode": by_number, "place": Place.NUMBER, "number": instruction.number})
            return
        opcodes = {"opcode": Opcode[name], "number_opcode": by_number}
        self._run.append({**opcodes, "buffer": self.operand_buffers, **_indexed(instruction.operands[0])})
        self.operand_buffers += 1

    def _reduce(self, primitive: Primitive, results: tuple[Access, ...], **numbers: float | None) -> None:
        if self._run or self._load["opcode"] is not Opcode.LOAD_FLOAT32:
            self.store("float32", _HELD_ROWS)
            self._load = _transfer("load", "float32", _HELD_ROWS)
        self._segment({**self._load, "reduction": Reduction[primitive.name], **numbers}, [*map(_indexed, results)])

    def _segment(self, load: _Fields, rest: list[_Fields]) -> None:
        self.records += [{**load, "segment_length": 1 + len(rest)}, *rest]


def _tile_shape(pass_: Pass, grid: Grid) -> tuple[int, int]:
    """Several whole rows, or part of one. A reduction's rows and blocks are never cut."""
    if grid.width <= TILE // 2:
        return min(TILE // grid.width, grid.rows), grid.width
    if pass_.primitives & NORMS:
        return 1, grid.width
    if pass_.primitives & BLOCK_REDUCTIONS:
        return 1, min(grid.width, grid.block * max(1, 2 * TILE // grid.block))
    return 1, min(grid.width, PIECE // 2 if pass_.bands else PIECE)


def _padded(elements: int) -> int:
    return elements + -elements % LANES + LANES


def _workspace(head: _Fields, held: int) -> _Fields:
    """Where each part of a thread's own memory starts, and how much there is."""
    sizes = {
        "staging": 3 * STAGE_BYTES,
        "stats": 2 * 4 * head["groups"],
        "spare": 4 * SPARE,
        "held": 4 * held,
        "operands": 4 * head["piece"] * head["buffers"],
        "slots": SLOT.itemsize * head["records"],
        "laid_out": 8 * head["buffers"],
    }
    *starts, total = accumulate(sizes.values(), initial=0)
    return {f"{name}_at": start for name, start in zip(sizes, starts, strict=True)} | {"workspace_bytes": total}


class Encoded(NamedTuple):
    records: np.ndarray
    """The head, then the records."""
    workspace_bytes: int


def encode(pass_: Pass) -> Encoded:
    assembler = _Assembler(pass_.source)
    for instruction in pass_.code:
        assembler.add(instruction)
    if pass_.sink:
        assembler.store(pass_.sink.dtype, _at(pass_.sink, Place.MEMORY))
    records, grid = assembler.records, pass_.grid(MANY_ROWS)
    tile_rows, tile_width = _tile_shape(pass_, grid)
    elements, block = tile_rows * tile_width, min(grid.block, grid.width)
    in_blocks = block < grid.width and any(each["place"] is Place.PER_BLOCK and "opcode" in each for each in records)
    head = {
        "band_rows": grid.bands.rows if grid.bands else 0,
        "tile_rows": tile_rows,
        "tile_width": tile_width,
        "piece": _padded(min(elements, 2 * TILE if in_blocks else PIECE)),
        "records": len(records),
        "buffers": assembler.operand_buffers,
        "groups": _padded(tile_width if grid.bands else tile_rows * -(-tile_width // block)),
        "source_bits": BITS[pass_.source.dtype],
        "sink_bits": BITS[pass_.sink.dtype] if pass_.sink else 0,
    }
    holds_rows = pass_.primitives & NORMS or any(each["place"] is Place.HELD for each in records)
    head |= _workspace(head, _padded(elements) if holds_rows else 0)
    encoded = np.zeros(HEAD.itemsize + RECORD.itemsize * len(records), np.uint8)
    encoded[: HEAD.itemsize].view(HEAD)[0] = tuple(head.get(name, 0) for name in HEAD.names or ())
    for record, fields in zip(encoded[HEAD.itemsize :].view(RECORD), records, strict=True):
        for name, value in fields.items():
            record[name] = value
    return Encoded(encoded, head["workspace_bytes"])
