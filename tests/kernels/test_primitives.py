"""Primitives by themselves, on every back end."""

import re
import traceback
from enum import StrEnum

import numpy as np
import pytest

from quantwire import ArgumentError
from quantwire_kernels.binding import Binding
from quantwire_kernels.engine.sample_calls import make_call
from quantwire_kernels.plan import FIRST_INPUT, Buffer, Instruction, Primitive
from quantwire_kernels.planning.builder import PlanBuilder
from quantwire_kernels.planning.planner import make_plan
from quantwire_kernels.planning.traced import Traced
from tests.support.oracle import assert_same_bits
from tests.support.strategies import values


def buffer_of(position, array):
    return Buffer(FIRST_INPUT + position, array.dtype.name, array.size)


def traced(local, x, inputs=1):
    return Traced(PlanBuilder(local.engine.backend.operand_dtypes, inputs), buffer_of(0, x), x.shape)


def y_of(local, result, *inputs):
    result.store(result.builder.output("y", result.dtype, result.shape))
    return local.run_plan(result.builder.finish(), *inputs)["y"]


@pytest.mark.parametrize(("dtype", "entries"), [("uint4", 16), ("uint8", 256)])
@pytest.mark.parametrize("shape", [(), (3, 7), (5, 1030)])
def test_a_table_decodes_codes_in_the_pass_that_scales_them(local, dtype, entries, shape):
    codes, table = values(dtype, shape), values("bfloat16", entries)
    x = traced(local, codes, inputs=2)
    x.look_up(buffer_of(1, table))
    x.apply(Primitive.MUL, 3)
    x.cast("float32")
    assert_same_bits(y_of(local, x, codes, table), np.asarray(table.astype(np.float32)[codes.astype(int)] * 3))
    assert len(x.builder.passes[-1].code) == 2
    with pytest.raises(ArgumentError, match="cannot decode"):
        traced(local, codes).look_up(buffer_of(1, table[1:]))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(("shape", "axis", "band"), [((300, 1), 0, 128), ((3, 10, 7), 1, 4), ((21, 2, 1100), 0, 21)])
def test_column_bounds_do_not_count_zero_and_nan_spoils_only_its_own(local, dtype, shape, axis, band):
    x = values(dtype, shape, positive=True)
    x[..., 1::2] *= -1
    x.flat[5], x.flat[-1], x.flat[140] = np.nan, -np.nan, np.inf
    starts, wide = np.arange(0, shape[axis], band), x.astype(np.float32)
    expected = np.stack([np.minimum.reduceat(wide, starts, axis), np.maximum.reduceat(wide, starts, axis)], -1)
    found = y_of(local, traced(local, x).bounds(axis, band), x)
    assert_same_bits(found.reshape(expected.shape), expected)


def test_scales_that_span_rows_need_little_scratch():
    x = np.empty((4096, 4096), np.float32)
    for block_size in ([4096, 1], [128, 1], [128, 128]):
        assert (
            Binding(make_plan(make_call("dynamic_quantize", x=x, block_size=block_size))).scratch_bytes
            <= x.nbytes // 50
        )


def test_an_unknown_primitive_is_not_taken_for_another(local):
    x = values("float32", 4)
    result = traced(local, x)
    result.builder.convert(buffer_of(0, x), result.builder.output("y", "float32", (4,)))
    unknown = Instruction(StrEnum("Primitive", "CUBE").CUBE)
    result.builder.passes[0] = result.builder.passes[0]._replace(code=(unknown,))
    with pytest.raises(Exception) as raised:
        local.run_plan(result.builder.finish(), x)
    # Triton's compiler gives the cause at the end of a chain.
    assert re.search("unreachable.*cube|lacks this primitive", "".join(traceback.format_exception(raised.value)))
