"""The vector machine: runs a list of opcodes over a stretch of elements.

128 elements at a time stay in registers from the load to the store, so a chain costs little more than a loop
compiled for it would, and none is ever compiled.
"""

from enum import IntEnum, auto
from typing import Any, NamedTuple

import numpy as np

from quantwire_kernels.backends.cpu import casts
from quantwire_kernels.backends.cpu.simd import (
    any_lane,
    bits_as,
    compiled,
    convert,
    floor,
    from_half,
    gather,
    inlined,
    lane_numbers,
    load,
    magnitude,
    maximum,
    packed,
    pointer,
    prefetch,
    rint,
    splat,
    store,
    store_past_cache,
    to_half,
    where,
)

LANES = 128
_HALF = LANES // 2


class Opcode(IntEnum):
    ADD = auto()
    SUB = auto()
    MUL = auto()
    DIV = auto()
    MAXIMUM = auto()
    COPYSIGN = auto()
    ADD_NUMBER = auto()
    SUB_NUMBER = auto()
    MUL_NUMBER = auto()
    DIV_NUMBER = auto()
    MAXIMUM_NUMBER = auto()
    COPYSIGN_NUMBER = auto()
    RESCALE = auto()
    """Like RESCALE_BY_DIVIDING: finishes a norm, with the four numbers that its reduction has left."""
    RESCALE_BY_DIVIDING = auto()
    RINT = auto()
    FLOOR = auto()
    ONE_FOR_ZERO = auto()
    LOOKUP = auto()
    FLAG_NAN = auto()
    LOAD_FLOAT32 = auto()
    LOAD_FLOAT64 = auto()
    LOAD_FLOAT16 = auto()
    LOAD_BFLOAT16 = auto()
    LOAD_FLOAT8_E4M3FN = auto()
    LOAD_FLOAT8_E5M2 = auto()
    LOAD_FLOAT4_E2M1FN = auto()
    LOAD_INT16 = auto()
    LOAD_UINT16 = auto()
    LOAD_INT8 = auto()
    LOAD_UINT8 = auto()
    LOAD_INT4 = auto()
    LOAD_UINT4 = auto()
    LOAD_INT32 = auto()
    LOAD_FLOAT8_E8M0FNU = auto()
    STORE_FLOAT32 = auto()
    STORE_FLOAT64 = auto()
    STORE_FLOAT16 = auto()
    STORE_BFLOAT16 = auto()
    STORE_FLOAT8_E4M3FN = auto()
    STORE_FLOAT8_E5M2 = auto()
    STORE_FLOAT4_E2M1FN = auto()
    STORE_INT16 = auto()
    STORE_UINT16 = auto()
    STORE_INT8 = auto()
    STORE_UINT8 = auto()
    STORE_INT4 = auto()
    STORE_UINT4 = auto()
    STORE_FLOAT8_E8M0FNU = auto()
    STORE_SIGNS = auto()


SLOT = np.dtype([("opcode", np.int32), ("advance", np.int32), ("address", np.int64)], align=True)
"""An opcode works on the memory at `address`, which moves on by `advance` bytes with each vector."""


class Hints(NamedTuple):
    ahead: int
    """Where to prefetch, `advance` bytes with each vector."""
    advance: int
    streams: bool
    """Whether the last store goes past the cache."""


@inlined
def _put(address: int, vector: Any, past_cache: bool) -> None:
    if past_cache:
        store_past_cache(address, vector)
    else:
        store(address, vector)


@inlined
def _with_sign(vector: Any, bits: Any) -> Any:
    return bits_as(bits_as(magnitude(vector), np.int32) | (bits & -0x80000000), np.float32)


@inlined
def _is_product(first: Any, second: Any, third: Any) -> bool:
    return bool(
        first.opcode == Opcode.LOAD_FLOAT32 and second.opcode == Opcode.MUL and third.opcode == Opcode.STORE_FLOAT32
    )


@inlined
def _multiply(source: int, operand: int, target: int, elements: int) -> None:
    """With three streams and so little to do, the machine's branches would keep the CPU from reading ahead."""
    for at in range(0, 4 * elements, 64):
        store(target + at, load(source + at, np.float32, 16) * load(operand + at, np.float32, 16))


