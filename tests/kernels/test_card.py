"""What the interpreter cannot show."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from quantwire_kernels.engine.sample_calls import make_call
from quantwire_kernels.plan import Instruction, Primitive
from quantwire_kernels.planning.planner import make_plan
from tests.support.backends import ON_GPU, ON_REAL_GPU, Local
from tests.support.strategies import values

pytestmark = pytest.mark.skipif(not ON_GPU, reason="needs a GPU")


@pytest.mark.parametrize(
    ("op", "arguments"),
    [
        ("dequantize", {"scale": 4, "out_dtype": "float16"}),
        ("rms_norm", {"out_dtype": "float16"}),
        ("dequantize_linear", {"scale": values("float32", 4096), "axis": 1, "out_dtype": "float16"}),
    ],
)
def test_more_than_2_to_the_31_elements(op, arguments):
    if torch.cuda.mem_get_info()[0] < 12 << 30:
        pytest.skip("needs 12 GiB of GPU memory")
    period = values("int8", (1021, 4096))
    local = Local.named("triton")
    y, expected = local(op, np.tile(period, (515, 1)), **arguments), local(op, period, **arguments)
    assert y.size > 2**31
    for start in (0, 257, 513, 514):
        assert np.array_equal(y[start * 1021 : (start + 1) * 1021].view(np.uint16), expected.view(np.uint16))


def test_division_by_a_shared_divisor_is_ieee():
    """Significands of x, against divisors that are hard for reciprocals; then ranges that take the long way."""
    local = Local.named("triton")
    significands = (np.arange(0, 1 << 23, 1 if ON_REAL_GPU else 61, dtype=np.uint32) | 0x3F800000).view(np.float32)
    hard = np.uint32([0x3FFFFFFF, 0x3FFFFFFE, 0x3F800001, 0x3FB504F3, 0x3FAAAAAB, 0x3FFFF001]).view(np.float32)
    any_bits = np.random.default_rng(0).integers(1 << 32, size=1 << 20, dtype=np.uint32).view(np.float32)
    cases = [(significands, each) for each in (*hard, *values("float32", 40, positive=True))]
    cases += [(x, each) for x in (any_bits, np.float32([0, -0.0, 1])) for each in (3, -3, 1e-40, 1e38)]
    for x, divisor in cases:
        plan = make_plan(make_call("scale", x=x, scale=float(divisor)))
        division = plan.passes[0]._replace(code=(Instruction(Primitive.DIV, number=0),))
        found = local.run_plan(replace(plan, passes=(division,)), x)["y"]
        with np.errstate(all="ignore"):
            expected = x / np.float32(divisor)
        assert ((found.view(np.uint32) == expected.view(np.uint32)) | (np.isnan(found) & np.isnan(expected))).all()


def test_host_buffers_are_pinned():
    assert torch.from_numpy(Local.named("triton").engine.backend.allocate(100)).is_pinned()
