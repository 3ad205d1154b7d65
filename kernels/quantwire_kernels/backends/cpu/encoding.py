"""A pass as the records that the kernel reads.

The records form segments, each of which starts with a load. A segment is either a run of opcodes that ends in a
store, or a reduction of the rows that the load points to, followed by a record for each thing that it stores.
"""

from typing import Any, NamedTuple, assert_never

import numpy as np

from quantwire_kernels.backends.cpu.layout import PIECE, TILE, WIDEST_SHARED_ROW, padded, tile_shape, workspace
from quantwire_kernels.backends.cpu.machine import Opcode
from quantwire_kernels.backends.cpu.records import HEAD, RECORD, Kind, Place, Step
from quantwire_kernels.backends.cpu.reductions import Reduction
from quantwire_kernels.backends.cpu.summaries import STATE_FLOATS_PER_COLUMN
from quantwire_kernels.plan import BLOCK_REDUCTIONS, NORMS, Access, Buffer, Instruction, Pass, Primitive, RowTerm
from quantwire_kernels.sizes import MANY_ROWS
from quantwire_protocol.dtypes import BITS, INTEGERS, LIMITS

_WIDE_OPERANDS = {"float64", "float32"}
_Fields = dict[str, Any]
_SIGNS = "signs"
_HELD_ROWS: _Fields = {"place": Place.HELD}


def _at(buffer: Buffer, place: Place) -> _Fields:
    return {"place": place, "space": buffer.space}


def _transfer(verb: str, dtype: str, where: _Fields) -> _Fields:
    return {"opcode": Opcode[f"{verb}_{dtype}".upper()], "bits": 1 if dtype == _SIGNS else BITS[dtype], **where}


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
    def __init__(self, source: Buffer, width: int) -> None:
        self._width = width
        self.records: list[_Fields] = []
        self.operand_buffers = 0
        self._load = _transfer("load", source.dtype, _at(source, Place.SOURCE))
        self._run: list[_Fields] = []

    def add(self, instruction: Instruction) -> None:
        primitive, operands, number, dtype = instruction
        match primitive:
            case Primitive.ADD | Primitive.SUB | Primitive.MUL | Primitive.DIV | Primitive.MAXIMUM | Primitive.COPYSIGN:
                self._arithmetic(instruction)
            case Primitive.RINT | Primitive.FLOOR | Primitive.ONE_FOR_ZERO:
                self._run.append({"opcode": Opcode[primitive.name], "place": Place.NUMBER})
            case Primitive.PACK_SIGNS | Primitive.SUMMARIZE | Primitive.MERGE | Primitive.GATHER:
                pass  # The first is a kind of store, and the others have kernels of their own.
            case Primitive.CAST:
                if dtype != "float64":  # Every float32 is a float64 already.
                    self._run += [_transfer(verb, dtype, {"place": Place.STAGING}) for verb in ("store", "load")]
            case Primitive.LOOKUP | Primitive.FLAG_NAN:
                self._run.append({"opcode": Opcode[primitive.name], **_at(operands[0].buffer, Place.FIXED)})
            case Primitive.CENTER | Primitive.RMS | Primitive.L2:
                self._reduce(primitive, operands, number=number)
                if self._width > WIDEST_SHARED_ROW:  # This spares the row a trip through the cache.
                    opcode = Opcode.RESCALE_BY_DIVIDING if primitive is Primitive.L2 else Opcode.RESCALE
                    self._run.append({"opcode": opcode, "place": Place.SPARE})
                else:
                    self._load = _transfer("load", "float32", _HELD_ROWS)
            case Primitive.FIT:
                least, most = LIMITS[dtype]
                self._reduce(primitive, operands, most=most, least=least if operands[1:] else 0)
            case Primitive.EXTENT:
                self._reduce(primitive, (operands[0], operands[-1]))
                self.records[-1]["offset"] = 4 if len(operands) == 1 else 0
            case Primitive.SEARCH | Primitive.COLUMN_BOUNDS:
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


class Encoded(NamedTuple):
    records: np.ndarray
    """The head, then the records."""
    workspace_bytes: int


def _kind(pass_: Pass) -> Kind:
    own = [Kind[each.name] for each in pass_.primitives & {Primitive.SUMMARIZE, Primitive.MERGE, Primitive.GATHER}]
    return own[0] if own else Kind.FLOAT32 if pass_.work == "float32" else Kind.WIDE


def scales_integers(pass_: Pass) -> bool:
    dtype = pass_.source.dtype
    is_plain = all(
        not each.operands and (each.primitive in (Primitive.MUL, Primitive.ADD) or each.dtype == dtype)
        for each in pass_.code
    )
    keeps_dtype = pass_.sink is not None and pass_.sink.dtype == dtype
    return pass_.work in INTEGERS and BITS[dtype] >= 8 and keeps_dtype and is_plain


