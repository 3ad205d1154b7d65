"""The rules for arguments that are numbers. Each runs again whenever a call brings another value."""

from array import array
from math import isfinite

from quantwire_kernels.plan import Number
from quantwire_kernels.planning import arguments
from quantwire_kernels.planning.traced import Traced
from quantwire_protocol.dtypes import LIMITS, MINIFLOATS
from quantwire_protocol.errors import ArgumentError


def _rounded(number: float, work: str) -> float:
    return array("f", [number])[0] if work == "float32" else float(number)


def real(name: str, value: float, x: Traced, *, truncates: bool = False, work: str = "") -> Number:
    """As the work type holds it."""
    work = work or x.work

    def convert(number: float) -> float:
        if not isfinite(rounded := _rounded(int(number) if truncates else number, work)):
            raise ArgumentError(f"{name} is {float(number)}; expected a number that is finite in {work}")
        return rounded

    return x.builder.argument(name, value, convert)


def divisor(name: str, value: float, x: Traced) -> Number:
    work = x.work

    def convert(number: float) -> float:
        if not (rounded := _rounded(number, work)) or not isfinite(rounded):
            arguments.require_divisor(name, number, work)
        return rounded

    return x.builder.argument(name, value, convert)


def zero_point(value: float, dtype: str, x: Traced) -> Number:
    low, high = LIMITS[dtype]

    def convert(number: float) -> float:
        if dtype in MINIFLOATS or not low <= number <= high or number % 1:
            arguments.require_zero_point("zero_point", number, dtype)
        return number

    return x.builder.argument("zero_point", value, convert)
