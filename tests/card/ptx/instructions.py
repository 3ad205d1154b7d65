"""What each instruction does to a group of threads, apart from branching."""

import ml_dtypes
import numpy as np

from tests.card.ptx import arithmetic
from tests.card.ptx.threads import PAIRS, TYPES, WARP, with_canonical_nan

_FLOAT8 = {"e4m3x2": ml_dtypes.float8_e4m3fn, "e5m2x2": ml_dtypes.float8_e5m2}
_WARP_REDUCTIONS = {"max": np.fmax, "min": np.fmin, "add": np.add, "or": np.bitwise_or, "and": np.bitwise_and}


def _listed(operand):
    return [operand] if isinstance(operand, str) else operand


def _space(instruction):
    (space,) = {each.partition("::")[0] for each in instruction.modifiers} & {"global", "shared", "param"}
    return space


def _load(threads, instruction):
    registers, place, dtype = _listed(instruction.operands[0]), instruction.operands[1], TYPES[instruction.type]
    if _space(instruction) == "param":
        name, _, offset = place[1:-1].partition("+")
        value = threads.arguments[name] >> 8 * int(offset or 0)
        loaded = np.full(threads.count, value, np.uint64).astype(f"u{dtype.itemsize * len(registers)}")
    else:
        loaded = threads.load(_space(instruction), threads.address(place), dtype.itemsize * len(registers))
    for register, values in zip(registers, loaded.view(dtype).reshape(threads.count, -1).T, strict=True):
        threads.write(register, values)


def _store(threads, instruction):
    place, registers = instruction.operands[:2]
    values = np.stack([threads.read(each, instruction.type) for each in _listed(registers)], axis=1)
    threads.store(_space(instruction), threads.address(place), values)


def _matrix_addresses(threads, instruction, place, matrix):
    """Where each thread's two 16-bit elements of an 8 by 8 matrix lie. Eight threads give its rows' addresses."""
    assert "m8n8" in instruction.modifiers and instruction.type == "b16"
    row_starts, lane = threads.address(place), threads.lane
    addresses = []
    for half in (0, 1):
        row, column = lane // 4, lane % 4 * 2 + half
        if "trans" in instruction.modifiers:
            row, column = column, row
        addresses.append(row_starts[threads.index - lane + 8 * matrix + row] + 2 * column)
    return addresses


def _load_matrices(threads, instruction):
    registers, place = instruction.operands
    for matrix, register in enumerate(_listed(registers)):
        addresses = _matrix_addresses(threads, instruction, place, matrix)
        threads.pack(register, [threads.load("shared", each, 2).view(np.uint16) for each in addresses])


def _store_matrices(threads, instruction):
    place, registers = instruction.operands
    for matrix, register in enumerate(_listed(registers)):
        addresses = _matrix_addresses(threads, instruction, place, matrix)
        for each, half in zip(addresses, threads.unpack(register, "b16"), strict=True):
            threads.store("shared", each, np.ascontiguousarray(half)[:, None])


def _move(threads, instruction):
    target, source = instruction.operands
    if isinstance(target, str) and isinstance(source, str):
        threads.write(target, threads.read(source, instruction.type))
        return
    count = max(len(_listed(target)), len(_listed(source)))
    part = f"b{8 * TYPES[instruction.type].itemsize // count}"
    if isinstance(source, list):
        threads.pack(_listed(target)[0], [threads.read(each, part) for each in source])
    else:
        for register, values in zip(target, threads.unpack(source, part, count), strict=True):
            threads.write(register, values)


def _shuffle(threads, instruction):
    target, source, lanes, clamp, _ = instruction.operands
    assert (threads.read(clamp, "s32") == WARP - 1).all()
    given = threads.read(lanes, "s32") % WARP
    other = {"bfly": threads.lane ^ given, "idx": given}[instruction.modifiers[1]]
    threads.write(target, threads.read(source, "b32")[threads.index - threads.lane + other])