@compiled
def run(slots: Any, start: int, stop: int, elements: int, hints: Hints) -> None:
    """Runs `slots[start:stop]` over whole vectors, so it reads and writes up to 127 elements too many."""
    if stop - start == 3 and not hints.streams and _is_product(slots[start], slots[start + 1], slots[start + 2]):
        _multiply(slots[start].address, slots[start + 1].address, slots[start + 2].address, elements)
        return
    last = np.uint64(stop - 1)
    v = splat(np.float32(0), LANES)
    for vector in range((elements + LANES - 1) // LANES):
        for line in range(0, hints.advance, 64):
            prefetch(hints.ahead + vector * hints.advance + line)
        for index in range(np.uint64(start), np.uint64(stop)):
            slot = slots[index]
            opcode, past_cache = slot.opcode, hints.streams and index == last
            at = slot.address + vector * slot.advance
            if opcode == Opcode.ADD:
                v = v + load(at, np.float32, LANES)
            elif opcode == Opcode.SUB:
                v = v - load(at, np.float32, LANES)
            elif opcode == Opcode.MUL:
                v = v * load(at, np.float32, LANES)
            elif opcode == Opcode.DIV:
                v = v / load(at, np.float32, LANES)
            elif opcode == Opcode.MAXIMUM:
                v = maximum(v, load(at, np.float32, LANES))
            elif opcode == Opcode.COPYSIGN:
                v = _with_sign(v, load(at, np.int32, LANES))
            elif opcode == Opcode.ADD_NUMBER:
                v = v + pointer(at, np.float32)[0]
            elif opcode == Opcode.SUB_NUMBER:
                v = v - pointer(at, np.float32)[0]
            elif opcode == Opcode.MUL_NUMBER:
                v = v * pointer(at, np.float32)[0]
            elif opcode == Opcode.DIV_NUMBER:
                v = v / pointer(at, np.float32)[0]
            elif opcode == Opcode.MAXIMUM_NUMBER:
                v = maximum(v, pointer(at, np.float32)[0])
            elif opcode == Opcode.COPYSIGN_NUMBER:
                v = _with_sign(v, splat(pointer(at, np.int32)[0], LANES))
            elif opcode == Opcode.RESCALE:
                numbers = pointer(at, np.float32)
                v = (v * numbers[0] - numbers[1] - numbers[2]) * numbers[3]
            elif opcode == Opcode.RESCALE_BY_DIVIDING:
                v = v * pointer(at, np.float32)[0] / pointer(at, np.float32)[3]
            elif opcode == Opcode.RINT:
                v = rint(v)
            elif opcode == Opcode.FLOOR:
                v = floor(v)
            elif opcode == Opcode.ONE_FOR_ZERO:
                v = where(v == 0, 1, v)
            elif opcode == Opcode.STORE_SIGNS:
                store(at, packed((v > 0) & (lane_numbers(LANES) < elements - vector * LANES)))
            elif opcode == Opcode.LOOKUP:
                v = gather(at, convert(v, np.int64))
            elif opcode == Opcode.FLAG_NAN:
                if any_lane(v != v) and any_lane((v != v) & (lane_numbers(LANES) < elements - vector * LANES)):
                    pointer(at, np.int32)[0] = 1
            elif opcode == Opcode.LOAD_FLOAT32:
                v = load(at, np.float32, LANES)
            elif opcode == Opcode.LOAD_FLOAT64:
                v = convert(load(at, np.float64, LANES), np.float32)
            elif opcode == Opcode.LOAD_FLOAT16:
                v = from_half(load(at, np.uint16, LANES))
            elif opcode == Opcode.LOAD_BFLOAT16:
                v = casts.from_bfloat16(load(at, np.uint16, LANES))
            elif opcode == Opcode.LOAD_FLOAT8_E4M3FN:
                v = casts.from_e4m3(load(at, np.uint8, LANES))
            elif opcode == Opcode.LOAD_FLOAT8_E5M2:
                v = casts.from_e5m2(load(at, np.uint8, LANES))
            elif opcode == Opcode.LOAD_FLOAT4_E2M1FN:
                v = casts.from_e2m1(casts.unpack(load(at, np.uint8, _HALF)))
            elif opcode == Opcode.LOAD_INT16:
                v = convert(load(at, np.int16, LANES), np.float32)
            elif opcode == Opcode.LOAD_UINT16:
                v = convert(load(at, np.uint16, LANES), np.float32)
            elif opcode == Opcode.LOAD_INT8:
                v = convert(load(at, np.int8, LANES), np.float32)
            elif opcode == Opcode.LOAD_UINT8:
                v = convert(load(at, np.uint8, LANES), np.float32)
            elif opcode == Opcode.LOAD_INT4:
                v = convert((casts.unpack(load(at, np.uint8, _HALF)) ^ 8) - 8, np.float32)
            elif opcode == Opcode.LOAD_UINT4:
                v = convert(casts.unpack(load(at, np.uint8, _HALF)), np.float32)
            elif opcode == Opcode.LOAD_INT32:
                v = convert(load(at, np.int32, LANES), np.float32)
            elif opcode == Opcode.LOAD_FLOAT8_E8M0FNU:
                v = casts.from_e8m0(load(at, np.uint8, LANES))
            elif opcode == Opcode.STORE_FLOAT32:
                _put(at, v, past_cache)
            elif opcode == Opcode.STORE_FLOAT64:
                _put(at, convert(v, np.float64), past_cache)
            elif opcode == Opcode.STORE_FLOAT16:
                _put(at, to_half(v), past_cache)
            elif opcode == Opcode.STORE_BFLOAT16:
                _put(at, casts.to_bfloat16(v), past_cache)
            elif opcode == Opcode.STORE_FLOAT8_E4M3FN:
                _put(at, casts.to_e4m3(v), past_cache)
            elif opcode == Opcode.STORE_FLOAT8_E5M2:
                _put(at, casts.to_float8(v, 2, -14, 57344.0, 0x7E), past_cache)
            elif opcode == Opcode.STORE_FLOAT4_E2M1FN:
                _put(at, casts.pack(casts.to_e2m1(v)), past_cache)
            elif opcode == Opcode.STORE_FLOAT8_E8M0FNU:
                _put(at, convert(bits_as(v, np.int32) >> 23, np.uint8), past_cache)
            elif opcode == Opcode.STORE_INT16:
                _put(at, convert(casts.to_integer(v, -32768.0, 32767.0), np.uint16), past_cache)
            elif opcode == Opcode.STORE_UINT16:
                _put(at, convert(casts.to_integer(v, 0.0, 65535.0), np.uint16), past_cache)
            elif opcode == Opcode.STORE_INT8:
                _put(at, convert(casts.to_integer(v, -128.0, 127.0), np.uint8), past_cache)
            elif opcode == Opcode.STORE_UINT8:
                _put(at, convert(casts.to_integer(v, 0.0, 255.0), np.uint8), past_cache)
            elif opcode == Opcode.STORE_INT4:
                _put(at, casts.pack(casts.to_integer(v, -8.0, 7.0)), past_cache)
            elif opcode == Opcode.STORE_UINT4:
                _put(at, casts.pack(casts.to_integer(v, 0.0, 15.0)), past_cache)
