"""Chooses each block's scale by trying them, in a tile of shape [rows, blocks, columns]."""

import triton
import triton.language as tl

from quantwire_kernels import plan
from quantwire_kernels.backends.gpu.casts import from_e2m1, from_e4m3, to_e2m1, to_e4m3

_FIRST_STEP, _LAST_STEP = tl.constexpr(plan.SEARCH_STEPS[0]), tl.constexpr(plan.SEARCH_STEPS[-1])
_LEAST_CODE, _MOST_CODE = tl.constexpr(plan.SCALE_CODES[0]), tl.constexpr(plan.SCALE_CODES[-1])
_MAGIC = tl.constexpr(plan.SEARCH_MAGIC)


@triton.jit
def best_scales(values: tl.tensor) -> tl.tensor:
    sizes = tl.abs(values)
    peak = tl.max(sizes, 2, keep_dims=True)
    first = to_e4m3(tl.div_rn(peak, 6.0))
    best, least = tl.full(peak.shape, 1.0, tl.float32), tl.full(peak.shape, float("inf"), tl.float32)
    for step in range(_FIRST_STEP, _LAST_STEP + 1):
        scale = from_e4m3(tl.minimum(tl.maximum(first + step, _LEAST_CODE), _MOST_CODE))
        ratios = sizes * tl.div_rn(1.0, scale)
        changes = ratios - from_e2m1(to_e2m1(ratios)) + _MAGIC - _MAGIC
        cost = tl.sum(changes * changes, 2, keep_dims=True) * (scale * scale)
        best, least = tl.where(cost < least, scale, best), tl.where(cost < least, cost, least)
    return best
