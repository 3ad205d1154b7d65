"""Instructions that work within one thread: each takes its modifiers and its inputs, and returns its result."""

import numpy as np

from tests.card.ptx.threads import TYPES, UNSIGNED

INEXACT = {"approx", "cc", "ftz", "full", "rm", "rp", "rz", "sat", "xorsign"}
"""Modifiers that the kernels have no use for."""
_ORDERINGS = {"eq": np.equal, "lt": np.less, "le": np.less_equal, "gt": np.greater, "ge": np.greater_equal}
_ORDERINGS |= {"ne": lambda a, b: (a < b) | (a > b)}
_ORDERINGS |= {"lo": np.less, "ls": np.less_equal, "hi": np.greater, "hs": np.greater_equal}


def compare(how, a, b):
    unordered = (a != a) | (b != b)
    if how in ("nan", "num"):
        return unordered == (how == "nan")
    return _ORDERINGS[how[:2]](a, b) | (unordered & how.endswith("u"))


def _fused_multiply_add(_, a, b, c):
    """The product is exact in float64. Rounding the sum to odd there makes the second rounding harmless."""
    assert a.itemsize <= 4
    product, addend = a.astype(np.float64) * b.astype(np.float64), c.astype(np.float64)
    total = product + addend
    absorbed = total - product
    error = (product - (total - absorbed)) + (addend - absorbed)
    inexact = np.flatnonzero(np.abs(error) > 0)
    toward_zero = total.view(np.int64)[inexact] - (np.signbit(error[inexact]) != np.signbit(total[inexact]))
    total.view(np.int64)[inexact] = toward_zero | 1
    return total.astype(a.dtype)


def _multiply(modifiers, a, b):
    if "hi" in modifiers:
        return ((a.astype(object) * b.astype(object) >> 8 * a.itemsize) % 2**64).astype(np.uint64).astype(a.dtype)
    return a.astype(f"{a.dtype.kind}{2 * a.itemsize}") * b if "wide" in modifiers else a * b


def _remainder(_, a, b):
    return np.fmod(a, np.where(b == 0, b.dtype.type(1), b))


def _divide(modifiers, a, b):
    return (a - _remainder(modifiers, a, b)) // np.where(b == 0, b.dtype.type(1), b) if a.dtype.kind in "iu" else a / b


def _extreme(ignoring_nan, keeping_nan):
    def instruction(modifiers, *inputs):
        assert "abs" not in modifiers
        found = (keeping_nan if "NaN" in modifiers else ignoring_nan).reduce(inputs)
        return np.maximum(found, found.dtype.type(0)) if "relu" in modifiers else found

    return instruction


def _shift_left(_, a, count):
    return a << np.minimum(count, 8 * a.itemsize).astype(a.dtype)  # NumPy, like PTX, shifts everything out.


def _shift_right(_, a, count):
    return a >> np.minimum(count, 8 * a.itemsize).astype(a.dtype)


def _joined(low, high):
    return low.astype(np.uint64) | high.astype(np.uint64) << np.uint64(32)


def _funnel_shift(modifiers, low, high, count):
    count = (count & 31 if "wrap" in modifiers else np.minimum(count, 32)).astype(np.uint64)
    both = _joined(low, high)
    return (both << count >> np.uint64(32) if "l" in modifiers else both >> count).astype(np.uint32)


def _extract_field(_, a, start, length):
    bits, start = 8 * a.itemsize, int(start[0])
    length = min(int(length[0]), bits - start)
    return a << a.dtype.type(bits - start - length) >> a.dtype.type(bits - length)


def _insert_field(_, field, a, start, length):
    mask = a.dtype.type(((1 << int(length[0])) - 1 << int(start[0])) % (1 << 8 * a.itemsize))
    return a & ~mask | (field << a.dtype.type(start[0])) & mask


def _logic_table(_, a, b, c, table):
    result = np.zeros_like(a)
    for row in range(8):
        if table[0] >> row & 1:
            result |= (a if row & 4 else ~a) & (b if row & 2 else ~b) & (c if row & 1 else ~c)
    return result


def _permute_bytes(modifiers, low, high, selectors):
    assert modifiers == ("b32",)
    both, result = _joined(low, high), np.zeros_like(low)
    for place in range(4):
        selector = selectors >> 4 * place
        byte = (both >> (selector & 7) * 8).astype(np.uint8)
        sign = (byte.view(np.int8) >> 7).view(np.uint8)
        result |= np.where(selector & 8, sign, byte).astype(np.uint32) << 8 * place
    return result


def _plain(function):
    return lambda _, *inputs: function(*inputs)


OPERATIONS = {
    "abs": _plain(np.abs),
    "add": _plain(np.add),
    "and": _plain(np.bitwise_and),
    "bfe": _extract_field,
    "bfi": _insert_field,
    "copysign": lambda _, sign, size: np.copysign(size, sign),
    "div": _divide,
    "fma": _fused_multiply_add,
    "lop3": _logic_table,
    "mad": lambda modifiers, a, b, c: _multiply(modifiers, a, b) + c,
    "max": _extreme(np.fmax, np.maximum),
    "min": _extreme(np.fmin, np.minimum),
    "mul": _multiply,
    "neg": _plain(np.negative),
    "not": _plain(np.invert),
    "or": _plain(np.bitwise_or),
    "prmt": _permute_bytes,
    "rcp": _plain(np.reciprocal),
    "rem": _remainder,
    "selp": lambda _, a, b, choice: np.where(choice, a, b),
    "shf": _funnel_shift,
    "shl": _shift_left,
    "shr": _shift_right,
    "sqrt": _plain(np.sqrt),
    "sub": _plain(np.subtract),
    "xor": _plain(np.bitwise_xor),
}
KEEP_NAN_BITS = {"abs", "copysign", "neg", "selp"}


def input_types(instruction):
    """Most inputs have the instruction's type."""
    kind, count = instruction.type, len(instruction.operands) - 1
    if instruction.name in ("shl", "shr"):
        return [kind, "u32"]
    if instruction.name == "selp":
        return [kind, kind, "pred"]
    if instruction.name == "mad" and "wide" in instruction.modifiers:
        return [kind, kind, f"{kind[0]}{8 * 2 * TYPES[kind].itemsize}"]
    if instruction.modifiers[-2:-1] == ("f32",):  # sm_100 mixes halves with a last input of float32.
        return [kind] * (count - 1) + ["f32"]
    return [kind] * count


def saturated_integer(values, rounding, kind):
    limits = np.iinfo(TYPES[kind])
    rounded = {"rni": np.rint, "rzi": np.trunc}[rounding](values.astype(np.float64))
    return np.clip(np.nan_to_num(rounded), limits.min, limits.max).astype(TYPES[kind])


def saturated_float8(values, dtype, most):
    return np.where(values != values, np.uint8(0x7F), np.clip(values, -most, most).astype(dtype).view(UNSIGNED[1]))