def can_encode(pass_: Pass) -> bool:
    """What is left is rare, and goes through torch."""
    if pass_.work == "float32" or scales_integers(pass_) or _kind(pass_) is not Kind.WIDE:
        return True
    if pass_.source.dtype != "float64" or not pass_.sink or (not pass_.code and pass_.sink.dtype == "float64"):
        return False
    code = [instruction for instruction in pass_.code if instruction.primitive is not Primitive.FLAG_NAN]
    operands = {each.buffer.dtype for instruction in code for each in instruction.operands}
    starts_on_bytes = pass_.flat or not pass_.width % 2
    splits_bytes = BITS[pass_.sink.dtype] == 4 and not (
        starts_on_bytes and (pass_.block == pass_.width or not pass_.block % 2)
    )
    return (
        not splits_bytes
        and operands <= _WIDE_OPERANDS
        and all(each.name in Step.__members__ for each in pass_.primitives)
    )


def _float32_records(pass_: Pass) -> tuple[list[_Fields], int]:
    """And how many operands need a buffer."""
    assembler = _Assembler(pass_.source, pass_.grid(MANY_ROWS).width)
    for instruction in pass_.code:
        assembler.add(instruction)
    if pass_.sink:
        assembler.store(_SIGNS if pass_.packs else pass_.sink.dtype, _at(pass_.sink, Place.SINK))
    return assembler.records, assembler.operand_buffers


def _wide_records(pass_: Pass) -> list[_Fields]:
    """The source, a record for each instruction and for each thing that a reduction stores, and the sink."""
    assert pass_.sink
    sink = {**_at(pass_.sink, Place.SINK), "bits": BITS[pass_.sink.dtype]}
    if scales_integers(pass_):
        return [{**_at(pass_.source, Place.SOURCE), "opcode": Step.SCALE_INTEGERS}, sink]
    records = [_at(pass_.source, Place.SOURCE)]
    for primitive, operands, number, dtype in pass_.code:
        own = [_indexed(each) | {"bits": BITS[each.buffer.dtype]} for each in operands]
        record = {"opcode": Step[primitive.name], "place": Place.NUMBER, "bits": 64, "number": number or 0}
        if primitive in NORMS | BLOCK_REDUCTIONS:
            least, most = LIMITS[dtype] if dtype else (0, 0)
            limits = {"least": least if operands[1:] else 0, "most": most}
            records += [record | limits | {"place": Place.HELD, "segment_length": 1 + len(own)}, *own]
        else:
            records.append(record | (own[0] if own else {}) | {"segment_length": 1})
    return [*records, sink | {"number_opcode": Opcode[f"store_{pass_.sink.dtype}".upper()]}]


def encode(pass_: Pass) -> Encoded:
    kind, grid, buffers = _kind(pass_), pass_.grid(MANY_ROWS), 0
    if kind is Kind.FLOAT32:
        records, buffers = _float32_records(pass_)
    elif kind is Kind.WIDE:
        records = _wide_records(pass_)
    elif kind is Kind.GATHER:
        indices = [_indexed(each) | {"offset": each.start} for each in pass_.code[0].operands]
        records = [_at(pass_.source, Place.SOURCE), *indices]
    else:
        results = [_at(each.buffer, Place.FIXED) | {"bits": BITS[each.buffer.dtype]} for each in pass_.code[0].operands]
        records = [_transfer("load", pass_.source.dtype, _at(pass_.source, Place.SOURCE)), *results]
    tile_rows, tile_width = tile_shape(pass_, grid)
    elements, block = tile_rows * tile_width, min(grid.block, grid.width)
    in_blocks = block < grid.width and any(each["place"] is Place.PER_BLOCK and "opcode" in each for each in records)
    head = {
        "kind": kind,
        "band_rows": grid.bands.rows if grid.bands else 0,
        "tile_rows": tile_rows,
        "tile_width": tile_width,
        "piece": padded(min(elements, 2 * TILE if in_blocks else PIECE)),
        "records": len(records),
        "buffers": buffers,
        "groups": padded(tile_width if grid.bands else tile_rows * -(-tile_width // block)),
        "source_bits": BITS[pass_.source.dtype],
        "sink_bits": 1 if pass_.packs else BITS[pass_.sink.dtype] if pass_.sink else 0,
        "source_space": pass_.source.space,
        "sink_space": (pass_.sink or pass_.source).space,
    }
    holds_rows = pass_.primitives & NORMS or any(each["place"] is Place.HELD for each in records)
    held = padded(elements) if holds_rows else 0
    if kind is Kind.WIDE:
        held = 0 if scales_integers(pass_) or head["sink_bits"] == 64 else 2 * padded(elements)
    elif kind is Kind.SUMMARIZE:
        held = STATE_FLOATS_PER_COLUMN * padded(tile_width)
    elif kind is Kind.MERGE:
        head["groups"] = 0
    head |= workspace(head, held, padded(elements) if grid.pitch and tile_rows > 1 else 0)
    encoded = np.zeros(HEAD.itemsize + RECORD.itemsize * len(records), np.uint8)
    encoded[: HEAD.itemsize].view(HEAD)[0] = tuple(head.get(name, 0) for name in HEAD.names or ())
    for record, fields in zip(encoded[HEAD.itemsize :].view(RECORD), records, strict=True):
        for name, value in fields.items():
            record[name] = value
    return Encoded(encoded, head["workspace_bytes"])