def _reduce_warp(threads, instruction):
    target, source, members = instruction.operands
    _, name, kind = instruction.modifiers
    values = threads.read(source, kind).reshape(-1, 1, WARP)
    is_member = (threads.read(members, "b32").reshape(-1, WARP, 1) >> np.arange(WARP, dtype=np.uint32) & 1) != 0
    neutral = values.dtype.type(0) if name == "add" else values.reshape(-1, WARP, 1)
    reduced = _WARP_REDUCTIONS[name].reduce(np.where(is_member, values, neutral), axis=2)
    threads.write(target, reduced.astype(values.dtype).ravel())


def _set_predicate(threads, instruction):
    (targets, *sources), (how, kind) = instruction.operands, instruction.modifiers
    inputs = [threads.unpack(each, PAIRS[kind]) if kind in PAIRS else [threads.read(each, kind)] for each in sources]
    for target, a, b in zip(targets.split("|"), *inputs, strict=True):
        threads.write(target, arithmetic.compare(how, a, b))


def _pack_saturated(threads, instruction):
    target, second, first, rest = instruction.operands
    limits = np.iinfo(TYPES[instruction.modifiers[2]])
    assert limits.bits == 8
    low, high = (np.clip(threads.read(each, "s32"), limits.min, limits.max) & 255 for each in (first, second))
    threads.write(target, threads.read(rest, "s32") << 16 | high << 8 | low)


def _convert(threads, instruction):
    if instruction.modifiers[0] == "pack":
        return _pack_saturated(threads, instruction)
    (target, *sources), (*manner, to, of) = instruction.operands, instruction.modifiers
    if of in _FLOAT8:
        parts = [each.view(_FLOAT8[of]).astype(np.float32) for each in threads.unpack(sources[0], "b8")]
    elif of in PAIRS:
        parts = [each.astype(np.float32) for each in threads.unpack(sources[0], PAIRS[of])]
    else:  # Of two sources, the first goes in the upper half.
        parts = [threads.read(each, of) for each in reversed(sources)]
    if to in _FLOAT8:
        assert manner == ["rn", "satfinite"]
        most = float(ml_dtypes.finfo(_FLOAT8[to]).max)
        return threads.pack(target, [arithmetic.saturated_float8(each, _FLOAT8[to], most) for each in parts])
    if "f" in of and "f" not in to:
        return threads.write(target, arithmetic.saturated_integer(*parts, *manner, to))
    assert manner in ([], ["rn"])
    converted = [with_canonical_nan(each.astype(TYPES[PAIRS.get(to, to)])) for each in parts]
    return threads.pack(target, converted) if to in PAIRS else threads.write(target, *converted)


def _compute(threads, instruction):
    assert arithmetic.INEXACT.isdisjoint(instruction.modifiers)
    (target, *sources), operation = instruction.operands, arithmetic.OPERATIONS[instruction.name]

    def result(*inputs):
        values = operation(instruction.modifiers, *inputs)
        return values if instruction.name in arithmetic.KEEP_NAN_BITS else with_canonical_nan(values)

    if instruction.type in PAIRS:
        halves = [threads.unpack(each, PAIRS[instruction.type]) for each in sources]
        threads.pack(target, list(map(result, *halves)))
        return
    inputs = list(map(threads.read, sources, arithmetic.input_types(instruction)))
    if instruction.modifiers[-2:-1] == ("f32",):
        inputs = [each.astype(np.float32) for each in inputs]
    threads.write(target, result(*inputs))


INSTRUCTIONS = {
    **dict.fromkeys(arithmetic.OPERATIONS, _compute),
    **dict.fromkeys(("bar", "barrier", "createpolicy"), lambda threads, instruction: None),
    "cvt": _convert,
    "cvta": _move,
    "ld": _load,
    "ldmatrix": _load_matrices,
    "mov": _move,
    "redux": _reduce_warp,
    "setp": _set_predicate,
    "shfl": _shuffle,
    "st": _store,
    "stmatrix": _store_matrices,
}
COLLECTIVE = {"bar", "barrier", "ldmatrix", "redux", "shfl", "stmatrix"}
"""No thread of a block does these before all have arrived."""
