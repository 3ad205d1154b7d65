"""A pass as the records that the kernel reads, with its tile sizes chosen."""

from typing import Any

import numpy as np

from quantwire_kernels.backends.cpu.machine import LANES, OPCODES
from quantwire_kernels.plan import ARITHMETIC, BLOCK_REDUCTIONS, NORMS, SCRATCH, Access, Buffer, Instruction, Pass
from quantwire_protocol.dtypes import BITS, LIMITS

TILE = 2048
"""Elements worked on together: with its operands, a tile stays in the first-level cache."""
PIECE = 16384
"""The longest stretch for which operands are laid out at once."""
SPARE = 2 * TILE + 256
"""Room for a copy of a tile of short rows."""
SHARE_BYTES = 256 << 10
"""How much work a thread takes at a time."""
PREFETCH_FROM_BYTES = 2 << 20
"""The machine's branches leave the CPU little room to run ahead, so a source beyond the near caches is prefetched."""
STREAM_FROM_BYTES = 24 << 20
"""A result that the last-level cache could not hold anyway is written past it."""

# What a step's address is.
MEMORY, WORKSPACE, STAGING, NUMBER, STATUS, PER_ROW, PER_BLOCK, PER_ELEMENT = range(8)
# Steps from here on are reductions, not opcodes; each is followed by records for what it stores.
NORM, FIT, RANGE, RESULT = 100, 110, 111, 112

_MAX_TERMS = 16


def _record(integers: str, *others: Any) -> np.dtype[Any]:
    return np.dtype([*((name, np.int64) for name in integers.split()), *others], align=True)


HEAD = _record(
    "rows width block tile_rows tile_width piece tiles tiles_per_share "
    "steps buffers held groups odd_nibble prefetches streams"
)
STEP = _record(
    "opcode place space offset bits stride row_stride term_count results buffer",
    ("terms", np.int64, (_MAX_TERMS, 4)),
    ("number", np.float32),
    ("least", np.float32),
)
"""`row_stride` is set where the terms come to `row * row_stride`."""


class _Steps:
    def __init__(self) -> None:
        self.records: list[dict[str, object]] = []
        self.buffers = 0

    def add(self, opcode: int, place: int, **fields: object) -> None:
        self.records.append({"opcode": opcode, "place": place, **fields})

    def transfer(self, verb: str, dtype: str, place: int, buffer: Buffer | None = None) -> None:
        space, offset = buffer[:2] if buffer else (SCRATCH, 0)
        self.add(OPCODES[f"{verb} {dtype}"], place, space=space, offset=offset, bits=BITS[dtype])

    def access(self, opcode: int, access: Access, place: int | None = None) -> None:
        terms = np.zeros((_MAX_TERMS, 4), np.int64)
        terms[: len(access.terms)] = np.reshape(access.terms, (-1, 4))
        by_kind = {"row": PER_ROW, "block": PER_BLOCK, "element": PER_ELEMENT}[access.per]
        self.add(
            opcode,
            place or by_kind,
            space=access.buffer.space,
            offset=access.buffer.offset,
            stride=access.stride,
            row_stride=access.terms[0].stride if [term[:3] for term in access.terms] == [(1, 0, 1)] else 0,
            term_count=len(access.terms),
            terms=terms,
            buffer=self.buffers,
        )
        self.buffers += opcode != RESULT and place is None

    def instruction(self, instruction: Instruction) -> None:
        kind, operands, number, dtype = instruction
        if kind in ARITHMETIC and operands:
            self.access(OPCODES[kind], operands[0])
        elif kind in ARITHMETIC:
            self.add(OPCODES[f"{kind} number"], NUMBER, number=number)
        elif kind == "rint":
            self.add(OPCODES[kind], NUMBER)
        elif kind == "check":
            self.access(OPCODES[kind], operands[0], STATUS)
        elif dtype != "float64":  # Every float32 is a float64 already.
            self.transfer("store", dtype, STAGING)
            self.transfer("load", dtype, STAGING)

    def reduction(self, instruction: Instruction) -> None:
        kind, operands, number, dtype = instruction
        if kind in NORMS:
            self.add(NORM + NORMS.index(kind), NUMBER, number=number, results=len(operands))
        elif kind == "fit":
            least, most = LIMITS[dtype]
            self.add(FIT, NUMBER, number=most, least=least if operands[1:] else 0, results=len(operands))
        else:
            (pair,) = operands
            operands = (pair, pair._replace(buffer=pair.buffer._replace(offset=pair.buffer.offset + 4)))
            self.add(RANGE, NUMBER, results=2)
        for operand in operands:
            self.access(RESULT, operand)


