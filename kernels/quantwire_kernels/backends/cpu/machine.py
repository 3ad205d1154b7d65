"""The vector machine: runs a list of opcodes over a stretch of elements.

128 elements at a time stay in registers from the load to the store, so a chain costs little more than a loop
compiled for it would, and none is ever compiled.
"""

from typing import Any, NamedTuple

import numpy as np

from quantwire_kernels.backends.cpu import casts
from quantwire_kernels.backends.cpu.simd import (
    any_lane,
    compiled,
    convert,
    from_half,
    inlined,
    lane_numbers,
    load,
    pointer,
    prefetch,
    rint,
    splat,
    store,
    store_past_cache,
    to_half,
)
from quantwire_kernels.plan import ARITHMETIC

LANES = 128
_HALF = LANES // 2

_STORED = ("float32", "float64", "float16", "bfloat16", "float8_e4m3fn", "float8_e5m2", "float4_e2m1fn")
_STORED += ("int16", "uint16", "int8", "uint8", "int4", "uint4")  # type: ignore[assignment]
_NAMES = [
    *ARITHMETIC,
    *(f"{kind} number" for kind in ARITHMETIC),
    "rint",
    "check",
    *(f"load {dtype}" for dtype in (*_STORED, "int32", "float8_e8m0fnu")),
    *(f"store {dtype}" for dtype in _STORED),
]
OPCODES = {name: opcode for opcode, name in enumerate(_NAMES)}

ADD, SUB, MUL, DIV, ADD_NUMBER, SUB_NUMBER, MUL_NUMBER, DIV_NUMBER, RINT, CHECK = range(10)
LOAD_F32, LOAD_F64, LOAD_F16, LOAD_BF16, LOAD_E4M3, LOAD_E5M2, LOAD_E2M1 = range(10, 17)
LOAD_I16, LOAD_U16, LOAD_I8, LOAD_U8, LOAD_I4, LOAD_U4, LOAD_I32, LOAD_E8M0 = range(17, 25)
STORE_F32, STORE_F64, STORE_F16, STORE_BF16, STORE_E4M3, STORE_E5M2, STORE_E2M1 = range(25, 32)
STORE_I16, STORE_U16, STORE_I8, STORE_U8, STORE_I4, STORE_U4 = range(32, 38)

SLOT = np.dtype([("opcode", np.int32), ("step", np.int32), ("address", np.int64)], align=True)
"""An opcode works on the memory at `address`, which moves on by `step` bytes with each vector."""


class Hints(NamedTuple):
    ahead: int
    """Where to prefetch, `step` bytes with each vector."""
    step: int
    streams: bool
    """Whether the last store goes past the cache."""


@inlined
def _put(address: int, vector: Any, past_cache: bool) -> None:
    if past_cache:
        store_past_cache(address, vector)
    else:
        store(address, vector)


@compiled
def run(slots: Any, start: int, stop: int, elements: int, hints: Hints) -> None:
    """Runs `slots[start:stop]` over whole vectors, so it reads and writes up to 127 elements too many."""
    last = np.uint64(stop - 1)
    v = splat(np.float32(0), LANES)
    for vector in range((elements + LANES - 1) // LANES):
        for line in range(0, hints.step, 64):
            prefetch(hints.ahead + vector * hints.step + line)
        for index in range(np.uint64(start), np.uint64(stop)):
            slot = slots[index]
            opcode, past_cache = slot.opcode, hints.streams and index == last
            at = slot.address + vector * slot.step
            if opcode == ADD:
                v = v + load(at, np.float32, LANES)
            elif opcode == SUB:
                v = v - load(at, np.float32, LANES)
            elif opcode == MUL:
                v = v * load(at, np.float32, LANES)
            elif opcode == DIV:
                v = v / load(at, np.float32, LANES)
            elif opcode == ADD_NUMBER:
                v = v + pointer(at, np.float32)[0]
            elif opcode == SUB_NUMBER:
                v = v - pointer(at, np.float32)[0]
            elif opcode == MUL_NUMBER:
                v = v * pointer(at, np.float32)[0]
            elif opcode == DIV_NUMBER:
                v = v / pointer(at, np.float32)[0]
            elif opcode == RINT:
                v = rint(v)
            elif opcode == CHECK:
                if any_lane(v != v) and any_lane((v != v) & (lane_numbers(LANES) < elements - vector * LANES)):
                    pointer(at, np.int32)[0] = 1
            elif opcode == LOAD_F32:
                v = load(at, np.float32, LANES)
            elif opcode == LOAD_F64:
                v = convert(load(at, np.float64, LANES), np.float32)
            elif opcode == LOAD_F16:
                v = from_half(load(at, np.uint16, LANES))
            elif opcode == LOAD_BF16:
                v = casts.from_bfloat16(load(at, np.uint16, LANES))
            elif opcode == LOAD_E4M3:
                v = casts.from_e4m3(load(at, np.uint8, LANES))
            elif opcode == LOAD_E5M2:
                v = casts.from_e5m2(load(at, np.uint8, LANES))
            elif opcode == LOAD_E2M1:
                v = casts.from_e2m1(casts.unpack(load(at, np.uint8, _HALF)))
            elif opcode == LOAD_I16:
                v = convert(load(at, np.int16, LANES), np.float32)
            elif opcode == LOAD_U16:
                v = convert(load(at, np.uint16, LANES), np.float32)
            elif opcode == LOAD_I8:
                v = convert(load(at, np.int8, LANES), np.float32)
            elif opcode == LOAD_U8:
                v = convert(load(at, np.uint8, LANES), np.float32)
            elif opcode == LOAD_I4:
                v = convert((casts.unpack(load(at, np.uint8, _HALF)) ^ 8) - 8, np.float32)
            elif opcode == LOAD_U4:
                v = convert(casts.unpack(load(at, np.uint8, _HALF)), np.float32)
            elif opcode == LOAD_I32:
                v = convert(load(at, np.int32, LANES), np.float32)
            elif opcode == LOAD_E8M0:
                v = casts.from_e8m0(load(at, np.uint8, LANES))
            elif opcode == STORE_F32:
                _put(at, v, past_cache)
            elif opcode == STORE_F64:
                _put(at, convert(v, np.float64), past_cache)
            elif opcode == STORE_F16:
                _put(at, to_half(v), past_cache)
            elif opcode == STORE_BF16:
                _put(at, casts.to_bfloat16(v), past_cache)
            elif opcode == STORE_E4M3:
                _put(at, casts.to_float8(v, 3, -6, 448.0, 0x7F), past_cache)
            elif opcode == STORE_E5M2:
                _put(at, casts.to_float8(v, 2, -14, 57344.0, 0x7E), past_cache)
            elif opcode == STORE_E2M1:
                _put(at, casts.pack(casts.to_e2m1(v)), past_cache)
            elif opcode == STORE_I16:
                _put(at, convert(casts.to_integer(v, -32768.0, 32767.0), np.uint16), past_cache)
            elif opcode == STORE_U16:
                _put(at, convert(casts.to_integer(v, 0.0, 65535.0), np.uint16), past_cache)
            elif opcode == STORE_I8:
                _put(at, convert(casts.to_integer(v, -128.0, 127.0), np.uint8), past_cache)
            elif opcode == STORE_U8:
                _put(at, convert(casts.to_integer(v, 0.0, 255.0), np.uint8), past_cache)
            elif opcode == STORE_I4:
                _put(at, casts.pack(casts.to_integer(v, -8.0, 7.0)), past_cache)
            elif opcode == STORE_U4:
                _put(at, casts.pack(casts.to_integer(v, 0.0, 15.0)), past_cache)
