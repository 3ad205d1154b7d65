"""What the planner promises about passes and memory."""

import numpy as np
import pytest

from quantwire_kernels.binding import Binding
from quantwire_kernels.engine.sample_calls import make_call, sample_arguments, sample_calls
from quantwire_kernels.planning.planner import make_plan
from tests.support.oracle import assert_matches, wide
from tests.support.strategies import values


@pytest.mark.parametrize("width", [7, 4096, 65_536])
def test_the_chain_is_one_pass_over_memory(width):
    plan = make_plan(sample_calls(3, width, "float16")["fused chain"])
    assert (len(plan.passes), Binding(plan).scratch_bytes) == (1, 0)


def test_every_sample_runs_on_the_tuned_path():
    for call in sample_calls(3, 130, "bfloat16").values():
        assert {pass_.work for pass_ in make_plan(call).passes if "merge" not in pass_.primitives} == {"float32"}


def test_a_long_chain_reuses_its_scratch():
    x = np.zeros((64, 32, 32), np.float32)
    plan = make_plan(
        make_call("chain", x=x, steps=[{"op": "layer_norm", "begin_norm_axis": 1 + n % 2} for n in range(32)])
    )
    assert len(plan.passes) == 32
    assert Binding(plan).scratch_bytes == 2 * x.nbytes


@pytest.mark.parametrize("width", [96, 8192, 20_000])
@pytest.mark.parametrize("last", [{}, {"block_size": 32}, {"block_size": 4}])
def test_a_fused_norm_agrees_with_its_steps(local, width, last):
    *_, (_, _, arguments) = sample_arguments(3, width, "float32")
    x, steps = (arguments["x"], [*arguments["steps"][:3], {"op": "rms_norm"}, {"op": "dynamic_quantize", **last}])
    fused, outputs = local.run("chain", x, steps=steps), {"y": x}
    for step in steps:
        outputs = local.run(step["op"], outputs["y"], **{name: step[name] for name in step if name != "op"})
    np.testing.assert_allclose(fused["scale"], outputs["scale"], rtol=1e-5)
    differences = np.abs(wide(fused["y"]) - wide(outputs["y"]))
    assert differences.max() <= 1 and differences.mean() < 0.005


def test_ragged_blocks_restart_in_each_row_after_a_wider_norm(local):
    x = values("float32", (2, 3, 10))
    steps = [{"op": "layer_norm", "begin_norm_axis": 1}, {"op": "dynamic_quantize", "block_size": 4}]
    normalized = local("layer_norm", x, begin_norm_axis=1)
    assert_matches(local.run("chain", x, steps=steps), "dynamic_quantize", normalized, block_size=4)