def _assemble(step: Pass) -> _Steps:
    """Cuts the code at each reduction into runs of opcodes, each from a load to a store."""
    steps = _Steps()
    origin: tuple[str, int, Buffer | None] = (step.source.dtype, MEMORY, step.source)
    run: list[Instruction] = []

    def close_run(dtype: str, place: int, buffer: Buffer | None) -> None:
        steps.transfer("load", *origin)
        for instruction in run:
            steps.instruction(instruction)
        steps.transfer("store", dtype, place, buffer)
        run.clear()

    for instruction in step.code:
        if instruction.kind not in NORMS + BLOCK_REDUCTIONS:
            run.append(instruction)
            continue
        if run or origin[0] != "float32":
            close_run("float32", WORKSPACE, None)
            origin = ("float32", WORKSPACE, None)
        # The record before a reduction says where its rows are.
        steps.transfer("load", *origin)
        steps.reduction(instruction)
        if instruction.kind in NORMS:
            origin = ("float32", WORKSPACE, None)
    if step.sink:
        close_run(step.sink.dtype, MEMORY, step.sink)
    return steps


def tile_shape(step: Pass) -> tuple[int, int]:
    """Several whole rows, or part of one. A reduction's rows and blocks are never cut."""
    kinds = {instruction.kind for instruction in step.code}
    if step.width <= TILE // 2:
        return min(TILE // step.width, step.rows), step.width
    if kinds.intersection(NORMS):
        return 1, step.width
    if kinds.intersection(BLOCK_REDUCTIONS):
        return 1, min(step.width, step.block * max(1, 2 * TILE // step.block))
    return 1, min(step.width, PIECE)


def _padded(elements: int) -> int:
    return elements + -elements % LANES + LANES


def encode(step: Pass) -> tuple[np.ndarray, int]:
    """The pass as a head and its steps, in one array; and the bytes of workspace that a thread needs for it."""
    steps = _assemble(step)
    tile_rows, tile_width = tile_shape(step)
    elements = tile_rows * tile_width
    block = min(step.block, step.width)
    places = {record["place"] for record in steps.records}
    in_blocks = any(r["place"] == PER_BLOCK and r["opcode"] != RESULT for r in steps.records) and block < step.width
    tiles = -(-step.rows // tile_rows) * -(-step.width // tile_width)
    head = {
        "rows": step.rows,
        "width": step.width,
        "block": block,
        "tile_rows": tile_rows,
        "tile_width": tile_width,
        "piece": _padded(min(elements, 2 * TILE if in_blocks else PIECE)),
        "tiles": tiles,
        "tiles_per_share": max(1, SHARE_BYTES // 4 // elements),
        "steps": len(steps.records),
        "buffers": steps.buffers,
        "held": _padded(elements) if WORKSPACE in places else 0,
        "groups": _padded(tile_rows * -(-tile_width // block)),
        "prefetches": step.source.stop - step.source.offset >= PREFETCH_FROM_BYTES,
        "streams": bool(step.sink and step.sink.stop - step.sink.offset >= STREAM_FROM_BYTES),
        "odd_nibble": int(bool(step.sink and BITS[step.sink.dtype] == 4 and step.sink.length % 2)),
    }
    encoded = np.zeros(HEAD.itemsize + STEP.itemsize * len(steps.records), np.uint8)
    encoded[: HEAD.itemsize].view(HEAD)[0] = tuple(head[name] for name in HEAD.names or ())
    for record, fields in zip(encoded[HEAD.itemsize :].view(STEP), steps.records, strict=True):
        for name, value in fields.items():
            record[name] = value
    return encoded, 4 * (head["piece"] * steps.buffers + head["held"] + 2 * head["groups"] + SPARE)
