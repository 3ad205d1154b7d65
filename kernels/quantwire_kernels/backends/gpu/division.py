"""IEEE division by a divisor that many elements share, at half the instructions of `div_rn`.

With `r` the correctly rounded reciprocal of `d` and `q = x * r`, `q + (x - q * d) * r` in two fused multiply-adds is
the correctly rounded quotient, so long as nothing overflows or underflows on the way (Markstein's theorem). A tile
in which something might is divided the long way.
"""

import triton
import triton.language as tl

_LEAST_DIVISOR, _MOST_DIVISOR = tl.constexpr(2.0**-40), tl.constexpr(2.0**40)


@triton.jit
def divide(values: tl.tensor, divisor: tl.tensor, V: tl.constexpr) -> tl.tensor:
    if V.capability == 0:  # The interpreter's multiply-add is not fused.
        quotient = tl.div_rn(values, divisor)
    else:
        usable = (divisor >= _LEAST_DIVISOR) & (divisor <= _MOST_DIVISOR)
        # Only zero, and sizes from 2**-83 to 2**68, can come back unchanged from this trip down and up.
        lost = tl.fma(values * 2.0**-66 * 2.0**126, tl.where(usable, -(2.0**-60), float("nan")), values)
        if ~(tl.sum(tl.abs(lost)) == 0):
            quotient = tl.div_rn(values, divisor)
        else:
            reciprocal = tl.div_rn(1.0, divisor)
            estimate = values * reciprocal
            # The signs are such that -0 stays -0.
            quotient = tl.fma(tl.fma(estimate, divisor, values * -1.0), reciprocal * -1.0, estimate)
    return quotient
